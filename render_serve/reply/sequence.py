"""Turns one sequence's token deltas into the steps of a reply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from render_serve.protocol.call import ReplyOptions
from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.reply import CallStart, ReasoningDelta, ReplyEvent, Step, Usage
from render_serve.render import deadline
from render_serve.reply.reader import ReplyReader

_TOKENS_AT_ONCE = 64


@dataclass(eq=False)
class SequenceReader:
    """Once a step has a `finish_reason`, abort the sequence: the engine may not know it ended."""

    index: int
    reader: ReplyReader | None  # Without one, steps hold token IDs only.
    options: ReplyOptions
    usage: Usage
    stop_token_ids: Collection[int] = ()  # The caller's own. Any other just ends the turn.
    counts_cache: bool = True  # Of the sequences that share a prompt, only one does.

    _cached_tokens = _reasoning_tokens = 0
    _before_answer = True
    hides_call = False  # The sequence was ended at a second call, which the caller is not shown.

    def __post_init__(self) -> None:
        self._filters = not (self.options.include_reasoning and self.options.parallel_tool_calls)

    def steps(self, delta: TokenDelta) -> list[Step]:
        """One step; or one for each token, where logprobs must stay beside their own text."""
        ids, logprobs = delta.token_ids, delta.logprobs
        if logprobs is None or len(ids) < 2 or self.reader is None:
            return [self.read(delta)]
        steps = []
        for i in range(len(ids)):
            piece = delta._replace(token_ids=ids[i : i + 1], logprobs=logprobs[i : i + 1])
            if i > 0:
                piece = piece._replace(prompt_logprobs=None)
            if i < len(ids) - 1:
                piece = piece._replace(finish_reason=None, stop_reason=None)
            steps.append(self.read(piece))
            if steps[-1].finish_reason is not None:
                break
        return steps

    def read(self, delta: TokenDelta, *, stopped: bool | None = None) -> Step:
        """`stopped` says whether the last token is a stop token; by default, as engines promise."""
        ids, finish, stop_token, logprobs, cached, prompt_logprobs = delta
        usage, reader = self.usage, self.reader
        if cached is not None and self.counts_cache:
            cached = min(cached, usage.prompt_tokens or cached)
            usage.cached_tokens = (usage.cached_tokens or 0) + cached - self._cached_tokens
            self._cached_tokens = cached
        if self.options.prompt_only:
            return Step(self.index, [], (), None, finish and "length", None, prompt_logprobs)
        is_own = stop_token is not None and stop_token in self.stop_token_ids
        stop_reason: int | str | None = stop_token if is_own else None
        events: list[ReplyEvent] = []
        warnings: Sequence[Notice] = ()
        if reader is not None:
            before = reader.tokens_read
            stopped = finish == "stop" if stopped is None else stopped
            hides_last = stopped and not self.options.include_stop_str_in_output
            events = self._feed(reader, ids, hides_last)
            if finish is not None or reader.stop_string is not None:
                events += reader.finish(chosen=finish == "stop" and not is_own)
            if reader.stop_string is not None:
                finish, stop_reason = "stop", reader.stop_string
                ids = ids[: reader.tokens_read - before]
                logprobs = logprobs and logprobs[: len(ids)]
            if self._filters:
                events = self._filter(events)
                if self.hides_call:
                    finish, stop_reason = "stop", None
            if finish is not None:
                warnings = reader.warnings()
        usage.completion_tokens += len(ids)
        return Step(
            self.index, events, ids, logprobs, finish, stop_reason, prompt_logprobs, warnings
        )

    def read_more(self, delta: TokenDelta) -> Step:
        """`read`, for a delta with no finish reason or logprobs. Most are a token of the answer."""
        ids, reader = delta.token_ids, self.reader
        if self._before_answer or self._filters or len(ids) != 1 or delta.cached_tokens is not None:
            return self.read(delta)
        assert reader is not None, "only text shows that the answer has begun"
        events = reader.feed(ids)
        self.usage.completion_tokens += 1
        if reader.stop_string is None:
            return Step(self.index, events, ids)
        events += reader.finish()
        return Step(
            self.index, events, ids, None, "stop", reader.stop_string, None, reader.warnings()
        )

    def _feed(self, reader: ReplyReader, ids: Sequence[int], stopped: bool) -> list[ReplyEvent]:
        # Token by token until the answer starts, so that the count ignores how deltas were cut.
        events: list[ReplyEvent] = []
        fed = 0
        while fed < len(ids) and reader.stop_string is None:
            if fed:
                deadline.expect(0)
            start, fed = fed, fed + (1 if self._before_answer else _TOKENS_AT_ONCE)
            new = reader.feed(ids[start:fed], stopped=stopped and fed >= len(ids))
            for event in new if self._before_answer else ():
                if isinstance(event, ReasoningDelta):
                    self.usage.reasoning_tokens += reader.tokens_read - self._reasoning_tokens
                    self._reasoning_tokens = reader.tokens_read
                else:
                    self._before_answer = False
            events += new
        return events

    def _filter(self, events: list[ReplyEvent]) -> list[ReplyEvent]:
        kept = []
        for event in events:
            if (
                isinstance(event, CallStart)
                and event.index
                and not self.options.parallel_tool_calls
            ):
                self.hides_call = True
                break
            if self.options.include_reasoning or not isinstance(event, ReasoningDelta):
                kept.append(event)
        return kept
