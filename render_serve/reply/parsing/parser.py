"""The streaming parser: a table of states and markers, run over text that arrives in pieces.

How the text is split never changes the result, and the cost is linear in its length.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from render_serve.protocol.reply import ReplyEvent
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import MAX_HELD

Sink: TypeAlias = Callable[[ArgumentWriter, str], int]
Action: TypeAlias = Callable[[ArgumentWriter], bool]
_SLICE = 1024  # Bounds the strings that are built by appending.


class Edge(NamedTuple):
    to: str
    actions: tuple[Action, ...] = ()
    text: str = ""  # Goes to the state's sink, after the actions.
    json: str = ""  # Goes to the call's arguments, after the actions.
    closed: "Edge | None" = None  # Taken as well if this marker closed the arguments.


def go(
    to: str, *actions: Action, text: str = "", json: str = "", closed: Edge | None = None
) -> Edge:
    return Edge(to, actions, text, json, closed)


class State(NamedTuple):
    sink: Sink  # Takes the text between markers.
    edges: Mapping[str, Edge]  # By marker. The longest that fits is taken.
    home: Literal["content", "reasoning"] | None = None  # Set where no call is under way.


Table: TypeAlias = dict[str, State]


class Node:
    """A state, ready to scan text in which special tokens stand as marks."""

    __slots__ = ("edges", "find", "home", "is_prose", "sink", "streams")

    def __init__(self, state: State, mark: Callable[[str], str]) -> None:
        self.sink = state.sink
        self.home = state.home
        self.is_prose = state.sink in (ArgumentWriter.content, ArgumentWriter.reasoning)
        self.streams = state.sink in (ArgumentWriter.json, ArgumentWriter.value)
        self.edges: dict[str, list[tuple[str, Edge]]] = {}  # By first character, longest first.
        marked = [(mark(marker), edge) for marker, edge in state.edges.items()]
        for marker, edge in sorted(marked, key=lambda pair: -len(pair[0])):
            self.edges.setdefault(marker[0], []).append((marker, edge))
        first = re.escape("".join(sorted(self.edges)))
        self.find = re.compile(f"[{first}]" if first else "(?!)").search


Machine: TypeAlias = Mapping[str, Node]


def compile_table(table: Table, mark: Callable[[str], str] = str) -> Machine:
    return {name: Node(state, mark) for name, state in table.items()}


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
        else:
            self._scan(text, final=False)
        return events

    def finish(self) -> list[ReplyEvent]:
        events = self._writer.events = []
        self._scan("", final=True)
        self._writer.finish()
        self.memory.state = self.memory.home
        return events

    def _scan(self, text: str, final: bool) -> None:
        memory = self.memory
        text, memory.tail = memory.tail + text, ""
        at = 0
        while at < len(text):
            node = self._machine[memory.state]
            end, marker, edge = _next_marker(node, text, at, final)
            if end > at:
                at += self._pour(node, text[at:end])
                if at < end:
                    self._give_up()
                    continue
            if edge is None:
                memory.tail = text[end:]
                return
            if self._take(node, marker, edge):
                at += len(marker)
            else:
                self._give_up()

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

    def _follow(self, node: Node, edge: Edge) -> bool:
        memory, writer = self.memory, self._writer
        for action in edge.actions:
            if not action(writer):
                return False
        if edge.text:
            node.sink(writer, edge.text)
        if edge.json:
            writer.json(edge.json)
        if edge.closed is not None and memory.depth <= 0:
            return self._follow(node, edge.closed)
        memory.state = edge.to
        if (home := self._machine[edge.to].home) is not None:
            memory.home, memory.after_call = home, False
        return True

    def _give_up(self) -> None:
        self._writer.give_up()
        self.memory.state = self.memory.home


def _next_marker(node: Node, text: str, at: int, final: bool) -> tuple[int, str, Edge | None]:
    """Where plain text ends, and the marker there. No edge: more text is needed to tell."""
    while (found := node.find(text, at)) is not None:
        at = found.start()
        for marker, edge in node.edges[text[at]]:
            if text.startswith(marker, at):
                return at, marker, edge
            if not final and at + len(marker) > len(text) and marker.startswith(text[at:]):
                return at, "", None
        at += 1
    return len(text), "", None
