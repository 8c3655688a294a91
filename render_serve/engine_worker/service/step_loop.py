"""The thread that owns the engine. It runs posted work between steps, and reports each step."""

import logging
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from render_serve.engine_worker.core.block_pool import CachedBlock
from render_serve.engine_worker.core.engine import Engine, Output
from render_serve.engine_worker.core.job import Job
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.messages import Block, Change, Failed, Report, pack_outputs
from render_serve.protocol.engine import TokenDelta

logger = logging.getLogger(__name__)

_MOST_UNREAD_BYTES = 64 << 20


def as_block(entry: CachedBlock) -> Block:
    parent = entry.parent.hash if entry.parent else None
    return entry.hash, parent, entry.tokens, entry.salt, entry.adapter, entry.images


class StepLoop:
    """`post` and `stop` are for any thread. The rest is for posted work."""

    def __init__(self, engine: Engine, channel: Channel, options: WorkerOptions) -> None:
        self._engine = engine
        self._channel = channel
        # The HTTP process takes a silence of --step-timeout for a step that hangs.
        self._beat_seconds = min(max(options.step_timeout / 10, 0.01), 1.0)
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._numbers: dict[Job, int] = {}
        self._skipped_tiles = 0
        self._began = 0.0  # The latest step.
        engine.pool.events = [] if options.kv_events else None

    def post(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)
        self._engine.wake()

    def stop(self) -> None:
        self._inbox.put(None)
        self._engine.wake()

    def run(self) -> None:
        """Returns after `stop`, or any exception, which ends the engine for good."""
        engine = self._engine
        try:
            while self._work(wait=not engine.busy or self._congested):
                if not self._congested:
                    self._began = time.perf_counter()
                    self.report(engine.step() if engine.busy else [])
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            logger.exception("The engine has failed")
            cause = error if isinstance(error, StepOutOfMemory) else type(error).__name__
            self._channel.send(Failed(f"the engine has failed: {cause}"))

    def add(self, job: Job, number: int) -> None:
        self._numbers[job] = number
        self._engine.add(job)

    def remove(self, job: Job) -> None:
        self._engine.abort(job)
        del self._numbers[job]

    def report(self, outputs: list[Output]) -> None:
        engine, numbers = self._engine, self._numbers
        changes: list[Change] = []
        if events := engine.pool.events:
            changes = [as_block(x.entry) if x.stored else x.entry.hash for x in events]
            events.clear()
        for job, result in outputs if engine.encoder else ():
            if isinstance(result, TokenDelta) and result.cached_tokens is not None:
                self._skipped_tiles += max(len(job.tiles) - job.encoded_tiles, 0)
        encoded_tiles = engine.encoder.encoded if engine.encoder else 0
        report = Report(
            pack_outputs([(numbers[job], result) for job, result in outputs]),
            changes,
            {numbers[job]: job.computed for job in engine.scheduler.running},
            engine.pool.usage,
            (engine.scheduler.preemptions, encoded_tiles, self._skipped_tiles),
            self._began,
        )
        self._channel.send(report)

    @property
    def _congested(self) -> bool:
        """Whether the HTTP process is so far behind that the engine must wait for it."""
        return self._channel.backlog > _MOST_UNREAD_BYTES

    def _work(self, *, wait: bool) -> bool:
        """Only what is here now, so that a flood cannot hold off the step. False: stop."""
        try:
            works = [self._inbox.get(timeout=self._beat_seconds)] if wait else []
        except Empty:
            return True
        works += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for work in works:
            if work is None:
                return False
            work()
        return True
