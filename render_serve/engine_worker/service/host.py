"""The engine's side of a worker. One thread steps, and another admits requests beside it."""

import asyncio
import logging
import threading
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

import uvloop

from render_serve.engine_worker.core.block_pool import CachedBlock
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.job import Job
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.messages import (
    Admit,
    Answer,
    Close,
    EngineFacts,
    TakeSnapshot,
    Truncate,
    Verdict,
)
from render_serve.engine_worker.service.step_loop import StepLoop, as_block
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import ServeError, Unavailable

logger = logging.getLogger(__name__)

_ADMISSION_SECONDS = 0.005
# A snapshot goes out in pieces, so that it holds the GIL only briefly.
_SNAPSHOT_BLOCKS = 512
_SNAPSHOT_REST_SECONDS = 0.001


def facts_of(engine: Engine, weights: str, adapters: dict[str, str]) -> EngineFacts:
    return EngineFacts(
        max_model_len=engine.max_model_len,
        vocab_size=engine.model.config.vocab_size,
        block_size=engine.pool.block_size,
        num_blocks=engine.pool.num_blocks,
        max_num_seqs=engine.scheduler.max_num_seqs,
        kernels=engine.model.kernels.name,
        weights=weights,
        adapters=adapters,
        has_grammars=bool(engine.grammars),
        has_images=bool(engine.encoder),
    )


class Host:
    def __init__(self, engine: Engine, channel: Channel, options: WorkerOptions) -> None:
        self._engine = engine
        self._channel = channel
        self._steps = StepLoop(engine, channel, options)
        self._parts: dict[int, Any] = {}
        self._preparing: dict[int, asyncio.Task[Job]] = {}
        self._jobs: dict[int, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitting = asyncio.Lock()
        self._checking = asyncio.Lock()
        self._sending = asyncio.Lock()
        self._unrested_seconds = 0.0

    def run(self) -> None:
        """Steps on this thread until the other side closes the channel."""
        listening = threading.Event()
        thread = threading.Thread(
            target=uvloop.run, args=[self._listen(listening)], name="admission", daemon=True
        )
        thread.start()
        listening.wait()
        self._steps.run()
        thread.join()

    async def _listen(self, listening: threading.Event) -> None:
        self._loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._channel.listen(self._receive, ended.set)
        listening.set()
        await ended.wait()
        self._steps.stop()

    def _receive(self, message: Admit | Close | Truncate | TakeSnapshot) -> None:
        number = message.number
        match message:
            case Admit():
                task = asyncio.create_task(self._prepare(message.whole(self._parts)))
                task.add_done_callback(partial(self._decide, number))
                self._preparing[number] = task
            case Close():
                for key in message.unused:
                    self._parts.pop(key, None)
                if preparing := self._preparing.pop(number, None):
                    preparing.cancel()
                elif job := self._jobs.pop(number, None):
                    self._steps.post(partial(self._steps.remove, job))
            case Truncate():
                self._steps.post(partial(self._truncate, message))
            case TakeSnapshot():
                self._steps.post(partial(self._take_snapshot, number))

    def _decide(self, number: int, task: "asyncio.Task[Job]") -> None:
        error = None if task.cancelled() else task.exception()
        job = None if task.cancelled() or error else task.result()
        if self._preparing.pop(number, None) is None or task.cancelled():
            error = Unavailable("the sequence was aborted")
        elif error and not isinstance(error, ServeError):
            logger.error("A request could not be admitted", exc_info=error)
            error = ServeError("internal error in the engine")
        assert isinstance(error, ServeError | None)
        self._channel.send(Verdict(number, error))
        if job and not error:
            self._jobs[number] = job
            self._steps.post(partial(self._steps.add, job, number))
        elif job and job.sampling.grammar:
            job.sampling.grammar.close()

    async def _prepare(self, request: TokenRequest) -> Job:
        job = await self._begin(request)
        grammar = job.sampling.grammar
        try:
            if grammar:
                await asyncio.wrap_future(grammar.ask(running=False))
                if error := grammar.refusal(admitting=True):
                    raise error
            if job.tiles:
                await self._check_images(job)
        except BaseException:
            if grammar:
                grammar.close()  # If the client has left, this stops the compilation.
            raise
        return job

    async def _begin(self, request: TokenRequest) -> Job:
        """Mostly rests during a burst, which leaves the GIL to the steps."""
        async with self._admitting:
            if (seconds := self._unrested_seconds) > _ADMISSION_SECONDS:
                await asyncio.sleep(3 * seconds if self._engine.busy else 0)
                self._unrested_seconds = 0.0
            began = time.thread_time()
            try:
                return self._engine.begin(request)
            finally:
                self._unrested_seconds += time.thread_time() - began

    async def _check_images(self, job: Job) -> None:
        """So that a damaged file is a 400, before the tower spends time on the other images."""
        assert self._engine.encoder is not None
        pictures = self._engine.encoder.pictures
        for tile in pictures.unchecked(job.tiles):
            async with self._checking:  # One at a time, which leaves a thread for the tower's.
                await asyncio.wrap_future(pictures.check(tile))

    def _truncate(self, asked: Truncate) -> None:
        """Between steps."""
        self._engine.truncate(
            asked.token_ids, asked.keep, asked.cache_salt, asked.images, asked.adapter
        )
        self._steps.report([])
        self._channel.send(Answer(asked.number, [], last=True))

    def _take_snapshot(self, number: int) -> None:
        """Between steps. The entries never change, so the other thread can send them later."""
        self._steps.report([])
        self._channel.send(Answer(number, [], last=False))
        entries = self._engine.pool.cached()
        self._loop.call_soon_threadsafe(lambda: self._spawn(self._send_blocks(number, entries)))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _send_blocks(self, number: int, entries: list[CachedBlock]) -> None:
        start = 0
        async with self._sending:  # Or the other side would hold a copy of the cache for each.
            while start < len(entries):
                if not self._channel.backlog:  # Or the steps' reports would queue behind pieces.
                    piece = entries[start : (start := start + _SNAPSHOT_BLOCKS)]
                    self._channel.send(Answer(number, list(map(as_block, piece)), last=False))
                await asyncio.sleep(_SNAPSHOT_REST_SECONDS)
            self._channel.send(Answer(number, [], last=True))
