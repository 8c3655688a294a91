"""Turns text and markers into events: prose, and calls whose arguments are already JSON."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
)

MAX_HELD_SPACE = 64
MAX_HELD = 32768  # Characters that may pass before a call shows both a name and arguments.
_MAX_DEPTH, _MAX_NAME = 256, 1024
_ID = re.compile(r"[\w\s.:/-]*")
_UNMARKED_CALL = re.compile(r"[\s\[,]*\{")
_NAME_IN_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?", re.DOTALL)


@dataclass(slots=True)
class Prose:
    """One channel of a reply: its content or its reasoning. Without a `cut`, nothing is trimmed."""

    trailing: str = ""
    leading: str | None = None  # Whitespace since a cut. None once text has followed.
    started: bool = False

    def cut(self) -> None:
        """Notes that a marker has interrupted the text."""
        self.leading = ""

    def take(self, text: str) -> str:
        """Returns what can be sent now."""
        if self.leading is not None:
            body = text.lstrip()
            self.leading = (self.leading + text[: len(text) - len(body)])[-MAX_HELD_SPACE:]
            if not body:
                return ""
            _, newline, indent = self.leading.rpartition("\n")
            separator = (self.trailing or "\n") if self.started else ""
            self.trailing = separator + (indent if newline else "")
            self.leading, text = None, body
        body = text.rstrip()
        if body:
            ready, self.trailing = self.trailing + body, text[len(body) :]
            self.started = True
        else:
            ready, self.trailing = "", self.trailing + text
        if len(self.trailing) > MAX_HELD_SPACE:
            ready += self.trailing[:-MAX_HELD_SPACE]
            self.trailing = self.trailing[-MAX_HELD_SPACE:]
        return ready

    def finish(self) -> str:
        text, self.trailing = self.trailing, ""
        return text if self.leading is None else ""


@dataclass(slots=True)
class ParserState:
    """Each field has a bounded size."""

    state: str
    home: Literal["content", "reasoning"] = "content"  # Where text that is no call belongs.
    tail: str = ""  # May be the start of a marker.
    held: str = ""  # Read, but not yet known to be a call.
    content: Prose = field(default_factory=Prose)
    reasoning: Prose = field(default_factory=Prose)
    calls: int = 0
    after_call: bool = False
    name: str = ""
    id: str = ""
    announced: bool = False  # Whether the current call's `CallStart` has gone out.
    has_arguments: bool = False
    early: str = ""  # Arguments that came before the name.
    depth: int = 0
    comma: bool = False  # Whether the next item needs one before it.
    word: str = ""  # The name, ID, key or value being read.
    types: list[str] = field(default_factory=list)
    value: Literal["none", "string", "undecided", "verbatim"] = "none"


class CallWriter:
    """The sinks and actions that a format's table names.

    A sink takes text and returns how many characters it accepts. An action returns whether the
    marker makes sense here. After either refuses, the parser calls `give_up`.
    """

    def __init__(
        self,
        memory: ParserState,
        tools: Mapping[str, Any],
        in_prose: Mapping[int, str],
        in_arguments: Mapping[int, str],
    ) -> None:
        """`tools` maps names to schemas. The last two say what a stray mark turns into."""
        self.memory = memory
        self.events: list[ReplyEvent] = []
        self._tools = tools
        self._names = sorted(tools)
        self._in_prose = in_prose
        self._in_arguments = in_arguments

    def content(self, text: str) -> int:
        shown = text if text.isascii() else text.translate(self._in_prose)
        self._say(ContentDelta, self.memory.content.take(shown))
        return len(text)

    def reasoning(self, text: str) -> int:
        shown = text if text.isascii() else text.translate(self._in_prose)
        self._say(ReasoningDelta, self.memory.reasoning.take(shown))
        return len(text)

    def space(self, text: str) -> int:
        return len(text) - len(text.lstrip())

    def name(self, text: str) -> int:
        """Stops at the first character that no tool's name has, so that prose is not held up."""
        memory, names = self.memory, self._names
        for count, char in enumerate(text):
            word = (memory.word + char).lstrip()
            at = bisect_left(names, word)
            begins_one = at < len(names) and names[at].startswith(word)
            if len(word) > _MAX_NAME or not (begins_one or word.rstrip() in self._tools):
                return count
            memory.word = word
        return len(text)

    def id(self, text: str) -> int:
        return self._collect(_ID, text)

    def word(self, text: str) -> int:
        self.memory.word += text
        return len(text)

    def json(self, text: str) -> int:
        self._write(text if text.isascii() else text.translate(self._in_arguments))
        return len(text)

    def cut(self) -> bool:
        """The markers so far only divide the reply."""
        self.memory.content.cut()
        self.memory.reasoning.cut()
        self.memory.held = ""
        return True

    def after_call(self) -> bool:
        """The marker closes or separates calls, and so is text unless one came before it."""
        return self.memory.after_call and self.cut()

    def no_name(self) -> bool:
        return not self.memory.word

    def end_name(self) -> bool:
        memory = self.memory
        if memory.name or memory.word.strip() not in self._tools:
            return False
        memory.name = self._take_word()
        return not memory.has_arguments or self._announce()

    def only_tool(self) -> bool:
        """The request named the tool, so the model need not."""
        self.memory.word = self._names[0]
        return self.end_name()

    def end_id(self) -> bool:
        self.memory.id = self._take_word()
        return True

    def skip_id(self) -> bool:
        """For formats that have no IDs. A model that makes one up may use it for every call."""
        self._take_word()
        return True

    def end_naming_id(self) -> bool:
        """Reads an ID such as `functions.NAME:0`."""
        self.end_id()
        match = _NAME_IN_ID.fullmatch(self.memory.id)
        self.memory.word = match[1] if match else ""
        return self.end_name()

    def open_arguments(self) -> bool:
        memory = self.memory
        if memory.has_arguments:
            return False
        memory.has_arguments, memory.depth = True, 1
        self._write("{")
        return not memory.name or self._announce()

    def close_arguments(self) -> bool:
        self._write("}")
        return True

    def push(self) -> bool:
        self.memory.depth += 1
        return self.memory.depth <= _MAX_DEPTH

    def pop(self) -> bool:
        self.memory.depth -= 1
        return True

    def end_call(self) -> bool:
        memory = self.memory
        if memory.name and not memory.has_arguments and not _UNMARKED_CALL.match(memory.held):
            self.open_arguments()
            self.close_arguments()
        if not memory.announced:
            return False
        self._forget_call()
        memory.after_call = True
        return self.cut()

    def give_up(self) -> None:
        """What is held is no call. One that was announced keeps the arguments that it has."""
        memory = self.memory
        held, memory.held, memory.after_call = memory.held, "", False
        self._forget_call()
        (self.content if memory.home == "content" else self.reasoning)(held)

    def finish(self) -> None:
        self.give_up()
        self._say(ReasoningDelta, self.memory.reasoning.finish())
        self._say(ContentDelta, self.memory.content.finish())

    def _forget_call(self) -> None:
        memory = self.memory
        memory.name = memory.id = memory.early = memory.word = ""
        memory.announced = memory.has_arguments = memory.comma = False
        memory.depth, memory.value, memory.types = 0, "none", []

    def _announce(self) -> bool:
        memory = self.memory
        self.events.append(CallStart(memory.calls, memory.name, memory.id or None))
        memory.calls += 1
        memory.announced, memory.home = True, "content"
        early, memory.early = memory.early, ""
        self._write(early)
        return self.cut()

    def _collect(self, allowed: re.Pattern[str], text: str) -> int:
        match = allowed.match(text)
        return self.word(match[0] if match else "")

    def _take_word(self) -> str:
        word, self.memory.word = self.memory.word.strip(), ""
        return word

    def _write(self, text: str) -> None:
        memory, events = self.memory, self.events
        if not memory.announced:
            memory.early += text
            return
        memory.held = ""
        if events and isinstance(last := events[-1], ArgumentsDelta):
            last.text += text
        elif text:
            events.append(ArgumentsDelta(memory.calls - 1, text))

    def _say(self, kind: type[ContentDelta | ReasoningDelta], text: str) -> None:
        events = self.events
        if events and isinstance(last := events[-1], kind):
            last.text += text
        elif text:
            events.append(kind(text))
