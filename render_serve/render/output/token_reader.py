"""The `ReplyReader`: a detokenizer, then stop strings, then a parser."""

from collections.abc import Sequence

from render_serve.protocol.reply import ContentDelta, ReplyEvent
from render_serve.render.output import saved
from render_serve.render.output.detokenizer import Detokenizer
from render_serve.render.output.parsing.parser import Parser
from render_serve.render.output.stops import StopFilter
from render_serve.render.output.vocabulary import Marks


class TokenReader:
    __slots__ = (
        "_detokenizer",
        "_layout",
        "_marks",
        "_min_tokens",
        "_parser",
        "_stops",
        "stop_string",
        "tokens_read",
    )

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: StopFilter | None,
        min_tokens: int,
        parser: Parser | None,
        marks: Marks,
        layout: str,
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._min_tokens = min_tokens
        self._parser = parser
        self._marks = marks
        self._layout = layout
        self.stop_string: str | None = None
        self.tokens_read = 0

    def feed(self, token_ids: Sequence[int], *, stopped: bool = False) -> list[ReplyEvent]:
        if self.stop_string is not None:
            return []
        step, count = self._detokenizer.step, len(token_ids)
        if stopped:
            token_ids = token_ids[:-1]
        if (stops := self._stops) is None:
            text = step(token_ids[0]) if len(token_ids) == 1 else "".join(map(step, token_ids))
        else:
            pieces = []
            for position, token_id in enumerate(token_ids, self.tokens_read):
                pieces.append(stops.feed(step(token_id), position >= self._min_tokens))
                if stops.met is not None:
                    self.stop_string, count = stops.met.translate(self._marks.shown), len(pieces)
                    break
            text = "".join(pieces)
        self.tokens_read += count
        if not text:
            return []
        return [ContentDelta(text)] if self._parser is None else self._parser.feed(text)

    def finish(self) -> list[ReplyEvent]:
        text = ""
        if self.stop_string is None:
            text = self._detokenizer.finish()
            if self._stops is not None:
                text = self._stops.finish() + text
        if self._parser is None:
            return [ContentDelta(text)] if text else []
        return self._parser.feed(text) + self._parser.finish()

    def save(self) -> str:
        state = saved.Saved(
            layout=self._layout,
            tokens_read=self.tokens_read,
            pending=self._detokenizer.pending.hex(),
            previous=self._detokenizer.previous,
            stop_held=self._stops.held if self._stops else "",
            stop_string=self.stop_string,
            memory=self._parser.memory if self._parser else None,
        )
        return saved.dump(state)

    def restore(self, state: saved.Saved) -> None:
        """Takes up all of `state` but the parser's memory, with which the parser was built."""
        self.tokens_read = state.tokens_read
        self.stop_string = state.stop_string
        self._detokenizer.pending = bytes.fromhex(state.pending)
        self._detokenizer.previous = state.previous
        if self._stops is not None:
            self._stops.held = state.stop_held
