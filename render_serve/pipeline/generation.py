"""The loop that drives a `TokenEngine`: it runs a request's sequences, and reads their steps."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from render_serve.dialects.writing import Writer
from render_serve.protocol.engine import (
    PositionLogprobs,
    RelayedReply,
    TokenDelta,
    TokenEngine,
    TokenRequest,
    TokenStream,
)
from render_serve.protocol.errors import Unavailable
from render_serve.protocol.reply import CallStart, ReplyEvent, Step
from render_serve.protocol.rollout import Rollout, new_call_id
from render_serve.render import budget
from render_serve.reply.sequence import SequenceReader

# Most steps need no wait, and so no coroutine. For any other, this is what is left to await.
Rest: TypeAlias = Coroutine[Any, Any, None] | None
Emit: TypeAlias = Callable[[Step], Rest]
Run: TypeAlias = tuple[TokenRequest, SequenceReader]


class Progress:
    """Is told of one sequence's tokens as they arrive."""

    finish_reason: str | None = None

    def heard(self, tokens: int) -> None:
        pass


class Tappable:
    """A `TokenStream` that can pass tokens on without waking the task that reads it.

    While that task waits for a delta, the stream may give `tap` the delta instead, if it has no
    finish reason and no logprobs. When `tap` returns False, the task gets an empty delta next.
    """

    tap: Callable[[TokenDelta], bool] | None = None


class Weighted(ABC):
    """A `TokenStream` that knows which weights its tokens come from."""

    @abstractmethod
    def weights(self) -> tuple[str | None, str | None]:
        """The model's and the adapter's."""


class _Transcript:
    """A copy of what one sequence's steps hold. Writers merge the originals in place."""

    def __init__(self, emit: Emit, call_prefix: str) -> None:
        self._emit, self._call_prefix = emit, call_prefix
        self._ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self._runs: list[tuple[ReplyEvent, list[str]]] = []  # A first event, and the run's texts.

    def emit(self, step: Step) -> Rest:
        self._add(step)
        return self._emit(step)

    def finish(self, last: Step) -> Step:
        self._add(last)
        events = [
            event if isinstance(event, CallStart) else replace(event, text="".join(texts))
            for event, texts in self._runs
        ]
        return replace(last, events=events, token_ids=self._ids, logprobs=self._logprobs or None)

    def _add(self, step: Step) -> None:
        self._ids += step.token_ids
        if step.logprobs:
            self._logprobs += [PositionLogprobs(each.chosen, ()) for each in step.logprobs]
        for event in step.events:
            if isinstance(event, CallStart):
                # Made here, or only the writer would know it.
                event.id = event.id or new_call_id(self._call_prefix)
                self._runs.append((event, []))
            elif self._runs and type(self._runs[-1][0]) is type(event):
                self._runs[-1][1].append(event.text)
            else:
                self._runs.append((event, [event.text]))


@dataclass
class Generation:
    sequences: Sequence[Run]
    writer: Writer
    reports_abort: bool = False  # Unless the API has such a finish reason, an abort is an error.
    listeners: Sequence[Callable[[Rollout], None]] = ()  # Told before a sequence's last step goes.
    call_prefix: str = "call_"  # Of the API's call IDs.
    progress: Sequence[Progress] = ()  # One for each sequence, if anyone follows them.

    def admitted(self, first: TokenStream) -> None:
        """Comes before the reply opens, which lists the warnings that are known by then."""
        if first.warnings:
            self.writer.reply.warnings = [*self.writer.reply.warnings, *first.warnings]

    async def run(self, engine: TokenEngine, first: TokenStream, emit: Emit) -> None:
        """`first` is the stream of the first sequence, which the engine has admitted."""
        if len(self.sequences) == 1:
            await self._pump(first, *self.sequences[0], emit)
            return
        turn = asyncio.Lock()

        async def emit_in_turn(step: Step) -> None:
            async with turn:
                if rest := emit(step):
                    await rest

        # A sequence is read as soon as it is admitted: the next may be waiting for its place.
        async def admit_and_pump(request: TokenRequest, reader: SequenceReader) -> None:
            stream = await engine.generate(request)
            assert not isinstance(stream, RelayedReply), "only a relayable request is relayed"
            await self._pump(stream, request, reader, emit_in_turn)

        try:
            async with asyncio.TaskGroup() as tasks:
                for sequence in self.sequences[1:]:
                    tasks.create_task(admit_and_pump(*sequence))
                    if budget.is_large():  # Admitting them all at once would hold the loop.
                        await asyncio.sleep(0)
                tasks.create_task(self._pump(first, *self.sequences[0], emit_in_turn))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _pump(
        self, stream: TokenStream, request: TokenRequest, reader: SequenceReader, emit: Emit
    ) -> None:
        progress = self.progress[reader.index] if self.progress else Progress()
        transcript = _Transcript(emit, self.call_prefix) if self.listeners else None
        emit_early = transcript.emit if transcript else emit
        try:
            step = await self._all_but_last(stream, reader, emit_early, progress.heard)
        finally:
            await stream.aclose()
        progress.finish_reason = step.finish_reason
        if late := [each for each in stream.warnings if each not in self.writer.reply.warnings]:
            step.warnings = (*step.warnings, *late)
        if transcript and step.finish_reason != "abort":
            self._announce(stream, request, reader, transcript.finish(step))
        is_failure = step.finish_reason == "abort" and not self.reports_abort
        if is_failure:
            step = Step(step.index, step.events, step.token_ids, step.logprobs)
        if rest := emit(step):
            await rest
        if is_failure:
            raise Unavailable("the engine aborted the request")

    def _announce(
        self, stream: TokenStream, request: TokenRequest, reader: SequenceReader, output: Step
    ) -> None:
        weights, adapter = stream.weights() if isinstance(stream, Weighted) else (None, None)
        rollout = Rollout(
            reply_id=self.writer.reply.id,
            request=request,
            output=output,
            weights=weights,
            adapter_weights=adapter,
            hides_call=reader.hides_call,
        )
        for listener in self.listeners:
            listener(rollout)

    async def _all_but_last(
        self, stream: TokenStream, reader: SequenceReader, emit: Emit, heard: Callable[[int], None]
    ) -> Step:
        left: Step | Rest = None  # By the tap, for this task: the last step, or a wait.

        def tap(delta: TokenDelta) -> bool:
            nonlocal left
            heard(len(delta.token_ids))
            step = reader.read_more(delta)
            left = emit(step) if step.finish_reason is None else step
            return left is None

        if isinstance(stream, Tappable) and len(self.sequences) == 1:  # Several take turns.
            stream.tap = tap
        try:
            async for delta in stream:
                if isinstance(left, Step):
                    return left
                if left is not None:
                    await left
                    left = None
                    continue
                heard(len(delta.token_ids))
                for step in reader.steps(delta):
                    if step.finish_reason is not None:
                        return step
                    if rest := emit(step):
                        await rest
        finally:
            if not isinstance(left, Step | None):
                left.close()  # Cancelled before it began.
        raise Unavailable("the engine's stream ended before the sequence did")
