"""Takes a tool's schema apart, for arguments that are not written as one JSON object."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.render import deadline
from render_serve.reply.grammars.nodes import (
    Inexpressible,
    Node,
    Repeat,
    Value,
    either,
    optional,
    row,
)
from render_serve.reply.parsing.syntax import JSON_TYPES
from render_serve.reply.schemas import resolve

LOCATION = "#/$defs/tool"  # Where the schema's references must take it to be.
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}

_MAX_STEPS = 20_000  # For one request. References can multiply alternatives.
_STEP_CHARS = 128  # A long schema takes more steps, each time that it is reached.
_MAX_MEMBERS = 200  # llguidance gives up in mid-reply where too many things may come next.
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_COMBINING = {"allOf", "oneOf", "not", "if"}
_BINDING = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    },
}


class Branch(NamedTuple):
    """One alternative for a value."""

    kind: str  # One of `JSON_TYPES`.
    schema: Json  # With `enum` if it lists its values.

    def keywords(self, *enforced: str) -> set[str]:
        """Those that bind it, apart from its type and these."""
        binding = _BINDING.get(self.kind, set()) | _COMBINING | {"enum"}
        return binding.intersection(self.schema).difference(enforced)


class Member(NamedTuple):
    name: str
    schema: Any
    required: bool


class Shapes:
    """For one request. `lost` gathers the keywords that its grammar leaves unenforced."""

    def __init__(self) -> None:
        self.lost: set[str] = set()
        self._root: Json = {}
        self._steps = 0

    def of_tool(self, schema: Json) -> list[Branch]:
        """References lead into this schema from now on."""
        self._root = {"$defs": {"tool": schema}}
        return self.branches(schema)

    def branches(self, schema: Any) -> list[Branch]:
        return list(self._branches(schema, {}))

    def value(self, branch: Branch) -> Node:
        """As JSON, or as Python's word for it."""
        schema = branch.schema
        if branch.kind in ("boolean", "null"):
            values = schema.get("enum", [True, False] if branch.kind == "boolean" else [None])
            words = [*map(json.dumps, values)]
            return either([*words, *map(PYTHON_WORDS.__getitem__, words)])
        if '"$ref"' in json.dumps(schema):
            schema = self._paid(schema | self._root)
        return Value(schema)

    def members(self, branch: Branch) -> tuple[list[Member], Any]:
        """An object's named members, and the schema of any others: False if there are none."""
        schema = branch.schema
        self.lost |= branch.keywords("properties", "required", "additionalProperties")
        named, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        names = [name for name in named | required if named.get(name) is not False]
        if len(names) > _MAX_MEMBERS:
            raise Inexpressible("an object has too many properties")
        others = schema.get("additionalProperties", not named or "patternProperties" in schema)
        if names and others is not False:  # One of the others could repeat a name.
            self.lost.add("additionalProperties")
        return [Member(n, named.get(n, others or True), n in required) for n in names], others

    def _branches(self, schema: Any, beside: Json) -> Iterator[Branch]:
        if schema is False:
            return
        schema = self._paid(self._merged({} if schema is True else schema, beside))
        if "$ref" in schema:
            yield from self._branches(resolve(schema.pop("$ref"), self._root), schema)
        elif len(schema.get("allOf", ())) == 1:
            yield from self._branches(schema.pop("allOf")[0], schema)
        elif "anyOf" in schema:
            for one in schema.pop("anyOf"):
                yield from self._branches(one, schema)
        else:
            yield from _by_type(schema)

    def _paid(self, schema: Json) -> Json:
        deadline.expect(0)
        self._steps += 1 + len(json.dumps(schema)) // _STEP_CHARS
        if self._steps > _MAX_STEPS:
            raise Inexpressible("the schemas have too many alternatives")
        return schema

    def _merged(self, schema: Json, beside: Json) -> Json:
        merged = {k: v for k, v in (beside | schema).items() if k not in ("$defs", "definitions")}
        differing = {key for key in beside if key in schema and schema[key] != beside[key]}
        self.lost |= differing
        return merged


def _by_type(schema: Json) -> Iterator[Branch]:
    declared = schema.get("type", JSON_TYPES)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    for name in dict.fromkeys([declared] if isinstance(declared, str) else declared):
        kind = "number" if name == "integer" else name
        if values is None:
            yield Branch(kind, schema | {"type": name})
        elif own := [value for value in values if _KINDS.get(type(value), "number") == kind]:
            yield Branch(kind, {"enum": own})


def in_order(
    members: Sequence[Member], pair: Callable[[Member], Node], other: Node | None, between: Node
) -> Node:
    """The members in turn, less any that are not required, and then any number of `other`."""
    rest: Node = "" if other is None else Repeat(row(between, other))
    if not between:
        return row(*(pair(m) if m.required else optional(pair(m)) for m in members), rest)
    # Whichever comes first has nothing before it.
    firsts = [] if other is None else [row(other, rest)]
    for member in reversed(members):
        own = pair(member)
        firsts = [row(own, rest), *([] if member.required else firsts)]
        rest = row(row(between, own) if member.required else optional(row(between, own)), rest)
    if any(member.required for member in members):
        return either(firsts)
    return optional(either(firsts)) if firsts else ""


def none_of(characters: Collection[str]) -> str:
    """A regular expression for any other character."""
    return "[^" + "".join(_escaped(char) for char in sorted(set(characters))) + "]"


def _escaped(char: str) -> str:
    return f"\\x{ord(char):02x}" if char.isascii() else char
