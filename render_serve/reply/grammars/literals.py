"""Arguments that are literals like Python's, without the brackets around them all."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from render_serve.reply.grammars.nodes import (
    Free,
    Inexpressible,
    Node,
    Pattern,
    Recursion,
    Repeat,
    either,
    optional,
    row,
)
from render_serve.reply.grammars.shapes import Branch, Member, Shapes, in_order
from render_serve.reply.grammars.spelling import Spelling
from render_serve.reply.parsing.syntax import Literals

_WORD = r"[\w$][\w$.\-]*"
_ESCAPE = r"""\\(["'\\nrtbf]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""
_QUOTED = Pattern("|".join(rf"{q}([^{q}\\\n\r]|{_ESCAPE})*{q}" for q in "\"'"))
_MAX_ITEMS = 1000


class LiteralArguments:
    def __init__(self, literals: Literals, spelling: Spelling) -> None:
        self._literals = literals
        self._quote = spelling.exact(literals.quote)
        self._escapes = len(literals.quote) == 1
        self._comma = row(literals.between.strip() or literals.between, optional(" "))
        self._string = _QUOTED if self._escapes else row(*self._quote, Free(((self._quote, ""),)))
        self._any = Recursion()
        shapes = Shapes()
        self._any.body = either(self._one(b, shapes, {}) for b in shapes.branches(True))

    def of(self, branches: Sequence[Branch], shapes: Shapes) -> Node:
        known: dict[str, Node] = {}
        assign = self._literals.assign
        return either(
            self._members(b, shapes, known, str, Pattern(_WORD), assign) for b in branches
        )

    def _value(self, schema: Any, shapes: Shapes, known: dict[str, Node]) -> Node:
        """`known` has the node for each schema with a reference, which may lead back to it."""
        if schema is True or schema == {}:
            return self._any
        if schema is False or "$ref" not in schema:
            return either(self._one(branch, shapes, known) for branch in shapes.branches(schema))
        if (key := json.dumps(schema)) not in known:
            known[key] = node = Recursion()
            node.body = either(self._one(b, shapes, known) for b in shapes.branches(schema))
        return known[key]

    def _one(self, branch: Branch, shapes: Shapes, known: dict[str, Node]) -> Node:
        kind = branch.kind
        if kind == "string":
            return self._text(branch, shapes)
        if kind == "array":
            return row("[", self._items(branch, shapes, known), "]")
        if kind != "object":
            return shapes.value(branch)
        # Where a call's own brackets are braces, an object within is written as the call is.
        if self._literals.brackets == "{}":
            inner = self._members(branch, shapes, known, str, Pattern(_WORD), self._literals.assign)
        else:
            colon = row(":", optional(" "))
            inner = self._members(branch, shapes, known, _spellings, _QUOTED, colon)
        return row("{", inner, "}")

    def _text(self, branch: Branch, shapes: Shapes) -> Node:
        if values := branch.schema.get("enum"):
            if self._escapes:
                return either(_all_spellings(values))
            return row(*self._quote, either(values), *self._quote)
        if branch.keywords() and self._literals.quote == '"':
            return shapes.value(branch)
        shapes.lost |= branch.keywords()
        return self._string

    def _items(self, branch: Branch, shapes: Shapes, known: dict[str, Node]) -> Node:
        schema = branch.schema
        shapes.lost |= branch.keywords("items", "minItems", "maxItems")
        items = schema.get("items", True)
        if "prefixItems" in schema or isinstance(items, list):
            shapes.lost.add("items")
            items = True
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if max(least, most or 0) > _MAX_ITEMS or (most is not None and most < least):
            raise Inexpressible("an array's limits are too large, or contradict each other")
        if most == 0 or items is False:
            return ""
        item = self._value(items, shapes, known)
        more = Repeat(row(self._comma, item), max(least - 1, 0), most and int(most) - 1)
        some = item if most == 1 else row(item, more)
        return some if least else optional(some)

    def _members(
        self,
        branch: Branch,
        shapes: Shapes,
        known: dict[str, Node],
        name: Callable[[str], Node],
        any_name: Node,
        assign: Node,
    ) -> Node:
        members, others = shapes.members(branch)
        pairs = {
            m.name: row(name(m.name), assign, self._value(m.schema, shapes, known)) for m in members
        }
        other = None
        if others is not False:
            other = row(any_name, assign, self._value(others, shapes, known))

        def pair(member: Member) -> Node:
            return pairs[member.name]

        # Some templates sort the keys, and their models have learned to.
        by_name = sorted(members, key=lambda member: member.name.lower())
        orders = [members] if by_name == members else [members, by_name]
        return either(in_order(order, pair, other, self._comma) for order in orders)


def _all_spellings(texts: Sequence[str]) -> list[str]:
    double = [json.dumps(text, ensure_ascii=False) for text in texts]
    return double + [repr(text) for text in texts if text.isprintable()]


def _spellings(text: str) -> Node:
    return either(_all_spellings([text]))
