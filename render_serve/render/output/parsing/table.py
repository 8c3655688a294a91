"""The form in which an output format is described: states, and the markers that leave them."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from render_serve.render.output.parsing.writer import Writer

Sink: TypeAlias = Callable[[Writer, str], int]
Action: TypeAlias = Callable[[Writer], bool]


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
        self.is_prose = state.sink in (Writer.content, Writer.reasoning)
        self.streams = state.sink in (Writer.json, Writer.value)
        self.edges: dict[str, list[tuple[str, Edge]]] = {}  # By first character, longest first.
        marked = [(mark(marker), edge) for marker, edge in state.edges.items()]
        for marker, edge in sorted(marked, key=lambda pair: -len(pair[0])):
            self.edges.setdefault(marker[0], []).append((marker, edge))
        first = re.escape("".join(sorted(self.edges)))
        self.find = re.compile(f"[{first}]" if first else "(?!)").search


Machine: TypeAlias = Mapping[str, Node]


def compile_table(table: Table, mark: Callable[[str], str] = str) -> Machine:
    return {name: Node(state, mark) for name, state in table.items()}
