"""Writes nodes as a structural tag, for xgrammar. It has no names, so shared nodes are copied."""

import json
from itertools import takewhile

from render_serve.render import deadline
from render_serve.reply.bounds.meter import MAX_CHARACTERS
from render_serve.reply.grammars import nodes
from render_serve.reply.grammars.nodes import Free, Inexpressible, Node, Token

_MAX_SPACES = 33  # As in Lark: a line break and its indent.


def write(start: Node, is_free: bool) -> str:
    """`is_free` says that the turn may be free text. Raises `Inexpressible`.

    xgrammar loses its place where a token fits both by its ID and, in free text, by its bytes.
    So wherever free text may hold a token, the token goes by its text.
    """
    return f'{{"type":"structural_tag","format":{_Writer(is_free).text(start)}}}'


def _leaf(kind: str, **fields: object) -> str:
    return json.dumps({"type": kind, **fields}, separators=(",", ":"))


def _group(kind: str, items: list[str]) -> str:
    if sum(map(len, items)) > MAX_CHARACTERS:
        raise Inexpressible("it is too long")
    return f'{{"type":"{kind}","elements":[{",".join(items)}]}}' if items[1:] else items[0]


def _repeat(item: str, least: int, most: int | None) -> str:
    if least == 0 and most in (1, None):
        return f'{{"type":"{"optional" if most else "star"}","content":{item}}}'
    most = -1 if most is None else most
    return f'{{"type":"repeat","min":{least},"max":{most},"content":{item}}}'


def _flat(node: Node) -> list[Node]:
    if isinstance(node, nodes.Row):
        return [leaf for item in node.items for leaf in _flat(item)]
    return [node]


class _Writer:
    def __init__(self, is_free: bool) -> None:
        self._is_free = is_free
        self._texts: dict[Node, str] = {}
        self._length = 0

    def text(self, node: Node) -> str:
        if node not in self._texts:
            deadline.expect(0)
            self._texts[node] = text = self._write(node)
            self._length += len(text)
            if self._length > 4 * MAX_CHARACTERS:  # Each level holds a copy of those in it.
                raise Inexpressible("it is too long")
        return self._texts[node]

    def _write(self, node: Node) -> str:
        match node:
            case str():
                return _leaf("const_string", value=node)
            case Token(special=True) if not self._is_free:
                return _leaf("token", token=node.id)
            case Token():
                return self.text(node.text)
            case nodes.AnyToken():
                return _group("or", [_leaf("token", token=token) for token in sorted(node.ids)])
            case nodes.Pattern():
                return _leaf("regex", pattern=node.regex)
            case nodes.Value():
                return _leaf("json_schema", json_schema=node.schema, max_whitespace_cnt=_MAX_SPACES)
            case nodes.Row():
                return _group("sequence", [*map(self.text, _flat(node))])
            case nodes.Either():
                return self._either([*map(_flat, node.items)])
            case nodes.Repeat(item, least, most):
                return _repeat(self.text(item), least, most)
            case nodes.Opener(marker):
                return self.text(nodes.row(nodes.SPACE, *marker))
            case Free():
                return self._free(node)
        raise Inexpressible("it is recursive")

    def _either(self, ways: list[list[Node]]) -> str:
        """Ways that end alike share that end, which may hold every tool."""
        by_last: dict[Node, list[list[Node]]] = {}
        for way in ways:
            by_last.setdefault(way[-1] if way else "", []).append(way)
        written = []
        for group in by_last.values():
            columns = zip(*map(reversed, group), strict=False)
            end = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)][::-1]
            starts = [way[: len(way) - len(end)] for way in group]
            first = [self._either(starts)] if any(starts) else []
            written.append(_group("sequence", [*first, *map(self.text, end)] or [self.text("")]))
        return _group("or", written)

    def _free(self, node: Free) -> str:
        markers = [marker for marker, _ in node.exits]
        items = [_leaf("any_text", excludes=[*map(nodes.text_of, markers)])]
        plain = [nodes.text_of(marker) for marker in markers if not nodes.is_special(marker)]
        if node.resume and plain:
            again = [self.text(nodes.either(plain)), self.text(node.resume), items[0]]
            items.append(_repeat(_group("sequence", again), 0, None))
        taken = ((nodes.text_of(marker), rest) for marker, rest in node.exits if rest is not None)
        if ways := [nodes.row(*pair) for pair in taken]:
            exits = nodes.either(ways)
            items.append(self.text(nodes.optional(exits) if node.may_end else exits))
        return _group("sequence", items)
