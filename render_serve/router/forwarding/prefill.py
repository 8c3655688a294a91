"""Has a prefill worker compute the prompt, and the decode worker pull the result.

Whatever goes wrong with either, the decode worker computes the prompt itself.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from prometheus_client import Counter

from render_serve.api.timeline import Visit, current_timeline
from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.kv_transfer import Transfer, read_transfer
from render_serve.backends.streams import Misexpanded, check_expansion
from render_serve.backends.vllm import Vllm
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import ServeError
from render_serve.router.forwarding.attempt import Attempt
from render_serve.router.forwarding.quarantine import SequenceGroup
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import State, Worker
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs
from render_serve.router.scheduling.lease import Lease

log = logging.getLogger(__name__)

SPLITS = Counter(
    "render_serve_router_splits",
    "Sequences with a prefill leg: transferred, prefill_failed, pull_failed or abandoned.",
    ["outcome"],
)
_PAUSE_S = 30.0


class PausedPairs:
    """A late leg or a failed pull costs a long wait, and health checks do not show its cause."""

    def __init__(self) -> None:
        self._until: WeakKeyDictionary[Worker, WeakKeyDictionary[Worker, float]] = (
            WeakKeyDictionary()
        )

    def add(self, decode: Worker, prefill: Worker, what: str) -> None:
        if prefill not in self.of(decode):
            said = "worker %s %s %s, so they are not paired for %g s"
            log.warning(said, decode.url, what, prefill.url, _PAUSE_S)
            paused = self._until.setdefault(decode, WeakKeyDictionary())
            paused[prefill] = time.monotonic() + _PAUSE_S

    def of(self, decode: Worker) -> list[Worker]:
        paused = self._until.get(decode)
        return [w for w, until in paused.items() if until > time.monotonic()] if paused else []


class _Held(NamedTuple):
    leg: Attempt
    transfer: Transfer


class DecodeAttempt(Attempt):
    """A try at a worker with `role=decode`. Only its first call pulls."""

    def __init__(
        self,
        lease: Lease,
        visit: Visit,
        group: SequenceGroup,
        dispatcher: Dispatcher,
        connections: Connections,
        paused: PausedPairs,
    ) -> None:
        super().__init__(lease, visit, group, dispatcher, connections)
        self._connections, self._paused = connections, paused
        self._held: _Held | None = None  # None once it has to compute the prompt itself.
        self._has_asked = False  # For the pull.
        self._doubted: Worker | None = None  # The call that was to pull from it failed.
        self._is_uncounted = False

    @property
    def headers(self) -> dict[str, str]:
        held = self._held
        return super().headers | ({"x-render-prefill-worker": held.leg.worker.url} if held else {})

    async def prefill(self, request: TokenRequest, needs: Needs, index: KvIndex) -> bool:
        """Runs the prefill leg, if one is due. Raises `Quarantined`.

        False if this worker went down meanwhile. It may be back by now, with other weights.
        """
        if request.sampling.prompt_logprobs is not None:  # Scoring reads no cache.
            return True
        avoid = self._paused.of(self.worker)
        if (lease := self._dispatcher.prefiller(request, needs, self.lease, avoid)) is None:
            return True
        uptime = self.worker.uptime
        visit = current_timeline().visit(
            "prefill", lease.worker.url, self.visit.sequence, self.visit
        )
        leg = Attempt(lease, visit, self.group, self._dispatcher, self._connections)
        await self._try(leg, request, index)
        return uptime.ended_at is None and self.worker.state is not State.DOWN

    async def _try(self, leg: Attempt, request: TokenRequest, index: KvIndex) -> None:
        self._is_uncounted, patience_s = True, self._dispatcher.patience_s(leg.lease)
        try:
            whole_cache = not index.wants_reports(leg.worker.cache)
            async with asyncio.timeout(patience_s):
                self._held = _Held(leg, await _run(leg, request, whole_cache))
            return
        except TimeoutError:  # It may only have a backlog, so it is not blamed.
            leg.visit.failure = "timeout"
            what = f"waited {patience_s:.0f} s in vain for a prefill leg on"
            self._paused.add(self.worker, leg.worker, what)
        except WorkerFault as fault:
            leg.fail(leg.excused(fault))
        except Misexpanded as error:
            leg.misexpanded(error)
        except ServeError:
            leg.visit.failure = "refused"
            log.info("worker %s refused a prefill leg", leg.worker.url)
        finally:
            leg.close()
        self._count("prefill_failed")
        self.lease.prefill_here()
        await self.group.admit()  # That worker may have been the second to die under it.

    async def send(self, path: str, body: bytes, headers: Mapping[str, str]) -> None:
        if self._held and not self._has_asked:
            body, self._has_asked = self._held.transfer.added_to(body), True
        await super().send(path, body, headers)

    async def recovers_from(self, error: WorkerFault | ServeError) -> bool:
        if (held := self._held) is None or self.lease.prefilled:
            return False
        fault = self.excused(error) if isinstance(error, WorkerFault) else None
        if fault is not None and fault.status is None:
            return False  # No answer. It may still be pulling, so the blocks must stay.
        self._held = None
        self.lease.prefill_here()
        if fault is not None and fault.kind == "failed" and (fault.status or 0) >= 500:
            # vLLM words a failed pull like any other error. A second call tells them apart.
            self._doubted = held.leg.worker
            self.suspect(fault)
            return True
        self._count("abandoned")
        backend = self.lease.known.backend
        assert isinstance(backend, Vllm)
        await backend.decline(held.transfer)
        return False

    def first_output(self) -> None:
        super().first_output()
        self._count("transferred" if self._held else "pull_failed")
        if self._doubted is not None:
            self._paused.add(self.worker, self._doubted, "could not pull KV from")

    def cached_tokens(self, reported: int) -> int | None:
        """Some releases count what was pulled as cached, but it was computed all the same."""
        return self._held.transfer.cached_tokens if self._held else reported

    def count_hit(self, cached_tokens: int) -> None:
        Attempt.count_hit(self._held.leg if self._held else self, cached_tokens)

    def _end(self) -> None:
        self._count("abandoned")
        super()._end()

    def _count(self, outcome: str) -> None:
        if self._is_uncounted:
            self._is_uncounted = False
            SPLITS.labels(outcome).inc()


async def _run(leg: Attempt, request: TokenRequest, whole_cache: bool) -> Transfer:
    backend = leg.lease.known.backend
    assert isinstance(backend, Vllm)
    await leg.send(*backend.prefill_call(request, whole_cache), request.trace_headers)
    if leg.exchange.status != 200:
        raise await leg.exchange.error()
    transfer = read_transfer(await leg.exchange.read_all())
    if request.images and transfer.prompt:
        check_expansion(request.token_ids, transfer.prompt)
    leg.first_output()
    leg.count_routed()
    return transfer
