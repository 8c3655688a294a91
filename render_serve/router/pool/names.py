"""Follows the names that workers list: adapters are loaded and unloaded while they run."""

import asyncio
import contextvars
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence

from render_serve.backends.client import WorkerFault
from render_serve.backends.listing import Listing
from render_serve.fingerprint.differences import printable
from render_serve.pipeline.model import ServedModel
from render_serve.router.pool.matching import matches
from render_serve.router.pool.worker import State, Worker

log = logging.getLogger(__name__)

_INTERVALS = 5  # Health intervals between two readings.
_PAUSE_S = 0.5  # The least time between two rounds that unknown names ask for.
_CARDS_PER_S = 10_000  # The most that they have us read, which takes a few percent of a core.


class Names:
    def __init__(
        self,
        models: Sequence[ServedModel],
        workers: Sequence[Worker],
        health_interval: float,
        on_change: Callable[[], None],
    ) -> None:
        self._models = models
        self._workers = workers
        self._interval = health_interval
        self._on_change = on_change
        self._next: asyncio.Task[None] | None = None  # A round that has yet to ask.
        self._rounds: set[asyncio.Task[None]] = set()
        self._next_at = -math.inf

    async def follow(self, worker: Worker) -> None:
        """Part of a worker's check. A request that failed may have named a lost adapter."""
        is_due = time.monotonic() - worker.listed_at >= _INTERVALS * self._interval
        if is_due or worker.state is State.CHECKING:
            await self._read(worker)

    async def refresh(self) -> None:
        """Callers share a round, so that many unknown names cost the workers no more than one."""
        if self._next_at > time.monotonic() + _PAUSE_S or not self._with_adapters():
            return
        if self._next is None:
            self._next = asyncio.create_task(self._round(), context=contextvars.Context())
            self._rounds.add(self._next)
            self._next.add_done_callback(self._rounds.discard)
        await asyncio.wait([self._next])

    async def close(self) -> None:
        for task in self._rounds:
            task.cancel()
        await asyncio.gather(*self._rounds, return_exceptions=True)

    def _with_adapters(self) -> list[Worker]:
        up = [w for w in self._workers if w.in_service and w.model]
        return [worker for worker in up if worker.known and worker.known.backend.loads_adapters]

    async def _round(self) -> None:
        await asyncio.sleep(max(self._next_at - time.monotonic(), 0))
        workers = self._with_adapters()
        cards = sum(len(worker.known.profile.adapters) for worker in workers if worker.known)
        self._next, self._next_at = None, time.monotonic() + max(_PAUSE_S, cards / _CARDS_PER_S)
        await asyncio.gather(*map(self._read, workers))

    async def _read(self, worker: Worker) -> None:
        if worker.known is None:
            return
        backend, began = worker.known.backend, time.monotonic()
        try:
            listing = await backend.listing()
        except WorkerFault:  # Whether it is healthy is for its checks to say.
            listing = None
        if worker.known.backend is not backend or began < worker.listed_at:
            return  # Something newer is known.
        worker.listed_at, known = began, worker.known
        if listing is None:
            return
        if self._has_moved(worker, listing):
            worker.doubt("it serves other models", stale=True)
        elif worker.model and not backend.own_adapter:
            if listing.adapters == (before := known.profile.adapters):
                return
            _announce(worker.url, "has", listing.adapters.keys() - before.keys())
            _announce(worker.url, "no longer has", before.keys() - listing.adapters.keys())
            profile = dataclasses.replace(known.profile, adapters=listing.adapters)
            worker.known = known._replace(profile=profile)
        else:
            return
        self._on_change()

    def _has_moved(self, worker: Worker, listing: Listing) -> bool:
        assert worker.known
        backend = worker.known.backend
        now = worker.model, backend.own_adapter
        if found := matches(self._models, listing):
            is_hidden = not backend.own_adapter and backend.model in listing.adapters
            return is_hidden or (found[0].model.base, found[0].own_adapter) != now
        # SGLang takes the path of new weights as its name, and it is the same worker for all that.
        return worker.model is not None and (now[1] is not None or worker.boot_id is None)


def _announce(url: str, verb: str, names: set[str]) -> None:
    if names:
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        shown = printable(", ".join(sorted(names)[:10]))
        log.info("worker %s %s the adapters %s%s", url, verb, shown, more)
