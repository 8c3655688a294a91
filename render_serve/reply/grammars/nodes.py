"""What grammars are built from, before they are written in a compiler's own language.

A node may stand in several places, and is then known by its identity.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from render_serve.protocol.conversation import Json


class Inexpressible(Exception):
    """No grammar of this kind can be written, or none of a reasonable size."""


@dataclass(frozen=True)
class Token:
    """An added token. Unless it is special, the model may also spell it out."""

    id: int
    text: str
    special: bool


@dataclass(frozen=True)
class AnyToken:
    ids: frozenset[int]


@dataclass(frozen=True)
class Pattern:
    regex: str


@dataclass(frozen=True, eq=False)
class Value:
    """JSON that fits the schema."""

    schema: Json


@dataclass(frozen=True, eq=False)
class Row:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Either:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int = 0
    most: int | None = None


Marker: TypeAlias = tuple[str | Token, ...]


@dataclass(frozen=True, eq=False)
class Free:
    """Any text up to the first of the markers, and then what goes with that marker."""

    exits: tuple[tuple[Marker, "Node | None"], ...]  # With None, the marker is only ruled out.
    may_end: bool = False  # Without any marker.
    tokens: frozenset[int] = frozenset()  # The added tokens that it may hold.
    resume: Pattern | None = None  # After a marker that is not special, this shows it to be text.


@dataclass(frozen=True)
class Opener:
    """A marker, perhaps after whitespace, in a place where free text may begin instead."""

    marker: Marker


@dataclass(eq=False)
class Recursion:
    """Stands for a node that holds it."""

    body: "Node" = ""


Node: TypeAlias = (
    str | Token | AnyToken | Pattern | Value | Row | Either | Repeat | Free | Opener | Recursion
)


def row(*items: Node) -> Node:
    """Texts that meet are joined, since llguidance's lexer cannot back out of a longer one."""
    joined: list[Node] = []
    for item in items:
        if isinstance(item, str) and joined and isinstance(joined[-1], str):
            joined[-1] += item
        elif item != "":
            joined.append(item)
    return Row(tuple(joined)) if len(joined) > 1 else next(iter(joined), "")


def either(items: Iterable[Node]) -> Node:
    distinct = tuple(dict.fromkeys(items))
    if not distinct:
        raise Inexpressible("nothing fits")
    return Either(distinct) if len(distinct) > 1 else distinct[0]


def optional(item: Node) -> Node:
    return item and Repeat(item, 0, 1)


SPACE = Repeat(Pattern(r"[ \n]{1,2}"), 0, 1)


def text_of(marker: Marker) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in marker)


def is_special(marker: Marker) -> bool:
    return any(isinstance(piece, Token) and piece.special for piece in marker)
