"""Has a prefill worker compute the prompt, and the decode worker pull the result.

Whatever goes wrong with either, the decode worker computes the prompt itself.
"""

import logging
import time
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from prometheus_client import Counter

from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.kv_transfer import Transfer, read_transfer
from render_serve.backends.vllm import Vllm
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import ServeError
from render_serve.router.forwarding.attempt import Attempt
from render_serve.router.forwarding.quarantine import SequenceGroup
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Worker
from render_serve.router.scheduling.dispatch import Dispatcher, Lease
from render_serve.router.scheduling.gate import Needs

log = logging.getLogger(__name__)

SPLITS = Counter(
    "render_serve_router_splits",
    "Sequences with a prefill leg: transferred, prefill_failed, pull_failed or abandoned.",
    ["outcome"],
)
_PAUSE_S = 30.0


class PausedPairs:
    """A pull that fails costs a prefill and a timeout, and health checks do not show its cause."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self._until: WeakKeyDictionary[Worker, WeakKeyDictionary[Worker, float]] = (
            WeakKeyDictionary()
        )

    def add(self, decode: Worker, prefill: Worker) -> None:
        if prefill not in self.of(decode):
            said = "worker %s could not pull KV from %s, so they are not paired for %g s"
            log.warning(said, decode.url, prefill.url, _PAUSE_S)
            self._until.setdefault(decode, WeakKeyDictionary())[prefill] = self.clock() + _PAUSE_S

    def of(self, decode: Worker) -> list[Worker]:
        paused = self._until.get(decode)
        return [w for w, until in paused.items() if until > self.clock()] if paused else []


class DecodeAttempt(Attempt):
    """A try at a worker with `role=decode`. Only its first call pulls."""

    _source: Attempt | None = None  # The prefill leg, unless it or the pull came to nothing.
    _transfer: Transfer | None = None
    _has_asked = False  # For the pull.

    def __init__(
        self,
        lease: Lease,
        group: SequenceGroup,
        dispatcher: Dispatcher,
        connections: Connections,
        paused: PausedPairs,
    ) -> None:
        super().__init__(lease, group, dispatcher, connections)
        self._connections, self._paused = connections, paused

    @property
    def headers(self) -> dict[str, str]:
        source = self._source
        return super().headers | ({"x-render-prefill-worker": source.worker.url} if source else {})

    async def prefill(self, request: TokenRequest, needs: Needs, index: KvIndex) -> None:
        """Runs the prefill leg, if one is due. Raises `Quarantined`."""
        if request.sampling.prompt_logprobs is not None:  # Scoring reads no cache.
            return
        avoid = self._paused.of(self.worker)
        if (lease := self._dispatcher.prefiller(request, needs, self.lease, avoid)) is None:
            return
        leg = Attempt(lease, self.group, self._dispatcher, self._connections)
        outcome = "abandoned"
        try:
            self._transfer = await _run(leg, request, not index.wants_reports(leg.worker.cache))
            self._source = leg
        except (WorkerFault, ServeError) as error:
            outcome = "prefill_failed"
            if isinstance(error, WorkerFault):
                leg.fail(leg.excused(error))
        finally:
            leg.close()
            if self._source is None:
                SPLITS.labels(outcome).inc()
        if self._source is None:
            self.lease.prefill_here()
            await self.group.admit()  # That worker may have been the second to die under it.

    async def send(self, path: str, body: bytes, headers: Mapping[str, str]) -> None:
        if self._transfer is not None and not self._has_asked:
            body, self._has_asked = self._transfer.added_to(body), True
        await super().send(path, body, headers)

    async def recovers_from(self, error: WorkerFault | ServeError) -> bool:
        source, transfer, backend = self._source, self._transfer, self.lease.known.backend
        if source is None or transfer is None or self.lease.prefilled:
            return False
        fault = self.excused(error) if isinstance(error, WorkerFault) else None
        if fault is not None and fault.kind not in ("failed", "busy", "stale"):
            return False  # No answer. It may still be pulling, so the blocks must stay.
        self._source = self._transfer = None
        self.lease.prefill_here()
        if fault is None or fault.kind != "failed" or (fault.status or 500) < 500:
            SPLITS.labels("abandoned").inc()
            assert isinstance(backend, Vllm)
            await backend.decline(transfer)
            return False
        # vLLM words a failed pull like any other error. If the worker is at fault, it will show.
        SPLITS.labels("pull_failed").inc()
        self.suspect(fault)
        self._paused.add(self.worker, source.worker)
        source.worker.wake.set()
        return True

    def cached_tokens(self, reported: int) -> int | None:
        """What was pulled counts as cached for some releases, but it was computed all the same."""
        return reported if self._transfer is None else self._transfer.cached_tokens

    def count_hit(self, cached_tokens: int) -> None:
        Attempt.count_hit(self._source or self, cached_tokens)

    def _end(self) -> None:
        if self._source is not None and not self.lease.released:
            SPLITS.labels("transferred" if self.lease.prefilled else "abandoned").inc()
        super()._end()


async def _run(leg: Attempt, request: TokenRequest, whole_cache: bool) -> Transfer:
    backend = leg.lease.known.backend
    assert isinstance(backend, Vllm)
    await leg.send(*backend.prefill_call(request, whole_cache), request.trace_headers)
    if leg.exchange.status != 200:
        raise await leg.exchange.error()
    transfer = read_transfer(await leg.exchange.read_all())
    leg.lease.first_output()
    leg.count_routed()
    leg.worker.forwards["prefill"] += 1
    return transfer
