"""What the parser does with text and markers: the sinks and actions that the tables name.

A sink takes text and returns how many characters it accepts. An action returns whether the
marker makes sense here. After either refuses, the parser gives the held text back as prose.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from json.encoder import encode_basestring as quote
from typing import Any, Literal

from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
)
from render_serve.render.output.parsing.prose import Prose
from render_serve.render.output.parsing.values import parameter_types, typed_json

MAX_DEPTH = 256
# How long a value of uncertain type may grow before it has to be streamed.
_MAX_SCALAR, _MAX_CONTAINER = 64, 2048
_ID = re.compile(r"[\w\s.:/-]*")
_KEY = re.compile(r"[^<\n]*")
_UNMARKED_CALL = re.compile(r"[\s\[,]*\{")
_NAME_IN_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?", re.DOTALL)


@dataclass(slots=True)
class Memory:
    """All that a parser remembers. Each field has a bounded size."""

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


class Writer:
    def __init__(
        self,
        memory: Memory,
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

    # Sinks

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
            if not begins_one and word.rstrip() not in self._tools:
                return count
            memory.word = word
        return len(text)

    def id(self, text: str) -> int:
        return self._collect(_ID, text)

    def key(self, text: str) -> int:
        return self._collect(_KEY, text)

    def word(self, text: str) -> int:
        self.memory.word += text
        return len(text)

    def json(self, text: str) -> int:
        self._write(text if text.isascii() else text.translate(self._in_arguments))
        return len(text)

    def value(self, text: str) -> int:
        memory = self.memory
        shown = text if text.isascii() else text.translate(self._in_arguments)
        if memory.value == "undecided":
            memory.word += shown
            nests = not memory.types or "array" in memory.types or "object" in memory.types
            limit = _MAX_CONTAINER if nests else _MAX_SCALAR
            if len(memory.word) > limit:
                self._stream_value(nests and memory.word[:limit].lstrip().startswith(("[", "{")))
        else:
            self._write(quote(shown)[1:-1] if memory.value == "string" else shown)
        return len(text)

    # Actions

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
        return self.memory.depth <= MAX_DEPTH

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

    def end_key(self) -> bool:
        memory = self.memory
        key = self._take_word().translate(self._in_arguments)
        self._write(f"{self._separator()}{quote(key)}: ")
        top = memory.depth == 1
        memory.types = parameter_types(self._tools.get(memory.name), key) if top else []
        return True

    def end_any_key(self) -> bool:
        """Ends a key without quotes, or follows one that has gone out as a string."""
        if self.has_word():
            return self.end_key()
        self.memory.comma = False
        self._write(": ")
        return True

    def has_word(self) -> bool:
        return bool(self.memory.word.strip())

    def open_value(self) -> bool:
        """Begins a value whose type only the schema can tell."""
        if self.memory.types == ["string"]:
            return self.open_string()
        self.memory.value = "undecided"
        return True

    def open_json(self) -> bool:
        """Begins a value that the model says is no string."""
        self.memory.types = []
        return self.open_value()

    def open_string(self) -> bool:
        self.memory.value = "string"
        self._write(self._separator() + '"')
        return True

    def open_quoted(self) -> bool:
        """Begins a string, unless the schema rules that out: some templates quote every value."""
        memory = self.memory
        if self.has_word():
            return False
        memory.word = ""
        other = memory.depth == 1 and memory.types and "string" not in memory.types
        return self.open_value() if other else self.open_string()

    def close_value(self) -> bool:
        memory = self.memory
        if memory.value == "undecided":
            self._write(typed_json(memory.word, memory.types))
        elif memory.value == "string":
            self._write('"')
        memory.value, memory.word, memory.comma = "none", "", True
        return True

    def end_scalar(self) -> bool:
        """Ends a value without quotes, if there is one."""
        if word := self._take_word():
            self._write(self._separator() + typed_json(word.translate(self._in_arguments), []))
            self.memory.comma = True
        return True

    def open_nested(self) -> bool:
        if self.has_word() or not self.push():
            return False
        self._write(self._separator())
        return True

    def close_nested(self) -> bool:
        self.end_scalar()
        self.memory.comma = True
        return self.pop()

    def close_parenthesis(self) -> bool:
        """Ends a tuple, or the call."""
        self.close_nested()
        self._write("]" if self.memory.depth > 0 else "}")
        return True

    # For the parser

    def give_up(self) -> None:
        """What is held is no call. One that was announced keeps the arguments that it has."""
        memory = self.memory
        if memory.value == "undecided" and memory.word:
            self._stream_value(memory.types != [] and "string" not in memory.types)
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

    def _stream_value(self, verbatim: bool) -> None:
        text, self.memory.word = self.memory.word, ""
        self.memory.value = "verbatim" if verbatim else "string"
        self._write(text if verbatim else quote(text)[:-1])

    def _collect(self, allowed: re.Pattern[str], text: str) -> int:
        match = allowed.match(text)
        return self.word(match[0] if match else "")

    def _take_word(self) -> str:
        word, self.memory.word = self.memory.word.strip(), ""
        return word

    def _separator(self) -> str:
        needed, self.memory.comma = self.memory.comma, False
        return ", " if needed else ""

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
