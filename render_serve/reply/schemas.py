"""Checks and combines the JSON Schemas that callers send."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, NoReturn
from urllib.parse import unquote

from render_serve.protocol.errors import RenderError

_MAX_DEPTH = 100
_MAX_COPIES = 4  # Of a whole schema, as parts that lie in one another are each made a definition.
_MAX_KEY, _MAX_PATH = 64, 256  # In an error.
_MAX_ITEMS = 10_000  # A larger `maxItems` stands for "any number", and is costly to compile.
_UNREACHABLE_ITEMS = 400_000  # No reply has this many, and one compiler writes a rule for each.
_INDEX = re.compile(r"\+?(?=[0-9])0*+([0-9]{0,9})")  # As llguidance reads one.
_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
# Keywords by what they hold: one schema, a list of them, or schemas by name.
_ONE = {"items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not"}
_ONE |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_MANY = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema"}
# What Pydantic and Zod write into tools' schemas, and llguidance has no grammar for.
_UNENFORCEABLE = {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"}
_UNENFORCEABLE |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_UNENFORCEABLE |= {"dependencies", "dependentRequired", "dependentSchemas"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")  # Look-around, back-references and word edges.


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) and value else [value]
    return all(name in _TYPES for name in names)


_RULES: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "type": (_is_type, f"one or more of {', '.join(_TYPES)}"),
    "enum": (lambda v: isinstance(v, list) and bool(v), "a list that is not empty"),
    "required": (
        lambda v: isinstance(v, list) and all(isinstance(name, str) for name in v),
        "a list of names",
    ),
    **dict.fromkeys(("pattern", "format", "$ref"), (lambda v: isinstance(v, str), "a string")),
    **dict.fromkeys(
        ("minimum", "maximum", "multipleOf"), (lambda v: type(v) in (int, float), "a number")
    ),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"), (lambda v: isinstance(v, int | float), "a number")
    ),
    **dict.fromkeys(
        ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
        (_is_count, "a whole number that is not negative"),
    ),
    **dict.fromkeys(_MANY, (lambda v: isinstance(v, list) and bool(v), "a list of schemas")),
    **dict.fromkeys(_NAMED, (lambda v: isinstance(v, dict), "an object")),
}


def resolve(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/Name` points to, or None."""
    head, *steps = unquote(reference).split("/")
    return follow(steps, root) if head == "#" else None


def follow(steps: Iterable[str], node: Any) -> Any:
    """Where the steps of a JSON Pointer lead from `node`, or None."""
    for step in steps:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and (index := _INDEX.fullmatch(step)):
            node = node[i] if (i := int(index[1] or 0)) < len(node) else None
        else:
            return None
    return node


def without_unreachable_limits(value: Any, depth: int = 0) -> Any:
    """Generators write the largest integer of their language for "any number of items"."""
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [without_unreachable_limits(item, depth + 1) for item in value]
    return {
        key: item if key in ("const", "enum") else without_unreachable_limits(item, depth + 1)
        for key, item in value.items()
        if not (key == "maxItems" and _is_count(item) and item >= _UNREACHABLE_ITEMS)
    }


def _loosen(schema: dict[str, Any], loosened: set[str]) -> None:
    """Every value that fitted `schema` still fits."""
    keys = _UNENFORCEABLE.intersection(schema)
    if "format" in schema and schema["format"] not in _FORMATS:
        numeric = schema.get("type") in ("integer", "number")  # Only strings have formats.
        keys.update(() if numeric else ["format"])
    if _NOT_REGULAR.search(schema.get("pattern", "")):
        keys.add("pattern")
    if schema.get("maxItems", 0) > _MAX_ITEMS:
        keys.add("maxItems")
    if "oneOf" in schema:
        schema.setdefault("anyOf", schema["oneOf"])
        keys.add("oneOf")
    for key in keys:
        del schema[key]
    loosened |= keys


def checked(
    schema: Any,
    param: str,
    location: str = "#",
    loosened: set[str] | None = None,
    bare: bool = False,
) -> Any:
    """A copy of `schema` whose references hold once it stands at `location` in a larger one.

    Raises `RenderError` if it is no JSON Schema. `param` is its path in the request.
    With `loosened`, keywords that no grammar can enforce move from the copy to that set.
    A `bare` copy has no annotations.
    """
    copies: dict[int, dict[str, Any]] = {}  # By their `id`.
    references: list[tuple[dict[str, Any], str]] = []

    def visit(node: Any, path: tuple[str | int, ...], depth: int) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            _refuse(param, path, "must be a JSON Schema, which is an object")
        if depth > _MAX_DEPTH:
            _refuse(param, (), f"nests more than {_MAX_DEPTH} schemas deep")
        copy = {k: v for k, v in node.items() if k not in _ANNOTATIONS} if bare else dict(node)
        for key, value in node.items():
            if key in _RULES and not _RULES[key][0](value):
                _refuse(param, (*path, key), f"must be {_RULES[key][1]}")
            if key in _NAMED:
                copy[key] = {k: visit(v, (*path, key, k), depth + 1) for k, v in value.items()}
            elif key in _MANY or (key == "items" and isinstance(value, list)):
                copy[key] = [visit(v, (*path, key, i), depth + 1) for i, v in enumerate(value)]
            elif key in _ONE:
                copy[key] = visit(value, (*path, key), depth + 1)
            elif key == "$ref":
                if value[:1] != "#" or not isinstance(resolve(value, schema), dict | bool):
                    complaint = "must point into the same schema, as '#/$defs/Name' does"
                    _refuse(param, (*path, key), complaint)
                copy[key] = location + value[1:]
                references.append((copy, value))
        if location != "#":
            copy.pop("$id", None)  # It would make this schema the base of its references.
        if loosened is not None:
            _loosen(copy, loosened)
        copies[id(copy)] = copy
        return copy

    root = visit(schema, (), 0)
    if location == "#" and loosened is None and not bare:
        return root
    # A reference may lead into a keyword that is gone, or that holds no schemas by the standard,
    # as OpenAPI's `components`. What it meant becomes a definition.
    moved: dict[str, str] = {}
    room = 0
    for holder, reference in references:  # The list grows meanwhile.
        if reference not in moved:
            if isinstance(found := resolve(reference, root), bool) or id(found) in copies:
                continue
            target = resolve(reference, schema)
            room = (room if moved else _MAX_COPIES * len(str(schema))) - len(str(target))
            if room < 0:
                _refuse(param, (), "has too many references to parts that are not in $defs")
            definitions = root.setdefault("$defs", {})
            name = next(n for at in count(len(definitions)) if (n := f"d{at}") not in definitions)
            moved[reference] = f"{location}/$defs/{name}"
            definitions[name] = visit(target, tuple(unquote(reference).split("/")[1:]), 0)
        holder["$ref"] = moved[reference]
    return root


def _refuse(param: str, path: Iterable[str | int], complaint: str) -> NoReturn:
    steps = (f"[{s}]" if isinstance(s, int) else f".{_shortened(s, _MAX_KEY)}" for s in path)
    param += _shortened("".join(steps), _MAX_PATH)
    raise RenderError(f"{param} {complaint}", param=param)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[3 - limit // 2 :]}"
