"""The set of workers, as they join and drain."""

import asyncio
import logging
from collections.abc import Sequence

from render_serve.router.monitor import Monitor, Surroundings
from render_serve.router.targets import Target
from render_serve.router.worker import State, Worker

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, workers: list[Worker], around: Surroundings) -> None:
        """It keeps `workers` up to date, in place."""
        self._workers = workers
        self._around = around
        self._tasks: set[asyncio.Task[None]] = set()

    def reconcile(self, targets: Sequence[Target]) -> None:
        """A worker that is no longer listed gets nothing new, and leaves when it is idle."""
        staying = {w.target: w for w in self._workers if w.state is not State.DRAINING}
        leaving = staying.keys() - set(targets)
        for target in leaving:
            log.info("worker %s is draining", target.url)
            staying[target].become(State.DRAINING)
            staying[target].wake.set()
        for target in targets:
            if target not in staying:
                worker = Worker(target, self._around.index.add())
                self._workers.append(worker)
                task = asyncio.create_task(self._watch(worker))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        if leaving:
            self._around.on_change()

    async def close(self) -> None:
        # A cancellation that meets an HTTP client's own timeout can be lost, so it is repeated.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)

    async def _watch(self, worker: Worker) -> None:
        await Monitor(worker, self._around).run()
        self._workers.remove(worker)
        self._around.index.discard(worker.cache)
        log.info("worker %s has left", worker.url)
