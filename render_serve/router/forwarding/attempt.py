"""One try at one worker: the booking and the HTTP exchange, which begin and end together."""

import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import msgspec

from render_serve.api.bodies import drain_ended
from render_serve.api.offload import offload
from render_serve.api.timeline import Visit, current_timeline
from render_serve.backends.backend import Backend
from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.exchange import Exchange
from render_serve.backends.ours import Ours
from render_serve.backends.streams import Misexpanded
from render_serve.dialects.tokens.writer import DATE_HEADER
from render_serve.protocol.engine import RelayedReply, TokenRequest
from render_serve.protocol.errors import ServeError, Unavailable
from render_serve.router import metrics
from render_serve.router.forwarding.quarantine import SequenceGroup
from render_serve.router.forwarding.relayed import RelayReader
from render_serve.router.pool.worker import State
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.lease import Lease

log = logging.getLogger(__name__)

_PASSED_HEADERS = ("content-type", "cache-control")
# An engine that lacks the caller's route is not at fault either.
_CALLERS_FAULT = (400, 404, 405, 413, 422, 501)


class Attempt:
    def __init__(
        self,
        lease: Lease,
        visit: Visit,
        group: SequenceGroup,
        dispatcher: Dispatcher,
        connections: Connections,
    ) -> None:
        mode, reason, subject = lease.decision
        visit.mode = mode
        if mode == "text":
            visit.reason = f"{reason}: {subject}" if subject else reason
        self.lease = lease
        self.visit = visit
        self.worker = lease.worker
        self.exchange = Exchange(connections)
        self.group = group
        self.own_syntax = False  # Which of a request's two constraints the worker gets.
        self._dispatcher = dispatcher
        self._failed = False
        self.worker.exchanges.add(self.exchange)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"x-render-worker": self.worker.url, "x-render-mode": str(self.visit.mode)}
        if self.visit.reason:
            headers["x-render-reason"] = self.visit.reason
        return headers

    async def send(self, path: str, body: bytes, headers: Mapping[str, str]) -> None:
        reuse = self.lease.known.backend.reuses_connections
        if self.visit.headers:
            headers = {**headers, **self.visit.headers}
        await self.exchange.send(self.worker.url + path, body, headers, reuse=reuse)

    def accepted(self) -> None:
        mode, reason, _ = self.lease.decision
        metrics.child(metrics.FORWARDS, mode, reason).inc()
        self.count_routed()

    def count_routed(self) -> None:
        self.worker.forwards[str(self.lease.decision.mode)] += 1
        self.worker.hits.routed += self.lease.keys.length
        self.worker.hits.predicted += self.lease.overlap

    def first_output(self) -> None:
        self.lease.first_output()

    async def recovers_from(self, error: WorkerFault | ServeError) -> bool:
        """Whether to send the call that met this error once more, to the same worker."""
        return False

    def excused(self, fault: WorkerFault) -> WorkerFault:
        """A 5xx that the engine sends in good health, as the 429 that it stands for."""
        backend, is_text = self.lease.known.backend, self.lease.decision.mode == "text"
        excuses = backend.blames_image if is_text else backend.is_blameless
        if (fault.status or 0) >= 500 and excuses(fault.message):
            return WorkerFault("busy", fault.message, 429)
        return fault

    def cached_tokens(self, reported: int) -> int | None:
        """How many of the prompt's tokens no worker computed, given what this one reports."""
        return reported

    def count_hit(self, cached_tokens: int) -> None:
        length = self.lease.keys.length
        self.worker.hits.reported += length
        self.worker.hits.cached += cached_tokens
        metrics.child(metrics.KV_TOKENS, "prompt").inc(length)
        metrics.child(metrics.KV_TOKENS, "predicted").inc(self.lease.overlap)
        metrics.child(metrics.KV_TOKENS, "actual").inc(cached_tokens)

    def fail(self, fault: WorkerFault) -> None:
        """Tells the worker's monitor before the place is freed, so that no one else takes it."""
        self.report(fault)
        self._end()

    def report(self, fault: WorkerFault) -> None:
        """Only the first fault counts: a worker that sends an error may then hang up too."""
        if self._failed:
            return
        self._failed, self.visit.failure = True, fault.kind
        log.info("worker %s failed a request: %s", self.worker.url, fault.summary)
        metrics.RETRIES.labels(fault.kind).inc()
        self.suspect(fault)
        if fault.status == 409:
            metrics.MISMATCHES.labels("request").inc()
        if fault.status != 429:
            # One event can fail many requests, so only the first since a check counts.
            if self.worker.state is State.UP and fault.kind in ("failed", "silent", "broken"):
                self.worker.failures += 1
            # An adapter has been unloaded, which its list of models shows with no new probes.
            unloaded = fault.status == 404 and self.lease.keys.adapter is not None
            stale = fault.kind in ("stale", "unreachable") and not unloaded
            self.worker.doubt(fault.summary, stale)

    def misexpanded(self, error: Misexpanded) -> None:
        """It is not demoted: every prompt is checked, and one odd picture would demote them all."""
        metrics.MISMATCHES.labels("images").inc()
        self.worker.note("images (a live request)", error.message)
        self.visit.failure = "misexpanded"
        self._end()

    def suspect(self, fault: WorkerFault) -> None:
        """Has it looked into whether the worker died, if this is how a death would show."""
        if self.worker.state is State.DRAINING or fault.message == drain_ended().message:
            return
        if fault.status == 503:
            # From ours, the engine has failed. From others, and before a stream, it was not ready.
            deadly = self.lease.known.profile.ours and self.lease.decision.mode == "text"
        else:
            deadly = fault.kind in ("failed", "silent", "broken")
        if deadly:
            self.group.lost(self.worker, had_output=self.lease.prefilled)

    def close(self) -> None:
        if self.lease.prefilled and not (self.lease.released or self._failed):
            self.worker.failures = 0
        self._end()

    def _end(self) -> None:
        self.visit.status = self.exchange.status
        self.visit.finish()
        self.exchange.close()
        self.worker.exchanges.discard(self.exchange)
        self._dispatcher.release(self.lease)


async def relay(attempt: Attempt, request: TokenRequest) -> RelayedReply:
    """Raises `WorkerFault` while nothing has been passed on, so that another worker can try."""
    origin, exchange = request.origin, attempt.exchange
    assert origin is not None
    current_timeline().prompt_tokens = None  # The worker renders it, and may count otherwise.
    backend = attempt.lease.known.backend
    body = await offload(lambda: _body_for(backend, origin.body, request))
    headers = {**request.trace_headers, DATE_HEADER: origin.date.isoformat()}
    await attempt.send(origin.path, body, headers)
    if exchange.status != 200 and exchange.status not in _CALLERS_FAULT:
        raise await exchange.error()
    if exchange.status == 404 and request.adapter is not None:
        # Only its list tells an unloaded adapter from a missing route. Ours have every route.
        listing = await backend.listing()
        if isinstance(backend, Ours) or (listing and request.adapter not in listing.adapters):
            raise await exchange.error()
    streams = exchange.headers.get("content-type", "").startswith("text/event-stream")
    first = await (exchange.read() if streams else exchange.read_all())
    if not first and exchange.status == 200:
        raise WorkerFault("broken", "the reply is empty")
    attempt.accepted()
    if exchange.status == 200:
        attempt.first_output()
    if not streams:
        attempt.close()
    passed = {name: exchange.headers[name] for name in _PASSED_HEADERS if name in exchange.headers}
    return RelayedReply(exchange.status, passed | attempt.headers, _Body(attempt, first, streams))


def _body_for(backend: Backend, body: bytes, request: TokenRequest) -> bytes:
    """The same bytes, unless the worker knows their model by another name, or they name none."""
    fields = msgspec.json.decode(body)
    backend.check_text(fields)
    model, name = fields.get("model"), backend.name_for(request)
    names = (name,) if request.adapter else backend.models
    for_base = not (request.adapter or backend.own_adapter)
    if model in names or (not model and for_base and isinstance(backend, Ours)):
        return body
    return msgspec.json.encode({**fields, "model": name})


@dataclass(frozen=True)
class _Body:
    """A reply in text mode, where a worker's error event is passed on like any other."""

    attempt: Attempt
    first: bytes
    streams: bool

    async def __aiter__(self) -> AsyncIterator[bytes]:
        attempt, data = self.attempt, self.first
        good, reader = attempt.exchange.status == 200, RelayReader(current_timeline())
        if good and not self.streams:
            reader.read_whole(data)
        try:
            while data:
                good = good and (not self.streams or self._is_sound(reader, data))
                yield data
                data = await attempt.exchange.read() if self.streams else b""
        except WorkerFault as fault:
            attempt.fail(fault)
            why = "a reply in text mode has no mid-stream failover"
            raise Unavailable(f"the worker failed ({fault}), and {why}") from fault
        attempt.close()
        if good:
            attempt.group.served()

    def _is_sound(self, reader: RelayReader, data: bytes) -> bool:
        try:
            reader.feed(data)
        except (WorkerFault, ServeError) as error:  # The second is the caller's fault.
            current_timeline().fail(error)
            backend = self.attempt.lease.known.backend
            if isinstance(error, WorkerFault) and not backend.is_blameless(error.message):
                self.attempt.report(error)
            return False
        return True

    async def aclose(self) -> None:
        self.attempt.close()
