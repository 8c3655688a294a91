"""Stops a request under which workers keep dying, before it takes the rest of the fleet.

A failed try proves little: the connection may have been stale, or the worker stopped on purpose.
So it opens an inquiry, and counts as a death only if the worker's checks fail too.
"""

import asyncio
import contextvars
import dataclasses
import functools
import logging
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from xxhash import xxh3_128

from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import Quarantined
from render_serve.router import metrics
from render_serve.router.pool.worker import State, Uptime, Worker

log = logging.getLogger(__name__)

_DEATHS = 2  # One proves nothing, as every request on that worker shares it.
_REFUSAL_S = 120.0
_MEMORY_S = 600.0  # Longer than a worker takes to restart.
_MAX_SUSPECTS = 10_000
_MAX_INQUIRY_S = 1.0  # An engine's health check can lag behind its death.
_SEED = secrets.randbits(64)


@dataclasses.dataclass(eq=False)
class _Suspect:
    """What is remembered of a request that a worker failed, and of any that is the same."""

    size: int
    digest: int
    request_id: str = ""
    had_output: bool = False
    lost_at: float = 0.0
    refused_until: float = 0.0
    deaths: set[Uptime] = dataclasses.field(default_factory=set)
    inquiries: dict[Uptime, asyncio.Task[None]] = dataclasses.field(default_factory=dict)


class SequenceGroup:
    """The sequences of one client request: `n` for each prompt. They stand or fall together."""

    def __init__(self, quarantine: "Quarantine", first: TokenRequest) -> None:
        self.workers: set[Worker] = set()  # Those that it was sent to.
        self._quarantine = quarantine
        self._first = first
        self._size = len(first.origin.body if first.origin else first.token_ids)
        self._suspect: _Suspect | None = None  # Kept, as another's success clears the table.

    async def admit(self) -> None:
        """Waits for any inquiry that could stop the group. Raises `Quarantined`."""
        while (suspect := self._find()) and self.is_held():
            if (left_s := suspect.refused_until - self._quarantine.clock()) > 0:
                metrics.REFUSALS.labels("worker_deaths").inc()
                raise Quarantined(
                    f"{len(suspect.deaths)} workers died while they ran this request, so the "
                    f"router sends it to no other for {left_s:.0f} s"
                )
            if suspect.inquiries:
                await asyncio.wait(suspect.inquiries.values())

    def is_held(self) -> bool:
        if (suspect := self._find()) is None:
            return False
        at_stake = len(suspect.deaths | suspect.inquiries.keys()) if suspect.inquiries else 0
        return at_stake >= _DEATHS or suspect.refused_until > self._quarantine.clock()

    def last_resorts(self, failed: set[Worker]) -> set[Worker]:
        """Those that `failed` a sequence, and new ones once the group has its share of the fleet.

        Sequences run at once, so they could kill every worker before one death is known. Only a
        group that is likely to is held back, since batches need the whole fleet.
        """
        fleet = self._quarantine.workers
        sampling = self._first.sampling
        if not (sampling.structured_outputs or sampling.own_syntax) and self._find() is None:
            return failed
        if len(self.workers) < max(_DEATHS, len(fleet) // 4) or self.workers <= failed:
            return failed
        return failed | (set(fleet) - self.workers)

    def lost(self, worker: Worker, had_output: bool) -> None:
        suspect = self._suspect = self._find() or _Suspect(self._size, self._digest)
        suspect.had_output |= had_output
        suspect.request_id = self._first.trace_headers.get("x-request-id", "")
        self._quarantine.inquire(suspect, worker)

    def served(self) -> None:
        if suspect := self._find():
            self._quarantine.clear(suspect)

    def _find(self) -> _Suspect | None:
        return self._suspect or self._quarantine.find(self._size, lambda: self._digest)

    @functools.cached_property
    def _digest(self) -> int:
        first = self._first
        if first.origin is not None:
            return xxh3_128(first.origin.body, _SEED).intdigest()
        digest = xxh3_128(first.token_ids.tobytes(), _SEED)
        images = [image.file.digest for image in first.images]
        digest.update(ascii((first.sampling, first.cache_salt, first.adapter, images)).encode())
        return digest.intdigest()


class Quarantine:
    def __init__(self, workers: Sequence[Worker], health_interval: float) -> None:
        """`workers` is the pool's own list."""
        self.workers = workers
        self.clock: Callable[[], float] = time.monotonic
        self._inquiry_s = min(health_interval, _MAX_INQUIRY_S)
        self._groups: WeakValueDictionary[int, SequenceGroup] = WeakValueDictionary()
        self._suspects: OrderedDict[int, _Suspect] = OrderedDict()  # By digest, oldest first.
        self._sizes: Counter[int] = Counter()  # Theirs. A request of another size is never hashed.
        self._open: dict[Uptime, tuple[asyncio.Task[None], set[_Suspect]]] = {}

    def group_of(self, request: TokenRequest) -> SequenceGroup:
        # Only the sequences of one request share this object. IDs are the caller's to repeat.
        key = id(request.trace_headers)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = SequenceGroup(self, request)
        return group

    def find(self, size: int, digest: Callable[[], int]) -> _Suspect | None:
        if size not in self._sizes:
            return None
        self._prune()
        return self._suspects.get(digest())

    def inquire(self, suspect: _Suspect, worker: Worker) -> None:
        self._remember(suspect)
        if (uptime := worker.uptime) not in self._open:
            # In a context of its own, so that its log records name no bystander's request.
            task = asyncio.create_task(self._inquire(worker, uptime), context=contextvars.Context())
            self._open[uptime] = task, set()
        suspect.inquiries[uptime], suspects = self._open[uptime]
        suspects.add(suspect)

    def clear(self, suspect: _Suspect) -> None:
        """A request that was served to its end is not deadly."""
        if suspect.refused_until <= self.clock():
            self._forget(suspect.digest)

    def close(self) -> None:
        for task, _ in self._open.values():
            task.cancel()

    async def _inquire(self, worker: Worker, uptime: Uptime) -> None:
        try:
            await asyncio.sleep(self._inquiry_s)
            asked_at = time.monotonic()
            while uptime.ended_at is None and uptime.checked_at < asked_at:
                if worker.state is State.DRAINING:  # It may have left, and is checked no more.
                    break
                worker.wake.set()
                await asyncio.sleep(0.02)
        finally:
            _, suspects = self._open.pop(uptime)
            for suspect in suspects:
                del suspect.inquiries[uptime]
        # A slow reader learns of a death late, and must not then stand as its only suspect.
        if uptime.ended_at is not None and not (uptime.drains or uptime.blamed):
            self._blame(suspects, uptime)

    def _blame(self, suspects: set[_Suspect], death: Uptime) -> None:
        for suspect in suspects:
            suspect.deaths.add(death)
        repeaters = {suspect for suspect in suspects if len(suspect.deaths) >= _DEATHS}
        death.blamed = bool(repeaters)
        # Streams fail over together, so a bystander can share a second death too. A request that
        # has never had output is the likelier cause.
        likeliest = {suspect for suspect in repeaters if not suspect.had_output} or repeaters
        for bystander in repeaters - likeliest:
            bystander.deaths.discard(death)
        # One more try tells several apart, unless it could cost the last worker.
        if len(likeliest) > 1 and sum(worker.state is State.UP for worker in self.workers) > 1:
            likeliest = {suspect for suspect in likeliest if len(suspect.deaths) > _DEATHS}
        for suspect in likeliest:
            suspect.refused_until = self.clock() + _REFUSAL_S
            self._remember(suspect)
            log.error(
                "%d workers died while they ran one request, which is refused for %g s",
                len(suspect.deaths),
                _REFUSAL_S,
                extra={"fields": {"request_id": suspect.request_id}},
            )

    def _remember(self, suspect: _Suspect) -> None:
        self._forget(suspect.digest)
        suspect.lost_at = self.clock()
        self._suspects[suspect.digest] = suspect
        self._sizes[suspect.size] += 1
        self._prune()

    def _forget(self, digest: int) -> None:
        if (suspect := self._suspects.pop(digest, None)) is not None:
            self._sizes[suspect.size] -= 1
            if not self._sizes[suspect.size]:
                del self._sizes[suspect.size]

    def _prune(self) -> None:
        while oldest := next(iter(self._suspects.values()), None):
            if len(self._suspects) <= _MAX_SUSPECTS and oldest.lost_at > self.clock() - _MEMORY_S:
                return
            self._forget(oldest.digest)
