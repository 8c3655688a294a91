"""A turn's calls in one syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.reply.grammars.literals import LiteralArguments
from render_serve.reply.grammars.nodes import (
    SPACE,
    Marker,
    Node,
    Pattern,
    Repeat,
    Value,
    either,
    optional,
    row,
)
from render_serve.reply.grammars.shapes import LOCATION, Shapes
from render_serve.reply.grammars.spelling import Spelling
from render_serve.reply.grammars.tags import TaggedArguments
from render_serve.reply.parsing.families import CallFormat
from render_serve.reply.parsing.syntax import ARGUMENTS, ID, INDEX, NAME, Literals, Tags

MENTION = Pattern(r"""[`'".,;:)]| [a-z]""")  # What follows a marker that prose only mentions.
_SLOTS = {ID: Pattern(r"[A-Za-z0-9_\-]{1,64}"), INDEX: Pattern("[0-9]{1,4}")}


class Calls(NamedTuple):
    whole: Node  # From the start of the answer.
    # From the marker that opens them in free text. Empty if nothing would tell them from text.
    exits: tuple[tuple[Marker, Node], ...]
    mentionable: bool = False  # Whether `MENTION` tells such a marker in prose from a call.


class CallWriter:
    def __init__(self, form: CallFormat, spelling: Spelling, exact: bool) -> None:
        """Unless it is to be `exact`, whitespace beside a tag may differ from the syntax's."""
        syntax, self._spelling = form.syntax, spelling
        self._wrappers = form.wrappers
        closers = filter(None, (*map(closer_of, form.wrappers), *form.closers))
        ends = [row(SPACE, *spelling.exact(text)) for text in closers]
        self._closer = optional(either(ends)) if ends else ""
        self._spell = spelling.exact if exact else spelling.loose
        self._arguments: TaggedArguments | LiteralArguments | None = None
        if isinstance(shape := syntax.arguments, Literals):
            self._arguments = LiteralArguments(shape, spelling)
            syntax = syntax._replace(
                form=syntax.form.replace(ARGUMENTS, ARGUMENTS.join(shape.brackets))
            )
        elif isinstance(shape, Tags):
            after = syntax.form.partition(ARGUMENTS)[2]
            self._arguments = TaggedArguments(shape, after, spelling)
        self.syntax = syntax
        self._head, *self._parts = syntax.parts
        self._lead = (syntax.begin + self._head) if exact else (syntax.begin + self._head).lstrip()
        self._marker = "" if syntax.in_prompt else spelling.first_marker(self._lead)
        self._inside = self._lead.removeprefix(self._marker)
        self._after_slot: dict[str, Sequence[Node]] = {
            text: [SPACE] if text.isspace() and isinstance(shape, Tags) else self._spell(text)
            for text in self._parts[1::2]
        }

    def arguments(self, schema: Json, shapes: Shapes) -> Node:
        """`schema` has its references at `LOCATION`."""
        if self._arguments is None:
            return Value({"$ref": LOCATION, "$defs": {"tool": schema}})
        return self._arguments.of(shapes.of_tool(schema), shapes)

    def calls(self, tools: Mapping[str, Node], several: bool, beside_json: bool) -> Calls:
        """`tools` has the arguments of each. `beside_json` is for an answer that may be JSON."""
        syntax, spell = self.syntax, self._spell
        if beside_json and (objects := self._as_json(tools)):
            more = Repeat(row(*spell(syntax.between), objects)) if several else ""
            return self._unmarked(row(objects, more, *spell(syntax.end)), ())
        bodies = {name: self._body(name, arguments) for name, arguments in tools.items()}
        one, joint = either(row(*body) for body in bodies.values()), syntax.between + self._head
        rest = row(Repeat(row(*spell(joint), one)) if several else "", *spell(syntax.end))
        if syntax.in_prompt:
            calls = row(one, rest)
            return Calls(
                calls, ((self._spelling.exact(joint.strip()), calls),) if joint.strip() else ()
            )
        if not self._marker:
            whole = row(*spell(self._lead), one, rest)
            return self._unmarked(whole, self._by_name(bodies, rest))
        inside = self._inside
        gap = SPACE if inside.lstrip()[:1] in ("[", "{") or inside[:1].isspace() else ""
        calls = row(gap, *spell(inside.lstrip()), one, rest)
        exits = [self._wrapped(marker, calls) for marker in (self._marker, *self._wrappers)]
        whole = either(row(*marker, rest) for marker, rest in exits)
        if syntax.begin and (own := self._spelling.first_marker(self._head)):
            # Parsers read a call even if the model skips what opens the section.
            inside = self._head.removeprefix(own)
            exits.append(self._wrapped(own, row(*spell(inside), one, rest)))
        return Calls(whole, tuple(exits), not re.match(MENTION.regex, self._inside))

    def _body(self, name: str, arguments: Node) -> list[Node]:
        """One call, from its first slot."""
        slots: dict[str, Node] = {NAME: name, ARGUMENTS: arguments, **_SLOTS}
        pairs = zip(self._parts[::2], self._parts[1::2], strict=True)
        return [node for slot, text in pairs for node in (slots[slot], *self._after_slot[text])]

    def _wrapped(self, wrapper: str, calls: Node) -> tuple[Marker, Node]:
        return self._spelling.exact(wrapper), row(calls, self._closer)

    def _unmarked(self, whole: Node, exits: Sequence[tuple[Marker, Node]]) -> Calls:
        wrapped = [self._wrapped(wrapper, row(SPACE, whole)) for wrapper in self._wrappers]
        ways = [whole, *(row(*marker, rest) for marker, rest in wrapped)]
        return Calls(either(ways), (*exits, *wrapped) if exits else ())

    def _by_name(self, bodies: Mapping[str, list[Node]], rest: Node) -> list[tuple[Marker, Node]]:
        """Without a marker, it is a tool's name in its place that opens a call."""
        exits: list[tuple[Marker, Node]] = []
        for name, (_, after, *others) in bodies.items():
            if self._parts[0] != NAME or not self._lead or not isinstance(after, str):
                return []
            marker = (*self._spelling.exact(self._lead), name, after[0])
            exits.append((marker, row(after[1:], *others, rest)))
        return exits

    def _as_json(self, tools: Mapping[str, Node]) -> Node | None:
        """Calls that begin as a JSON answer does, which llguidance tells apart only as JSON."""
        if self.syntax.begin or self._arguments is not None or self.syntax.in_prompt:
            return None
        try:
            form = json.loads(self.syntax.form.replace(ARGUMENTS, f'"{ARGUMENTS}"'))
        except ValueError:
            return None
        values = ((name, node) for name, node in tools.items() if isinstance(node, Value))
        return either(
            Value(_schema_of(form, name) | {"$defs": node.schema["$defs"]}) for name, node in values
        )


def closer_of(wrapper: str) -> str:
    """What ends an element such as `<tool_call>`. Empty for any other marker."""
    return f"</{wrapper[1:]}" if wrapper[:1] == "<" and wrapper[1:-1].isidentifier() else ""


def _schema_of(form: Any, name: str) -> Json:
    if isinstance(form, dict):
        members = {key.replace(NAME, name): _schema_of(value, name) for key, value in form.items()}
        closed = {"required": [*members], "additionalProperties": False}
        return {"type": "object", "properties": members, **closed}
    if form == ARGUMENTS:
        return {"$ref": LOCATION}
    if isinstance(form, str) and (ID in form or INDEX in form):
        return {"type": "string", "maxLength": 64}
    return {"const": form.replace(NAME, name) if isinstance(form, str) else form}
