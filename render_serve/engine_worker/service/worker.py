"""The worker's `TokenEngine`: it joins the event loop to the engine's thread."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

from render_serve.engine_worker.core.block_pool import CacheEvent
from render_serve.engine_worker.core.engine import Output
from render_serve.engine_worker.core.job import Job
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.engine_worker.service.engine_thread import EngineThread
from render_serve.engine_worker.service.events import EventPublisher, wire_events
from render_serve.engine_worker.service.gate import Gate
from render_serve.engine_worker.service.metrics import REFUSALS, EngineMetrics
from render_serve.engine_worker.service.stream import WorkerStream
from render_serve.protocol.engine import Health, TokenRequest
from render_serve.protocol.errors import (
    FingerprintMismatch,
    Overloaded,
    ServeError,
    Unavailable,
)
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.worker import Capability, EngineInfo, Load, Snapshot

T = TypeVar("T")

_NEED_TOKENIZER = ("structured_outputs", "grammar", "delayed_grammar")
_STOP_SECONDS = 10.0
_ADMISSION_SECONDS = 0.005


class _Open(NamedTuple):
    stream: WorkerStream
    admitted: float


async def _compile(grammar: Grammar) -> None:
    await asyncio.wrap_future(grammar.ask(running=False))
    if error := grammar.refusal(admitting=True):
        raise error


class Worker:
    def __init__(
        self, thread: EngineThread, gate: Gate, options: WorkerOptions, *, name: str, weights: str
    ) -> None:
        """Binds the event sockets. Raises `SetupError`."""
        self._thread = thread
        self._engine = thread.engine
        self._gate = gate
        self._options = options
        self._weights = weights
        self._boot_id = uuid.uuid4().hex
        self._open: dict[Job, _Open] = {}
        self._preparing = 0
        self._admitting = asyncio.Lock()
        self._checking = asyncio.Lock()
        self._unrested_seconds = 0.0
        self._metrics = EngineMetrics(name, self._engine, self.load)
        self._publisher = EventPublisher(options, self._boot_id) if options.kv_events else None
        self._engine.pool.events = [] if self._publisher else None

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._thread.on_progress = self._progress
        self._thread.on_failure = lambda cause: self._loop.call_soon_threadsafe(self._end, cause)

    async def stop(self) -> None:
        self._end("the worker is shutting down")
        if await asyncio.to_thread(self._thread.stop, _STOP_SECONDS) and self._publisher:
            self._publisher.close()

    async def generate(self, request: TokenRequest) -> WorkerStream:
        try:
            self._gate.check(request)
        except FingerprintMismatch:
            REFUSALS.labels("fingerprint").inc()
            raise
        queued = self._options.max_num_queued_seqs
        if len(self._open) + self._preparing >= self._engine.scheduler.max_num_seqs + queued:
            REFUSALS.labels("overload").inc()
            raise Overloaded(f"the worker's queue is full (--max-num-queued-seqs is {queued})")
        job = await self._in_own_syntax(request)
        warnings = () if job else request.sampling.fallback_warnings
        job = job or await self._prepare(request.with_one_constraint(False))
        if not (health := self.health()).alive:
            raise Unavailable(health.detail)
        stream = WorkerStream(partial(self._abort, job), warnings)
        self._open[job] = _Open(stream, time.monotonic())
        self._thread.post(partial(self._engine.add, job))
        return stream

    async def truncate_cache(
        self,
        token_ids: TokenIds,
        keep: int,
        cache_salt: str | None,
        model: str | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        prompt = token_ids[: self._engine.max_model_len]
        inside = [x._replace(end=min(x.end, len(prompt))) for x in images if x.start < len(prompt)]
        await self._between_steps(partial(self._engine.truncate, prompt, keep, cache_salt, inside))

    async def snapshot(self) -> Snapshot:
        """The cache as it stood after the batch before `next_event_seq`."""

        def take() -> tuple[int, list[CacheEvent]]:
            self._publish()
            return self._next_event_seq, [CacheEvent(True, x) for x in self._engine.pool.cached()]

        seq, entries = await self._between_steps(take)
        events = await asyncio.to_thread(wire_events, entries)
        return Snapshot(boot_id=self._boot_id, next_event_seq=seq, events=events)

    def health(self) -> Health:
        detail = self._thread.failure or (self._ended.result() if self._ended.done() else "")
        if not detail and (seconds := self._thread.busy_for) > self._options.step_timeout:
            detail = f"one step has taken {seconds:.0f} s, which is past --step-timeout"
        return Health(alive=not detail, ready=not detail, detail=detail)

    def load(self) -> Load:
        """Read while the engine steps, so the figures may be one step apart."""
        pool, jobs = self._engine.pool, list(self._open)
        running = sum(len(job.table.blocks) > 0 for job in jobs)
        return Load(
            boot_id=self._boot_id,
            running=running,
            waiting=len(jobs) - running,
            waiting_tokens=sum(max(0, job.prompt_len - job.computed) for job in jobs),
            kv_usage=1 - pool.available / pool.num_blocks,
            next_event_seq=self._next_event_seq,
        )

    def describe(self) -> Mapping[str, Any]:
        engine, gate = self._engine, self._gate
        lacking = [] if engine.grammars else [*_NEED_TOKENIZER]
        lacking += [] if engine.encoder else ["images"]
        info = EngineInfo(
            boot_id=self._boot_id,
            accepted_digests=list(gate.digests),
            accepts_text=gate.accepts_text,
            escapes_control_tokens=gate.escapes_control_tokens,
            capabilities=[name for name in get_args(Capability) if name not in lacking],
            max_model_len=engine.max_model_len,
            vocab_size=engine.model.config.vocab_size,
            block_size=engine.pool.block_size,
            num_blocks=engine.pool.num_blocks,
            max_num_seqs=engine.scheduler.max_num_seqs,
            kernels=engine.model.kernels.name,
            weights=self._weights,
            kv_events=self._publisher.info if self._publisher else None,
        )
        return {"engine": info}

    @property
    def _next_event_seq(self) -> int:
        return self._publisher.next_seq if self._publisher else 0

    async def _in_own_syntax(self, request: TokenRequest) -> Job | None:
        """None if there is no such grammar, or it cannot be compiled."""
        if request.sampling.own_syntax is None:
            return None
        try:
            return await self._prepare(request.with_one_constraint(True))
        except ServeError:
            return None

    async def _prepare(self, request: TokenRequest) -> Job:
        self._preparing += 1
        grammar = None
        try:
            job = await self._begin(request)
            if grammar := job.sampling.grammar:
                await _compile(grammar)
            if job.tiles:
                await self._check_images(job)
            return job
        except BaseException:
            if grammar:
                grammar.close()  # If the client has left, this stops the compilation.
            raise
        finally:
            self._preparing -= 1

    async def _check_images(self, job: Job) -> None:
        """So that a damaged file is a 400, before the tower spends time on the other images."""
        assert self._engine.encoder is not None
        pictures = self._engine.encoder.pictures
        for tile in pictures.unchecked(job.tiles):
            async with self._checking:  # One at a time, which leaves a thread for the tower's.
                await asyncio.wrap_future(pictures.check(tile))

    async def _begin(self, request: TokenRequest) -> Job:
        """Mostly rests during a burst, which leaves the loop and the GIL to the streams."""
        async with self._admitting:
            if (seconds := self._unrested_seconds) > _ADMISSION_SECONDS:
                await asyncio.sleep(3 * seconds)
                self._unrested_seconds = 0.0
            began = time.thread_time()
            try:
                return self._engine.begin(request)
            finally:
                self._unrested_seconds += time.thread_time() - began

    async def _between_steps(self, work: Callable[[], T]) -> T:
        result = asyncio.wrap_future(self._thread.call(work))
        either: list[asyncio.Future[Any]] = [result, self._ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise Unavailable(self._ended.result())
        return result.result()

    def _progress(self, outputs: list[Output]) -> None:
        """On the engine's thread. Events go first, so that a router knows before the next turn."""
        self._publish()
        if outputs:
            self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _publish(self) -> None:
        if self._publisher and (events := self._engine.pool.events):
            self._publisher.publish(wire_events(events))
            events.clear()

    def _deliver(self, outputs: list[Output]) -> None:
        tokens, now = 0, time.monotonic()
        for job, result in outputs:
            if (entry := self._open.get(job)) is None:
                continue
            entry.stream.put(result)
            if isinstance(result, ServeError):
                self._close(job, "error")
                continue
            tokens += len(result.token_ids)
            if result.cached_tokens is not None:
                self._metrics.began(job, result.cached_tokens, now - entry.admitted)
            if result.finish_reason is not None:
                self._close(job, result.finish_reason)
        self._metrics.stepped(tokens)

    def _close(self, job: Job, reason: str) -> None:
        self._metrics.ended(reason, time.monotonic() - self._open.pop(job).admitted)

    def _abort(self, job: Job) -> None:
        if job in self._open:
            self._close(job, "abort")
            self._thread.post(partial(self._engine.abort, job))

    def _end(self, cause: str) -> None:
        if not self._ended.done():
            self._ended.set_result(cause)
        for job, entry in list(self._open.items()):
            entry.stream.put(Unavailable(cause))
            self._close(job, "error")
