"""The limits on a constraint, and the count of what one has used of them."""

import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import deadline

# As written. These keep every parse and search of the caller's text short.
MAX_CHARACTERS = 4_000_000
MAX_VALUES = 300_000
# As compiled. A part costs a compiler up to 5 KB of memory. A level costs llguidance up to
# 3.3 KB of stack, of which a thread may have only 2 MiB.
MAX_PARTS = 100_000
MAX_DEPTH = 500

SCHEMA_LEVELS = 2  # A schema inside another takes twice the stack of a reference or a rule.
ROW_PER_LEVEL = 8  # Compilers recurse along properties, and along optional parts in a row.
_CHARACTERS_PER_PART = 8
_REGEX_TOKEN = re.compile(r"(?s)\\.|\(\?|[(?*+{|]")
_CLASSES = frozenset(f"\\{letter}" for letter in "wWpP")
_PARTS_PER_CLASS = 8  # These stand for hundreds of Unicode ranges.
T = TypeVar("T", bound=Hashable)


def levels(value: Any) -> Iterator[list[Any]]:
    """All values in a JSON value, one level of nesting at a time."""
    level = [value]
    while level:
        yield level
        level = [
            child
            for node in level
            if isinstance(node, (dict, list, tuple))
            for child in (node.values() if isinstance(node, dict) else node)
        ]


class Meter:
    """For all that is compiled together. Methods raise `LimitError` once a limit is passed."""

    def __init__(self, param: str) -> None:
        self.param = param
        self.place = ""  # The reference that is being measured, for the message.
        self.values = 0
        self.counts_items = True  # Whether the compiler writes out an array's `maxItems` items.
        self._characters = 0
        self._parts = 0
        self._steps = 0
        self._regexes: dict[str, int] = {}

    def refuse(self, complaint: str) -> NoReturn:
        place = f" (passed in {self.place[:80]})" if self.place else ""
        raise LimitError(f"{self.param} {complaint}{place}", param=self.param)

    def admit(self, value: Any) -> None:
        """Counts a value as it was written. Comes before anything else reads it."""
        for nesting, level in enumerate(levels(value)):
            self._add_values(len(level))
            self.reach(nesting * SCHEMA_LEVELS)
            keys = [key for node in level if isinstance(node, dict) for key in node]
            self._characters += sum(len(text) for text in level + keys if isinstance(text, str))
            if self._characters > MAX_CHARACTERS:
                self.refuse(f"is too long: a constraint may have {MAX_CHARACTERS} characters")

    def admit_json(self, text: str) -> None:
        """Counts the values that `text` may hold, since parsing takes memory for each."""
        self._add_values(sum(map(text.count, ",[{")))

    def parse(self, text: str) -> Any:
        self.admit_json(text)
        try:
            return msgspec.json.decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            self.refuse_json(error)

    def refuse_json(self, error: Exception) -> NoReturn:
        raise RenderError(f"{self.param} is not valid JSON: {error}", param=self.param) from None

    def reach(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.refuse(
                f"is too deep: a constraint may have {MAX_DEPTH} levels, counted through its "
                "references and along its properties"
            )

    def spend(self, parts: int, keyword: str = "") -> None:
        deadline.expect(0)
        self._parts += parts
        if self._parts > MAX_PARTS:
            cause = f", and a {keyword} counts for {parts}" if keyword else ""
            self.refuse(f"is too large: a constraint may expand to {MAX_PARTS} parts{cause}")

    def step(self, parts: int) -> None:
        """Spends parts that take work to count, of which a small request may ask for little."""
        self.spend(parts)
        self._steps += parts
        if self._steps > (limit := MAX_PARTS // 5 + 10 * self.values):
            self.refuse(f"is too large: a constraint of its length may expand to {limit} parts")

    def literal(self, characters: int) -> None:
        self.spend(characters // _CHARACTERS_PER_PART)

    def alternatives(self, count: int) -> None:
        self.spend(count * count // 5000)  # xgrammar compares each with each.

    def regex(self, pattern: str) -> int:
        """Returns the number of groups and repetitions, which may all stand in a row."""
        self.literal(len(pattern))
        if pattern not in self._regexes:  # Compilers build each once.
            self.spend(len(pattern))
            tokens = _REGEX_TOKEN.findall(pattern)
            self.spend(_PARTS_PER_CLASS * sum(token in _CLASSES for token in tokens))
            self.alternatives(tokens.count("|"))
            self._regexes[pattern] = sum(map(tokens.count, ("(?", *"(?*+{")))
            self.reach(self._regexes[pattern] // ROW_PER_LEVEL)
        return self._regexes[pattern]

    def _add_values(self, count: int) -> None:
        self.values += count
        if self.values > MAX_VALUES:
            self.refuse(f"is too long: a constraint may have {MAX_VALUES} JSON values")


def deepest(weights: Mapping[T, int], edges: Mapping[T, Collection[T]]) -> int:
    """No path without a repeated vertex weighs more. Exact if there are no cycles.

    A compiler enters each definition once, but in an order of its own, so any such path may be
    its stack. Finding the heaviest is NP-hard. This bound takes linear time.
    """
    depths: dict[T, int] = {}
    for members, heads in _components(edges):
        # Every cycle has a head, so a path is made of runs without cycles: one from where it
        # comes in, and at most one from each head.
        runs: dict[T, int] = {}
        for vertex in members:
            onward = (runs.get(other, 0) for other in edges[vertex] if other not in heads)
            runs[vertex] = weights[vertex] + max(onward, default=0)
        first = max((runs[vertex] for vertex in members if vertex not in heads), default=0)
        inside = min(first + sum(runs[h] for h in heads), sum(weights[v] for v in members))
        beyond = max((depths.get(other, 0) for v in members for other in edges[v]), default=0)
        depths.update(dict.fromkeys(members, inside + beyond))
    return max(depths.values(), default=0)


def _components(edges: Mapping[T, Collection[T]]) -> Iterator[tuple[list[T], set[T]]]:
    """Tarjan's strongly connected components, each after those that it leads to.

    Members come in the order in which the search left them. Heads are those it came back to.
    """
    order: dict[T, int] = {}
    low: dict[T, int] = {}  # Of the vertices that have no component yet.
    left: list[T] = []
    heads: set[T] = set()
    path: dict[T, tuple[Iterator[T], int]] = {}  # With the length of `left` on entering.

    def enter(vertex: T) -> None:
        order[vertex] = low[vertex] = len(order)
        path[vertex] = iter(edges[vertex]), len(left)

    for root in edges:
        if root not in order:
            enter(root)
        while path:
            vertex = next(reversed(path))
            for other in path[vertex][0]:
                if other not in order:
                    enter(other)
                    break
                if other in path and other != vertex:
                    heads.add(other)
            else:
                _, (_, start) = path.popitem()
                left.append(vertex)
                low[vertex] = min(low.get(v, len(order)) for v in (vertex, *edges[vertex]))
                if low[vertex] == order[vertex]:
                    members, left[start:] = left[start:], []
                    for member in members:
                        del low[member]
                    yield members, heads.intersection(members)
