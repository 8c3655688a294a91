"""Reads one sequence's token IDs as reply events: a detokenizer, stop strings, then a parser."""

import base64
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from render_serve.protocol.conversation import Json, Notice, ToolChoice
from render_serve.protocol.errors import RenderError
from render_serve.protocol.reply import ContentDelta, ReplyEvent, add_events
from render_serve.reply.detokenizer import Detokenizer, Marks
from render_serve.reply.parsing.events import MAX_HELD, ParserState
from render_serve.reply.parsing.lookahead import CUT, END, MAX_FAR, STOPPED
from render_serve.reply.parsing.parser import Parser
from render_serve.reply.parsing.slips import NOTICES

_MAX_STATE_CHARS = 2 << 20
_MAX_TAIL_CHARS = MAX_FAR + 256
_MAX_SAVED_THOUGHT = 4096  # The caller sends the state back with every chunk.
_UNSET, _ALWAYS = msgspec.to_builtins(ParserState("")), ("state", "content")


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadOptions:
    parse: bool = True  # False for completions: everything is content.
    tools: Sequence[Json] = ()
    tool_choice: ToolChoice = ToolChoice()
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    stops_in_reasoning: bool = False  # For a reply that an engine has stopped already.
    min_tokens: int = 0  # Stop strings that end within this many tokens are ignored.
    skip_special_tokens: bool = True  # In content. Parsers still see their markers.


class StopFilter:
    """Passes text on, but for an ending that may turn out to begin a stop string."""

    __slots__ = ("_first", "_include", "_longest", "_stops", "held", "met")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        """`stops` holds at least one string, and no empty one."""
        self._stops = stops
        self._include = include
        self._longest = max(map(len, stops))
        self._first = re.compile(f"[{re.escape(''.join(sorted({stop[0] for stop in stops})))}]")
        self.held = ""
        self.met: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        seen, text = len(self.held), self.held + text
        if self._first.search(text) is None:
            self.held = ""
            return text
        # The stop that ends first wins, as it would if the text came one character at a time.
        hits = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if hits and may_stop:
            end, start = min(hits)
            self.held, self.met = "", text[start:end]
            return text[: end if self._include else start]
        for candidate in self._first.finditer(text, max(0, len(text) - self._longest + 1)):
            ending = text[candidate.start() :]
            if any(stop.startswith(ending) for stop in self._stops):
                self.held = ending
                return text[: candidate.start()]
        self.held = ""
        return text

    def finish(self) -> str:
        text, self.held = self.held, ""
        return text


@dataclass(slots=True)
class StreamState:
    layout: str  # The parsers that made it.
    tokens_read: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    pending: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{2}){0,3}\Z")]
    previous: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None
    stop_held: str
    stop_string: str | None
    memory: ParserState | None


def dump_state(saved: StreamState) -> str:
    # The standard library's JSON, because it can write the lone surrogates that marks are.
    fields = msgspec.to_builtins(saved)
    if memory := fields["memory"]:
        fields["memory"] = {k: v for k, v in memory.items() if v != _UNSET[k] or k in _ALWAYS}
    data = json.dumps(fields, separators=(",", ":")).encode()
    return base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode()


def load_state(state: str, marks: dict[int, str]) -> StreamState:
    """The checksum catches accidents. A forged state can spoil only its sender's reply."""
    try:
        if len(state) > _MAX_STATE_CHARS:
            raise ValueError("it is too long")
        raw = base64.urlsafe_b64decode(state)
        if zlib.crc32(raw[4:]).to_bytes(4) != raw[:4]:
            raise ValueError("its checksum is wrong")
        fields = json.loads(data := raw[4:].decode())
        if "\\u" in data:  # Only an escape can give a lone surrogate, which must be a mark.
            json.dumps(fields, ensure_ascii=False).translate(marks).encode()
        saved = msgspec.convert(fields, StreamState)
        if (memory := saved.memory) is not None:
            thought = memory.thought or ()
            # These go out as they are, so they can hold no marks.
            for text in (memory.name, memory.id, memory.early, saved.stop_string, *thought):
                (text or "").encode()
            if memory.value == "undecided":
                memory.word.encode()
            for prose in (memory.content, memory.reasoning):
                if (prose.trailing + (prose.leading or "")).strip():
                    raise ValueError("it holds text in place of whitespace")
            if (
                max(len(memory.tail), memory.awaited) > _MAX_TAIL_CHARS
                or len(memory.word) > MAX_HELD
            ):
                raise ValueError("it holds too much")
            if memory.announced and not (memory.flowing or memory.early):
                raise ValueError("its call has no arguments")
            if memory.flowing and not memory.announced:
                raise ValueError("its arguments have no call")
            if not int(memory.announced) <= memory.calls <= 1 << 32:
                raise ValueError("its count of calls is wrong")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged("it is damaged") from error
    return saved


def damaged(cause: str) -> RenderError:
    message = f"stream_state cannot be used: {cause}. Send it back as it was returned"
    return RenderError(message, param="stream_state")


@dataclass(slots=True, eq=False)
class ReplyReader:
    _detokenizer: Detokenizer
    _stops: StopFilter | None
    _min_tokens: int
    _parser: Parser | None
    _marks: Marks
    _layout: str
    _spares_reasoning: bool  # Whether stop strings apply only from its end.
    stop_string: str | None = None
    tokens_read: int = 0

    def feed(self, token_ids: Sequence[int], *, stopped: bool = False) -> list[ReplyEvent]:
        if self.stop_string is not None:
            return []
        step, count, parser = self._detokenizer.step, len(token_ids), self._parser
        if count != 1 or stopped:
            return self._feed_many(token_ids[:-1] if stopped else token_ids, count)
        self.tokens_read += 1
        text = step(token_ids[0])
        if (stops := self._stops) is not None and text:
            if self._spares_reasoning and parser and (chars := parser.before_answer(text)):
                if chars < len(text) or stops.held:
                    return self._feed_across(parser, stops, text)
            else:
                text = stops.feed(text, self.tokens_read > self._min_tokens)
                if stops.met is not None:
                    self.stop_string = stops.met.translate(self._marks.shown)
        if not text:
            return []
        return parser.feed(text) if parser else [ContentDelta(text)]

    def _feed_many(self, token_ids: Sequence[int], count: int) -> list[ReplyEvent]:
        """`count` includes a stop token that is left out."""
        total = self.tokens_read + count
        events: list[ReplyEvent] = []
        if self._stops is None:
            events = self._parse("".join(map(self._detokenizer.step, token_ids)))
        else:
            for token_id in token_ids:
                add_events(events, self.feed((token_id,)))
        if self.stop_string is None:
            self.tokens_read = total
        return events

    def _feed_across(self, parser: Parser, stops: StopFilter, text: str) -> list[ReplyEvent]:
        """For a token within which the answer may begin."""
        events: list[ReplyEvent] = []
        while text and (chars := parser.before_answer(text)):
            events += parser.feed(stops.finish() + text[:chars])
            text = text[chars:]
        events += self._parse(stops.feed(text, self.tokens_read > self._min_tokens) if text else "")
        self.stop_string = stops.met and stops.met.translate(self._marks.shown)
        return events

    def _parse(self, text: str) -> list[ReplyEvent]:
        if not text:
            return []
        return [ContentDelta(text)] if self._parser is None else self._parser.feed(text)

    def finish(self, *, chosen: bool = False) -> list[ReplyEvent]:
        """`chosen`: the model ended its turn, and no limit did."""
        text, ending = "", STOPPED
        if self.stop_string is None:
            text, ending = self._detokenizer.finish(), END if chosen else CUT
            if self._stops is not None:
                text = self._stops.finish() + text
        if self._parser is None:
            return [ContentDelta(text)] if text else []
        return self._parser.feed(text) + self._parser.finish(ending)

    def warnings(self) -> list[Notice]:
        """For what has been mended or given up so far."""
        return [NOTICES[slip] for slip in self._parser.memory.slips] if self._parser else []

    def save(self) -> str:
        memory = self._parser.memory if self._parser else None
        if memory is not None and memory.thought:
            fits = memory.thought_chars <= _MAX_SAVED_THOUGHT
            memory = replace(memory, thought=["".join(memory.thought)] if fits else None)
        state = StreamState(
            layout=self._layout,
            tokens_read=self.tokens_read,
            pending=self._detokenizer.pending.hex(),
            previous=self._detokenizer.previous,
            stop_held=self._stops.held if self._stops else "",
            stop_string=self.stop_string,
            memory=memory,
        )
        return dump_state(state)

    def restore(self, state: StreamState) -> None:
        """Takes up all of `state` but the parser's memory, with which the parser was built."""
        self.tokens_read = state.tokens_read
        self.stop_string = state.stop_string
        self._detokenizer.pending = bytes.fromhex(state.pending)
        self._detokenizer.previous = state.previous
        if self._stops is not None:
            self._stops.held = state.stop_held
