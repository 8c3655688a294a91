"""Turns text and markers into events: prose, and calls whose arguments are already JSON."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
)
from render_serve.reply.parsing.lookahead import END, STOPPED
from render_serve.reply.parsing.parameters import may_be_wrapped, unwrapped
from render_serve.reply.parsing.prose import Prose
from render_serve.reply.parsing.slips import Slip

MAX_HELD = 32768  # Characters that may pass before it is known whether they are a call.
MAX_THOUGHT = 65536
_MAX_DEPTH, _MAX_NAME, _MAX_NOISE = 256, 1024, 256
_ID = re.compile(r"[\w\s.:/-]*")
_NAME = re.compile(r"[\w.:/-]*")

# A call in doubt counts if it ends the turn. One that is `open` also counts if it grows long, or
# a stop string follows it. An `echo` never does.
Doubt: TypeAlias = Literal["none", "open", "quoted", "echo"]


@dataclass(slots=True)
class ParserState:
    """Each field has a bounded size."""

    state: str
    home: Literal["content", "reasoning"] = "content"  # Where text that is no call belongs.
    tail: str = ""  # From a marker that only more text can decide.
    awaited: int = 0  # How long the tail must grow before that can be tried again.
    held: str = ""  # Read, but not yet known to be a call.
    content: Prose = field(default_factory=Prose)
    reasoning: Prose = field(default_factory=Prose)
    thought: list[str] | None = None  # Reasoning that the prompt opened. It may be the answer.
    thought_chars: int = 0
    slips: list[Slip] = field(default_factory=list)
    calls: int = 0
    after_call: bool = False
    # Calls in doubt are read without events. If they end the turn, they are read again.
    doubt: Doubt = "none"
    marked: bool = False  # Whether the last call began with a marker of the model's format.
    mended: bool = False  # Counts only once it turns out to be a call.
    name: str = ""
    id: str = ""
    announced: bool = False  # Whether the current call's `CallStart` has gone out.
    has_arguments: bool = False
    early: str = ""  # Arguments that have not gone out.
    flowing: bool = False  # Whether some have.
    brackets: str = ""  # The open ones.
    keyed: bool = False  # Whether the current item of an object has its key.
    comma: bool = False  # Whether the next item needs one before it.
    word: str = ""  # The name, ID, key or value being read.
    keys: list[str] = field(default_factory=list)  # Those of the tool's that the call has had.
    types: list[str] = field(default_factory=list)
    value: Literal["none", "string", "undecided", "verbatim"] = "none"
    last: str = ""  # The value's last character so far.
    quoted: int = 0  # Tags or quotes that the value has opened, and not closed.


class CallWriter:
    """The sinks and actions that a format's table names.

    A sink takes text and returns how many characters it accepts. An action returns whether the
    marker makes sense here. After either refuses, the parser gives the call up.
    """

    def __init__(
        self,
        memory: ParserState,
        tools: Mapping[str, Any],
        in_prose: Mapping[int, str],
        in_arguments: Mapping[int, str],
        any_name: bool = True,
    ) -> None:
        """`tools` maps names to schemas. The next two say what a stray mark turns into."""
        self.memory = memory
        self.events: list[ReplyEvent] = []
        self.trusts = False  # Set while calls that were in doubt are read again.
        self._tools = tools
        self._names = sorted(tools)
        self._any_name = any_name and bool(tools)
        self._in_prose = in_prose
        self._in_arguments = in_arguments

    def content(self, text: str) -> int:
        shown = text if text.isascii() else text.translate(self._in_prose)
        self._say(ContentDelta, self.memory.content.take(shown))
        return len(text)

    def reasoning(self, text: str) -> int:
        memory = self.memory
        shown = text if text.isascii() else text.translate(self._in_prose)
        self._say(ReasoningDelta, ready := memory.reasoning.take(shown))
        if memory.thought is not None and ready:
            memory.thought.append(ready)
            memory.thought_chars += len(ready)
            if memory.thought_chars > MAX_THOUGHT:
                memory.thought = None
        return len(text)

    def space(self, text: str) -> int:
        return len(text) - len(text.lstrip())

    def noise(self, text: str) -> int:
        """Words where none belong. They are dropped if a marker follows soon."""
        memory = self.memory
        count = 0 if memory.word else self.space(text)
        room = _MAX_NOISE - len(memory.word) if memory.doubt == "none" else 0
        return count + self.word(text[count : count + max(room, 0)])

    def name(self, text: str) -> int:
        """Without a marker, stops at the first character that no tool's name has."""
        memory, names = self.memory, self._names
        for count, char in enumerate(text):
            word = (memory.word + char).lstrip()
            at = bisect_left(names, word)
            fits = (at < len(names) and names[at].startswith(word)) or word.rstrip() in self._tools
            if len(word) > _MAX_NAME or not (
                fits or (memory.marked and _NAME.fullmatch(word.rstrip()))
            ):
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

    def note(self, slip: Slip) -> bool:
        if self.memory.doubt == "none" and slip not in self.memory.slips:
            self.memory.slips.append(slip)
        return True

    def mend(self) -> bool:
        if self.memory.announced:
            return self.note("tool_call_mended")
        self.memory.mended = True
        return True

    def cut(self) -> bool:
        """The markers so far only divide the reply."""
        memory = self.memory
        if memory.doubt == "none":
            memory.content.cut()
            memory.reasoning.cut()
            memory.held, memory.thought = "", None
        return True

    def drop(self) -> bool:
        return self.note("markup_dropped") and self.cut()

    def drop_noise(self) -> bool:
        return not self.take_word() or self.drop()

    def quote_markup(self) -> bool:
        self.memory.content.quotes_markup = True
        return True

    def open_marked(self) -> bool:
        """A marker in reasoning, in code or within a sentence may only be spoken of."""
        memory = self.memory
        if not self.no_echo():
            return False
        if memory.home == "reasoning":
            self._doubt("quoted" if memory.reasoning.place() in ("sentence", "code") else "open")
        elif (place := memory.content.place()) in ("sentence", "code"):
            self._doubt("quoted" if place == "code" else "open")
        memory.marked = True
        return True

    def no_echo(self) -> bool:
        """A call with markers is no part of an echo that came before it."""
        return not (self.memory.doubt == "echo" and self.memory.after_call)

    def open_message(self) -> bool:
        """A header has said that a call follows, so there is no doubt."""
        self.memory.marked, self.memory.home = True, "content"
        return self.cut()

    def open_bare(self) -> bool:
        self.memory.marked = False
        return True

    def open_doubtful(self) -> bool:
        memory = self.memory
        self._doubt("echo" if memory.marked and (memory.calls or memory.after_call) else "open")
        return self.open_bare()

    def after_call(self) -> bool:
        """The marker closes or separates calls, and so is text unless one came before it."""
        return self.memory.after_call and self.cut()

    def no_word(self) -> bool:
        return not self.memory.word

    def end_name(self, prefix: str = "", numbered: bool = False) -> bool:
        """The name may stand in an ID such as `functions.NAME:0`, whose dot and colon get lost."""
        memory, word = self.memory, self.take_word()
        name, number = word, None
        if word not in self._tools:
            stems = f"functions|{re.escape(prefix[:-1])}" if prefix else "functions"
            ending = r"(?:[:_](\d+))?" if numbered else "()"
            found = re.fullmatch(rf"(?:(?:{stems})[.:_]|:)?(.*?){ending}", word, re.DOTALL)
            name, number = found.groups() if found else (word, None)
        is_known = name in self._tools
        if not name or memory.name not in ("", name):
            return False
        if not (is_known or (memory.marked and self._any_name and _NAME.fullmatch(name))):
            return False
        if memory.mended and not (is_known or memory.name or memory.has_arguments):
            self._doubt("quoted")  # With a marker missing too, it may only show a call's form.
        spelled = prefix + name + (f":{number or memory.calls}" if numbered else "")
        memory.name, memory.id = name, spelled if numbered else memory.id
        memory.mended |= word != spelled
        return not memory.has_arguments or self._announce()

    def may_call(self, name: str) -> bool:
        return name in self._tools or (self._any_name and name.startswith("functions."))

    def only_tool(self) -> bool:
        """The request named the tool, so the model need not."""
        self.memory.word = self._names[0]
        return self.end_name()

    def end_id(self) -> bool:
        self.memory.id = self.take_word()
        return True

    def skip_id(self) -> bool:
        """For formats that have no IDs. A model that makes one up may use it for every call."""
        self.take_word()
        return True

    def open_arguments(self, bracket: str = "{") -> bool:
        memory = self.memory
        if memory.has_arguments:
            return False
        memory.has_arguments, memory.brackets = True, bracket
        self._write("{")
        return not memory.name or self._announce()

    def close_arguments(self) -> bool:
        self._write("}")
        return self.pop()

    def push(self, bracket: str) -> bool:
        memory = self.memory
        memory.brackets += bracket
        memory.keyed = False
        return len(memory.brackets) <= _MAX_DEPTH

    def pop(self) -> bool:
        memory = self.memory
        memory.brackets, memory.keyed, memory.comma = memory.brackets[:-1], True, True
        return True

    def end_call(self) -> bool:
        memory = self.memory
        if memory.name and not memory.has_arguments and memory.marked:
            self.open_arguments()
            self.close_arguments()
        if not (memory.name and memory.has_arguments):
            return False
        if memory.brackets:
            self.note("malformed_tool_call")
        self._forget_call()
        memory.after_call = True
        return self.cut()

    def give_up(self) -> str:
        """Returns what was held, which is no call. One that was announced keeps what it has."""
        memory = self.memory
        self._forget_call()
        held, memory.held, memory.after_call, memory.doubt = memory.held, "", False, "none"
        return held

    def ends_turn(self, ending: str) -> bool:
        """Whether the calls in doubt are whole, and were the model's last words."""
        memory = self.memory
        counts = {END: ("open", "quoted"), STOPPED: ("open",)}.get(ending, ())
        return memory.doubt in counts and memory.after_call and not (memory.name or memory.word)

    def finish(self, ending: str) -> None:
        memory = self.memory
        self._say(ReasoningDelta, memory.reasoning.finish())
        if memory.home == "reasoning" and ending == END:
            self.note("reasoning_not_closed")
            self.content("".join(memory.thought or ()))
        self._say(ContentDelta, memory.content.finish())
        memory.thought = None

    def take_word(self) -> str:
        word, self.memory.word = self.memory.word.strip(), ""
        return word

    def _doubt(self, kind: Doubt) -> None:
        memory = self.memory
        if not self.trusts and memory.doubt == "none":
            memory.doubt, memory.after_call = kind, False

    def _forget_call(self) -> None:
        memory = self.memory
        if memory.announced and not memory.flowing:
            inner = unwrapped(memory.early)
            self._send(inner if inner is not None and self.mend() else memory.early)
        memory.name = memory.id = memory.early = memory.word = memory.brackets = ""
        memory.announced = memory.has_arguments = memory.flowing = memory.mended = False
        memory.comma = memory.keyed = False
        memory.value, memory.types, memory.keys, memory.quoted = "none", [], [], 0

    def _announce(self) -> bool:
        memory = self.memory
        if memory.doubt != "none" or memory.announced:
            return True
        self.events.append(CallStart(memory.calls, memory.name, memory.id or None))
        memory.calls += 1
        memory.announced, memory.home = True, "content"
        if memory.mended:
            self.mend()
        if memory.name not in self._tools:
            self.note("unknown_tool")
        self._write("")
        return self.cut()

    def _collect(self, allowed: re.Pattern[str], text: str) -> int:
        match = allowed.match(text)
        return self.word(match[0] if match else "")

    def _write(self, text: str) -> None:
        memory = self.memory
        if memory.flowing and text and not self.events:
            memory.held = ""
            self.events.append(ArgumentsDelta(memory.calls - 1, text))
        elif memory.flowing:
            memory.held = ""
            self._send(text)
        elif memory.doubt == "none":
            memory.early += text
            if memory.announced:
                memory.held, early = "", memory.early
                if len(early) > MAX_HELD or not may_be_wrapped(early, self._tools.get(memory.name)):
                    memory.early, memory.flowing = "", True
                    self._send(early)

    def _send(self, text: str) -> None:
        events = self.events
        if events and isinstance(last := events[-1], ArgumentsDelta):
            last.text += text
        elif text:
            events.append(ArgumentsDelta(self.memory.calls - 1, text))

    def _say(self, kind: type[ContentDelta | ReasoningDelta], text: str) -> None:
        events = self.events
        if events and isinstance(last := events[-1], kind):
            last.text += text
        elif text:
            events.append(kind(text))
