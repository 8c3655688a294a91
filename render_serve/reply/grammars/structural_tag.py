"""Writes nodes as a structural tag, for xgrammar. It has no names, so shared nodes are copied."""

import json

from render_serve.reply.bounds.meter import MAX_CHARACTERS
from render_serve.reply.grammars import nodes
from render_serve.reply.grammars.nodes import Free, Inexpressible, Node, Token

_MAX_SPACES = 33  # As in Lark: a line break and its indent.


def write(start: Node) -> str:
    """Raises `Inexpressible`."""
    return f'{{"type":"structural_tag","format":{_Writer().text(start)}}}'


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


class _Writer:
    def __init__(self) -> None:
        self._texts: dict[Node, str] = {}
        self._length = 0

    def text(self, node: Node) -> str:
        if node not in self._texts:
            self._texts[node] = text = self._write(node)
            self._length += len(text)
            if self._length > 4 * MAX_CHARACTERS:  # Each level holds a copy of those in it.
                raise Inexpressible("it is too long")
        return self._texts[node]

    def _write(self, node: Node) -> str:
        match node:
            case str():
                return _leaf("const_string", value=node)
            case Token(special=True):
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
                return _group("sequence", [*map(self.text, node.items)])
            case nodes.Either():
                return _group("or", [*map(self.text, node.items)])
            case nodes.Repeat(item, least, most):
                return _repeat(self.text(item), least, most)
            case Free():
                return self._free(node)
        raise Inexpressible("it is recursive")

    def _free(self, node: Free) -> str:
        markers = [marker for marker, _ in node.exits]
        items = [_leaf("any_text", excludes=[*map(nodes.text_of, markers)])]
        plain = [nodes.text_of(marker) for marker in markers if not nodes.is_special(marker)]
        if node.resume and plain:
            again = [self.text(nodes.either(plain)), self.text(node.resume), items[0]]
            items.append(_repeat(_group("sequence", again), 0, None))
        if node.exits:
            exits = nodes.either(nodes.row(*marker, rest) for marker, rest in node.exits)
            items.append(self.text(nodes.optional(exits) if node.may_end else exits))
        return _group("sequence", items)
