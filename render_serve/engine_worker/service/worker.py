"""The worker's `TokenEngine`: the HTTP side of the channel to the engine's process."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol, get_args

from render_serve.api.timeline import Stage, Timeline, current_timeline
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.events import EventPublisher, wire_events
from render_serve.engine_worker.service.gate import Gate
from render_serve.engine_worker.service.messages import (
    Answer,
    Block,
    EngineFacts,
    Failed,
    Report,
    SharedParts,
    TakeSnapshot,
    Totals,
    Truncate,
    Verdict,
    unpack_outputs,
)
from render_serve.engine_worker.service.metrics import REFUSALS, EngineMetrics
from render_serve.engine_worker.service.stream import WorkerStream
from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import Health, TokenRequest
from render_serve.protocol.errors import (
    FingerprintMismatch,
    Overloaded,
    RenderError,
    ServeError,
    Unavailable,
)
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.worker import Capability, EngineInfo, Load, Snapshot

logger = logging.getLogger(__name__)

_NEED_TOKENIZER = ("structured_outputs", "grammar", "delayed_grammar")
_MOST_QUESTIONS = 1024


class EngineSide(Protocol):
    channel: Channel

    def cause_of_death(self) -> str:
        """For when the channel has ended. It may block."""


@dataclass(slots=True)
class _Sequence:
    stream: WorkerStream
    prompt_len: int
    verdict: "asyncio.Future[ServeError | None]"
    timeline: Timeline
    admission: Stage  # The engine checks it, compiles its grammar and reads its images.
    admitted: float = 0.0


@dataclass(slots=True)
class _Question:
    done: "asyncio.Future[ServeError | None]"
    next_event_seq: int | None = None
    blocks: list[Block] = field(default_factory=list)


class Worker:
    def __init__(
        self,
        engine: EngineSide,
        facts: EngineFacts,
        gate: Gate,
        options: WorkerOptions,
        *,
        name: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Binds the event sockets. Raises `SetupError`."""
        self.facts = facts
        self.failure: str | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self._engine = engine
        self._channel = engine.channel
        self._gate = gate
        self._options = options
        self._clock = clock
        self._boot_id = uuid.uuid4().hex
        self._numbers = count()
        self._parts = SharedParts()
        # These two keep what a caller has left until the engine answers, which bounds the channel.
        self._admitting: dict[int, _Sequence] = {}
        self._questions: dict[int, _Question] = {}
        self._open: dict[int, _Sequence] = {}
        self._queued: dict[int, Stage] = {}  # Those of the open ones that hold no blocks.
        self._computed: dict[int, int] = {}
        self._kv_usage = 0.0
        self._ended = ""
        self._metrics = EngineMetrics(name, facts, self.load)
        self._publisher = EventPublisher(options, self._boot_id) if options.kv_events else None

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._heard = self._clock()
        self._channel.listen(self._receive, self._lose_engine)

    async def stop(self) -> None:
        self._end("the worker is shutting down")
        self._channel.close()
        if self._publisher:
            self._publisher.close()

    async def generate(self, request: TokenRequest) -> WorkerStream:
        try:
            self._gate.check(request)
        except FingerprintMismatch:
            REFUSALS.labels("fingerprint").inc()
            raise
        self._check_health()
        queued = self._options.max_num_queued_seqs
        if len(self._open) + len(self._admitting) >= self.facts.max_num_seqs + queued:
            REFUSALS.labels("overload").inc()
            raise Overloaded(f"the worker's queue is full (--max-num-queued-seqs is {queued})")
        if request.sampling.own_syntax is not None:
            try:
                return await self._admit(request.with_one_constraint(True))
            except ServeError:
                self._check_health()
        warnings = request.sampling.fallback_warnings
        return await self._admit(request.with_one_constraint(False), warnings)

    async def truncate_cache(
        self,
        token_ids: TokenIds,
        keep: int,
        cache_salt: str | None,
        model: str | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        prompt = token_ids[: self.facts.max_model_len]
        inside = [
            x._replace(file=x.file._replace(url=""), end=min(x.end, len(prompt)))
            for x in images
            if x.start < len(prompt)
        ]
        adapter = model if model in self.facts.adapters else None
        await self._ask(Truncate(next(self._numbers), prompt, keep, cache_salt, inside, adapter))

    async def snapshot(self) -> Snapshot:
        """The cache as it stood after the batch before `next_event_seq`."""
        answered = await self._ask(TakeSnapshot(next(self._numbers)))
        assert answered.next_event_seq is not None
        events = await asyncio.to_thread(wire_events, answered.blocks)
        return Snapshot(
            boot_id=self._boot_id, next_event_seq=answered.next_event_seq, events=events
        )

    def health(self) -> Health:
        detail = self._ended
        if not detail and (seconds := self._clock() - self._heard) > self._options.step_timeout:
            detail = f"one step has taken {seconds:.0f} s, which is past --step-timeout"
        return Health(alive=not detail, ready=not detail, detail=detail)

    def load(self) -> Load:
        """The open sequences, each as far as the last step has taken it."""
        computed = self._computed
        running = len(self._open.keys() & computed)
        left = (one.prompt_len - computed.get(number, 0) for number, one in self._open.items())
        return Load(
            boot_id=self._boot_id,
            running=running,
            waiting=len(self._open) - running,
            waiting_tokens=sum(max(0, tokens) for tokens in left),
            kv_usage=self._kv_usage,
            next_event_seq=self._next_event_seq,
        )

    def describe(self) -> Mapping[str, Any]:
        facts, gate = self.facts, self._gate
        lacking = [] if facts.has_grammars else [*_NEED_TOKENIZER]
        lacking += [] if facts.has_images else ["images"]
        info = EngineInfo(
            boot_id=self._boot_id,
            accepted_digests=list(gate.digests),
            accepts_text=gate.accepts_text,
            escapes_control_tokens=gate.escapes_control_tokens,
            capabilities=[name for name in get_args(Capability) if name not in lacking],
            max_model_len=facts.max_model_len,
            vocab_size=facts.vocab_size,
            block_size=facts.block_size,
            num_blocks=facts.num_blocks,
            max_num_seqs=facts.max_num_seqs,
            kernels=facts.kernels,
            weights=facts.weights,
            adapters=facts.adapters,
            kv_events=self._publisher.info if self._publisher else None,
        )
        return {"engine": info}

    @property
    def _next_event_seq(self) -> int:
        return self._publisher.next_seq if self._publisher else 0

    def _check_health(self) -> None:
        if not (health := self.health()).alive:
            raise Unavailable(health.detail)

    async def _admit(self, request: TokenRequest, warnings: Sequence[Notice] = ()) -> WorkerStream:
        number = next(self._numbers)
        stream = WorkerStream(partial(self._close, number, "abort"), warnings)
        timeline, verdict = current_timeline(), self._loop.create_future()
        admission = timeline.begin("admit", request.request_id)
        sequence = _Sequence(stream, len(request.token_ids), verdict, timeline, admission)
        try:
            try:
                self._channel.send(self._parts.admit(number, request))
            except RecursionError:
                why = "the output constraint cannot be used: it is nested too deeply"
                raise RenderError(why, param="structured_outputs") from None
            self._admitting[number] = sequence
            if refusal := await sequence.verdict:
                raise refusal
        except BaseException:
            self._close(number, "abort")
            raise
        return stream

    async def _ask(self, message: Truncate | TakeSnapshot) -> _Question:
        """Waits for the end of the step."""
        if self._ended:
            raise Unavailable(self._ended)
        if len(self._questions) >= _MOST_QUESTIONS:
            raise Overloaded(f"{_MOST_QUESTIONS} calls on the KV cache are waiting for a step")
        question = self._questions[message.number] = _Question(self._loop.create_future())
        self._channel.send(message)
        if error := await question.done:
            raise error
        return question

    def _receive(self, message: Report | Verdict | Answer | Failed) -> None:
        if self._ended:
            return
        match message:
            case Report():
                self._deliver(message)
            case Verdict(number, refusal):
                sequence = self._admitting.pop(number)
                sequence.admission.finish()
                if _resolve(sequence.verdict, refusal) and refusal is None:
                    sequence.admitted = time.monotonic()
                    self._open[number] = sequence
                    self._enqueue(number)
            case Answer(number, blocks, last):
                question = self._questions[number]
                if question.next_event_seq is None:
                    question.next_event_seq = self._next_event_seq
                question.blocks += blocks
                if last:
                    _resolve(self._questions.pop(number).done, None)
            case Failed(cause):
                self._fail(cause)

    def _deliver(self, report: Report) -> None:
        """Events go first, so that a router knows of them before the next turn."""
        ran, self._heard, self._computed = self._computed, self._clock(), report.computed
        self._kv_usage = report.kv_usage
        if self._publisher and report.changes:
            self._publisher.publish(wire_events(report.changes))
        tokens, now = 0, time.monotonic()
        for number, result in unpack_outputs(report.outputs):
            if (sequence := self._open.get(number)) is None:
                continue
            sequence.stream.put(result)
            if isinstance(result, ServeError):
                self._close(number, "error")
                continue
            tokens += len(result.token_ids)
            if (cached := result.cached_tokens) is not None:
                self._metrics.began(sequence.prompt_len, cached, now - sequence.admitted)
            if result.finish_reason is not None:
                if wait := self._queued.get(number):  # It began and ended in this step.
                    wait.finish(report.began)
                self._close(number, result.finish_reason)
        for number in self._queued.keys() & report.computed.keys():
            self._queued.pop(number).finish(report.began)
        for number in ran.keys() - report.computed.keys():
            if number in self._open:  # It was preempted.
                self._enqueue(number)
        self._metrics.stepped(tokens, Totals(*report.totals))

    def _enqueue(self, number: int) -> None:
        sequence = self._open[number]
        self._queued[number] = sequence.timeline.begin("queue", sequence.admission.sequence)

    def _close(self, number: int, reason: str) -> None:
        """Does nothing the second time."""
        if wait := self._queued.pop(number, None):
            wait.finish()
        if sequence := self._open.pop(number, None):
            self._metrics.ended(reason, time.monotonic() - sequence.admitted)
        if message := self._parts.close(number):
            self._channel.send(message)

    def _lose_engine(self) -> None:
        def fail(cause: "asyncio.Future[str]") -> None:
            if not self._ended:
                logger.error("%s", cause.result())
                self._fail(cause.result())

        self._loop.run_in_executor(None, self._engine.cause_of_death).add_done_callback(fail)

    def _fail(self, cause: str) -> None:
        self.failure = cause
        self._end(cause)
        self.on_failure()

    def _end(self, cause: str) -> None:
        self._ended = cause = self._ended or cause
        waiting = [sequence.verdict for sequence in self._admitting.values()]
        for future in waiting + [question.done for question in self._questions.values()]:
            _resolve(future, Unavailable(cause))
        for number, sequence in list(self._open.items()):
            sequence.stream.put(Unavailable(cause))
            self._close(number, "error")


def _resolve(future: "asyncio.Future[ServeError | None]", error: ServeError | None) -> bool:
    """False if its caller has left."""
    if waits := not future.done():
        future.set_result(error)
    return waits
