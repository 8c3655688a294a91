"""Writes nodes in llguidance's Lark."""

import itertools
import json
from collections.abc import Collection

from render_serve.protocol.conversation import Json
from render_serve.render import deadline
from render_serve.reply.bounds.meter import MAX_CHARACTERS
from render_serve.reply.grammars import nodes
from render_serve.reply.grammars.nodes import Free, Inexpressible, Marker, Node, Token

# With no bound on whitespace, a model can write it until it runs out of tokens.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}}
_TEXT, _BLANK = "/(?s:.*)/", r"/[ \n]{0,2}/"


def of_schema(schema: Json) -> str:
    return "%json " + _unlike_gbnf(json.dumps(schema | _JSON_OPTIONS))


def write(start: Node) -> str:
    """Raises `Inexpressible`."""
    writer = _Writer()
    body = writer.name(start)
    return "".join([f"start: {body}\n", *writer.lines])


def _unlike_gbnf(text: str) -> str:
    """Engines take any grammar that holds `::=` for GBNF."""
    return text.replace("::=", r"::\u003d")


def _literal(text: str) -> str:
    return _unlike_gbnf(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f"))


def _ids(ids: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
    spans = ([token for _, token in run] for _, run in runs)
    return f"<[{','.join(f'{s[0]}-{s[-1]}' if s[1:] else str(s[0]) for s in spans)}]>"


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._by_node: dict[Node, str] = {}
        self._by_body: dict[tuple[str, str, str], str] = {}
        self._length = 0

    def name(self, node: Node) -> str:
        """One item of a rule that stands for `node`."""
        if isinstance(node, str):
            return _literal(node)
        if node not in self._by_node:
            deadline.expect(0)
            self._by_node[node] = self._define(node)
        return self._by_node[node]

    def _define(self, node: Node) -> str:
        match node:
            case Token(special=True):
                return _ids([node.id])
            case Token():
                return self._rule(f"{_ids([node.id])} | {_literal(node.text)}")
            case nodes.AnyToken():
                return _ids(node.ids)
            case nodes.Pattern():
                # xgrammar reads much Lark, but gives it other meanings. It refuses this flag, and
                # vLLM then turns to llguidance.
                return self._rule(f"/(?s:{node.regex})/", "T")
            case nodes.Value():
                return self._rule(of_schema(node.schema))
            case nodes.Row():
                return self._rule(" ".join(map(self.name, node.items)))
            case nodes.Either():
                # As one terminal, a long list of words costs the parser one item.
                kind = "T" if all(item and isinstance(item, str) for item in node.items) else "r"
                return self._rule(" | ".join(map(self.name, node.items)), kind)
            case nodes.Repeat(item, least, most):
                counts = f"{{{least},{'' if most is None else most}}}"
                return self._rule(self.name(item) + {"{0,}": "*", "{0,1}": "?"}.get(counts, counts))
            case nodes.Opener(marker):
                return self._up_to(marker, _BLANK)
            case nodes.Recursion():
                name = self._by_node[node] = f"again{len(self._by_node)}"
                self._add(f"{name}: {self.name(node.body)}\n")
                return name
        assert isinstance(node, Free)
        return self._free(node)

    def _free(self, node: Free) -> str:
        text = self._rule(_TEXT, "T")
        taken = ((marker, rest) for marker, rest in node.exits if rest is not None)
        exits = [f"{self._up_to(marker)} {self.name(rest)}" for marker, rest in taken]
        marks = (piece for marker, _ in node.exits for piece in marker)
        tokens = node.tokens.difference(piece.id for piece in marks if isinstance(piece, Token))
        loops = [f"{text} {_ids(tokens)}"] if tokens else []
        if node.resume:
            plain = (marker for marker, _ in node.exits if not nodes.is_special(marker))
            loops += [f"{self._up_to(marker)} {self.name(node.resume)}" for marker in plain]
        before = f"({' | '.join(loops)})* " if loops else ""
        return self._rule(f"{before}({' | '.join(exits + [text] * node.may_end)})")

    def _up_to(self, marker: Marker, before: str = _TEXT) -> str:
        """Text and then the marker. Its first token ends the text, or else a lazy match."""
        ways, spelled = [], ""
        for at, piece in enumerate(marker):
            if isinstance(piece, Token):
                text = self._rule(f"{before} {_literal(spelled)}" if spelled else before, "T")
                ways.append(" ".join([text, _ids([piece.id]), *map(self.name, marker[at + 1 :])]))
                if piece.special:
                    break
            spelled += nodes.text_of((piece,))
        else:
            ways.append(self._rule(f"{before} {_literal(spelled)}", options="[lazy]"))
        return self._rule(" | ".join(ways))

    def _rule(self, body: str, kind: str = "r", options: str = "") -> str:
        if (key := (body, kind, options)) not in self._by_body:
            name = self._by_body[key] = f"{kind}{len(self._by_body)}"
            self._add(f"{name}{options}: {body}\n")
        return self._by_body[key]

    def _add(self, line: str) -> None:
        self._length += len(line)
        if self._length > MAX_CHARACTERS:
            raise Inexpressible("it is too long")
        self.lines.append(line)
