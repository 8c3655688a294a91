"""The streaming parser: a table of states and markers, run over text that arrives in pieces.

How the text is split never changes the result, and the cost is linear in its length.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from render_serve.protocol.reply import ReplyEvent
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import MAX_HELD
from render_serve.reply.parsing.lookahead import CUT, END, ENDINGS, Ahead, Mark, Undecided

Sink: TypeAlias = Callable[[ArgumentWriter, str], int]
Action: TypeAlias = Callable[[ArgumentWriter], bool]
Guard: TypeAlias = Callable[[ArgumentWriter, Ahead], bool]  # It changes nothing.
_SLICE = 1024  # Bounds the strings that are built by appending.
_BEFORE_ANSWER = ("thinking", "reasoning", "aside", "header", "answer")


class Edge(NamedTuple):
    to: str
    actions: tuple[Action, ...] = ()
    text: str = ""  # Goes to the state's sink, after the actions.
    json: str = ""  # Goes to the call's arguments, after the actions.
    closed: "Edge | None" = None  # Taken as well if this marker closed the arguments.
    guard: Guard | None = None
    otherwise: "Edge | None" = None  # If the guard says no. Without it, the marker is text.

    def when(self, guard: Guard, otherwise: "Edge | None" = None) -> "Edge":
        return self._replace(guard=guard, otherwise=otherwise)

    def after(self, *actions: Action) -> "Edge":
        return self._replace(actions=(*actions, *self.actions))


def go(
    to: str, *actions: Action, text: str = "", json: str = "", closed: Edge | None = None
) -> Edge:
    return Edge(to, actions, text, json, closed)


class State(NamedTuple):
    sink: Sink  # Takes the text between markers.
    edges: Mapping[str, Edge]  # By marker. The longest that fits is taken.
    home: Literal["content", "reasoning"] | None = None  # Set where no call is under way.
    otherwise: Edge | None = None  # For text that the sink refuses, in place of giving up.


# Beside those that edges name, a table with calls has the state `debris`, which follows a call
# that broke. Its markers are the markup that must not reach the content.
Table: TypeAlias = dict[str, State]


class Node:
    """A state, ready to scan text in which special tokens stand as marks."""

    __slots__ = ("edges", "find", "home", "is_prose", "mark", "otherwise", "sink", "streams")

    def __init__(self, state: State, mark: Mark) -> None:
        self.sink, self.home, self.otherwise = state.sink, state.home, state.otherwise
        self.mark = mark
        self.is_prose = state.sink in (ArgumentWriter.content, ArgumentWriter.reasoning)
        self.streams = state.sink in _STREAMING
        self.edges: dict[str, list[tuple[str, Edge]]] = {}  # By first character, longest first.
        marked = [(mark(marker), edge) for marker, edge in state.edges.items() if marker]
        for marker, edge in sorted(marked, key=lambda pair: -len(pair[0])):
            self.edges.setdefault(marker[0], []).append((marker, edge))
        first = re.escape("".join(sorted(self.edges)))
        self.find = re.compile(f"[{first}{ENDINGS}]").search

    @property
    def markers(self) -> list[str]:
        return [marker for edges in self.edges.values() for marker, _ in edges]


_STREAMING = (ArgumentWriter.json, ArgumentWriter.value, ArgumentWriter.between_values)


class Machine(dict[str, Node]):
    """Compiles each state when a reply first reaches it. Most are never reached."""

    def __init__(self, table: Table, mark: Mark) -> None:
        self.table, self._mark = table, mark

    def __missing__(self, name: str) -> Node:
        return self.setdefault(name, Node(self.table[name], self._mark))


def compile_table(table: Table, mark: Mark = str) -> Machine:
    return Machine(table, mark)


class Parser:
    __slots__ = ("_machine", "_writer", "memory")

    def __init__(self, machine: Machine, writer: ArgumentWriter) -> None:
        self._machine = machine
        self._writer = writer
        self.memory = writer.memory

    def feed(self, text: str) -> list[ReplyEvent]:
        if len(text) > _SLICE:
            starts = range(0, len(text), _SLICE)
            return [event for at in starts for event in self.feed(text[at : at + _SLICE])]
        events = self._writer.events = []
        memory = self.memory
        node = self._machine[memory.state]
        flows = node.is_prose or (node.streams and memory.announced)
        if flows and not memory.tail and node.find(text) is None:
            node.sink(self._writer, text)
        elif len(memory.tail) + len(text) < memory.awaited:
            memory.tail += text
        else:
            self._scan(text)
        return events

    def finish(self, ending: str = CUT) -> list[ReplyEvent]:
        """`ending` is one of `ENDINGS`. Only after `END` is a missing closer supplied."""
        events = self._writer.events = []
        self._scan(ending)
        self._writer.finish(ending)
        return events

    def before_answer(self, text: str) -> int:
        """How much of `text` can be told to be reasoning, a header or the space after them."""
        memory = self.memory
        if memory.state == "content" or memory.announced:
            return 0
        node = self._machine[memory.state]
        if memory.home == "reasoning" or memory.state == "header":
            return len(text) if node.is_prose and not memory.tail and not node.find(text) else 1
        if memory.state == "answer" and not memory.tail and text[0].isspace():
            return 1
        begun = memory.tail + text[0]
        pairs = node.edges.get(begun[0], ()) if memory.state in ("start", "answer") else ()
        return int(any(m.startswith(begun) and edge.to in _BEFORE_ANSWER for m, edge in pairs))

    def _scan(self, text: str) -> None:
        memory, writer = self.memory, self._writer
        text, memory.tail, memory.awaited = memory.tail + text, "", 0
        at = trusted = 0
        while at < len(text):
            writer.trusts = at < trusted
            node = self._machine[memory.state]
            end, marker, edge = _next_marker(node, text, at)
            if end > at:
                at += self._pour(node, text[at:end])
            if at == end and not marker:
                memory.tail = text[at:]
                return
            if at == end:
                try:
                    while edge and edge.guard:
                        if edge.guard(writer, Ahead(marker, text, at + len(marker), node.mark)):
                            break
                        edge = edge.otherwise
                except Undecided as wait:
                    memory.tail, memory.awaited = text[at:], len(marker) + wait.chars
                    return
                if marker in ENDINGS:
                    if edge is not None:
                        self._follow(node, edge)
                elif edge is None:
                    at += (count := self._pour(node, marker))
                    if count == len(marker):
                        continue
                elif self._take(node, marker, edge):
                    at += len(marker)
                    continue
            ending = text[at] if text[at] in ENDINGS else ""
            if memory.doubt != "none":
                again, is_call = self._settle(ending)
                trusted = len(again) if is_call else 0
                text, at = again + text[at:], 0
            elif ending or not (node.otherwise and self._fall_through(node, node.otherwise)):
                self._give_up(ending)
                at += len(ending)

    def _pour(self, node: Node, text: str) -> int:
        memory = self.memory
        if node.is_prose or (node.streams and memory.announced):
            return node.sink(self._writer, text)
        count = node.sink(self._writer, text[: max(0, MAX_HELD - len(memory.held))])
        memory.held += text[:count]
        return count

    def _take(self, node: Node, marker: str, edge: Edge) -> bool:
        """Follows `edge`. If it is refused, `marker` is left to be read again as prose."""
        memory = self.memory
        if not (node.streams and memory.announced):
            if len(memory.held) + len(marker) > MAX_HELD and not node.is_prose:
                return False
            memory.held += marker
        if self._follow(node, edge):
            return True
        memory.held = memory.held.removesuffix(marker)
        return False

    def _fall_through(self, node: Node, edge: Edge) -> bool:
        return len(self.memory.held) < MAX_HELD and self._follow(node, edge)

    def _follow(self, node: Node, edge: Edge) -> bool:
        memory, writer = self.memory, self._writer
        for action in edge.actions:
            if not action(writer):
                return False
        if edge.text:
            node.sink(writer, edge.text)
        if edge.json:
            writer.json(edge.json)
        if edge.closed is not None and not memory.brackets:
            return self._follow(node, edge.closed)
        memory.state = edge.to
        if (home := self._machine[edge.to].home) is not None:
            memory.home, memory.held, memory.after_call = home, "", False
        return True

    def _settle(self, ending: str) -> tuple[str, bool]:
        """Ends a doubt. Returns the text to read again, and whether that is a call."""
        memory, writer = self.memory, self._writer
        is_long = memory.doubt == "open" and len(memory.held) > MAX_HELD - _SLICE
        is_call = is_long or writer.ends_turn(ending)
        was_whole, is_echo = memory.after_call, memory.doubt == "echo"
        held = writer.give_up()
        home = self._machine[memory.home]
        # The end of the reasoning may hide in a draft's value, or begin in its last characters.
        closes = [m for pairs in home.edges.values() for m, edge in pairs if edge.to == "answer"]
        closes = closes if memory.home == "reasoning" else []
        found = (re.search(f"(?<!`){c}|{c}(?!`)", held) for c in map(re.escape, closes))
        ends = [end.start() for end in found if end]
        if is_call and not ends:
            memory.state = "after"
            if memory.home == "reasoning":
                writer.mend()
            return held, True
        if was_whole:
            writer.note("tool_call_ignored")
        keep = min(ends, default=max(1, len(held) + 1 - max(map(len, closes), default=1)))
        home.sink(writer, self._without_markup(held) if is_echo and was_whole else held[:keep])
        memory.state = memory.home
        memory.content.quotes_markup |= memory.home == "content" and memory.marked
        return held[keep:], False

    def _give_up(self, ending: str) -> None:
        memory, writer = self.memory, self._writer
        in_call, in_arguments = memory.announced, bool(memory.brackets)
        held = writer.give_up()
        text = self._without_markup(held) if memory.marked and held else held
        memory.state = "debris" if in_call or text != held else memory.home
        if memory.state == "debris" and ending in ("", END):
            is_whole = in_call and not in_arguments
            writer.note("tool_call_mended" if is_whole else "malformed_tool_call")
        self._machine[memory.home].sink(writer, text)

    def _without_markup(self, text: str) -> str:
        markers = sorted(self._machine["debris"].markers, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, markers)), "", text)


def _next_marker(node: Node, text: str, at: int) -> tuple[int, str, Edge | None]:
    """Where plain text ends, and the marker there. No marker: more text is needed to tell."""
    while (found := node.find(text, at)) is not None:
        at = found.start()
        for marker, edge in node.edges.get(text[at], ()):
            if text.startswith(marker, at):
                return at, marker, edge
            if at + len(marker) > len(text) and marker.startswith(text[at:]):
                return at, "", None
        if text[at] in ENDINGS:
            return at, text[at], None
        at += 1
    return len(text), "", None
