"""One try at one worker: the booking and the HTTP exchange, which begin and end together."""

from collections.abc import Mapping

from render_serve.api.errors import drain_ended
from render_serve.router import metrics
from render_serve.router.dispatch import Dispatcher, Lease
from render_serve.router.quarantine import SequenceGroup
from render_serve.router.transport import Exchange, Transport, WorkerFault
from render_serve.router.worker import State


class Attempt:
    def __init__(
        self, lease: Lease, group: SequenceGroup, dispatcher: Dispatcher, transport: Transport
    ) -> None:
        self.lease = lease
        self.worker = lease.worker
        self.exchange = Exchange(transport)
        self._group = group
        self._dispatcher = dispatcher
        self.worker.exchanges.add(self.exchange)
        group.workers.add(self.worker)

    @property
    def headers(self) -> dict[str, str]:
        mode, reason, subject = self.lease.decision
        headers = {"x-render-worker": self.worker.url, "x-render-mode": str(mode)}
        if mode == "text":
            headers["x-render-reason"] = f"{reason}: {subject}" if subject else reason
        return headers

    async def send(self, path: str, body: bytes, headers: Mapping[str, str]) -> None:
        if not self.lease.known.adapter.reuses_connections:
            headers = {**headers, "connection": "close"}
        await self.exchange.send(self.worker.url + path, body, headers)

    def accepted(self) -> None:
        mode, reason, _ = self.lease.decision
        metrics.FORWARDS.labels(mode, reason).inc()
        self.worker.forwards[str(mode)] += 1
        self.worker.hits.routed += self.lease.keys.length
        self.worker.hits.predicted += self.lease.overlap

    def count_hit(self, cached_tokens: int) -> None:
        length = self.lease.keys.length
        self.worker.hits.reported += length
        self.worker.hits.cached += cached_tokens
        metrics.KV_TOKENS.labels("prompt").inc(length)
        metrics.KV_TOKENS.labels("predicted").inc(self.lease.overlap)
        metrics.KV_TOKENS.labels("actual").inc(cached_tokens)

    def fail(self, fault: WorkerFault) -> None:
        """Tells the worker's monitor before the place is freed, so that no one else takes it."""
        metrics.RETRIES.labels(fault.kind).inc()
        self.suspect(fault)
        if fault.status == 409:
            metrics.MISMATCHES.labels("request").inc()
        if fault.status != 429:
            # One event can fail many requests, so only the first since a check counts.
            if self.worker.state is State.UP and fault.kind in ("failed", "silent", "broken"):
                self.worker.failures += 1
            self.worker.doubt(fault.summary, stale=fault.kind in ("stale", "unreachable"))
        self._end()

    def suspect(self, fault: WorkerFault) -> None:
        """Has it looked into whether the worker died, if this is how a death would show."""
        if self.worker.state is State.DRAINING or drain_ended().message in str(fault):
            return
        if fault.status == 503:
            # From ours, the engine has failed. From others, and before a stream, it was not ready.
            ours = self.lease.known.profile.engine == "render-serve"
            deadly = ours and self.lease.decision.mode == "text"
        else:
            deadly = fault.kind in ("failed", "silent", "broken")
        if deadly:
            self._group.lost(self.worker, had_output=self.lease.prefilled)

    def close(self) -> None:
        """Ends a try that the worker did not fail."""
        if self.lease.prefilled and not self.lease.released:
            self.worker.failures = 0
        self._end()

    def _end(self) -> None:
        self.exchange.close()
        self.worker.exchanges.discard(self.exchange)
        self._dispatcher.release(self.lease)
