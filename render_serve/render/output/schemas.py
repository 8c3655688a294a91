"""Checks and combines the JSON Schemas that callers send."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from render_serve.protocol.errors import RenderError

_MAX_DEPTH = 100
_INDEX = re.compile(r"[0-9]{1,9}")
_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
# Keywords by what they hold: one schema, a list of them, or schemas by name.
_ONE = {"items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not"}
_ONE |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_MANY = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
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
    node = root if head == "#" else None
    for step in steps:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and _INDEX.fullmatch(step) and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _loosen(schema: dict[str, Any], loosened: set[str]) -> None:
    """Every value that fitted `schema` still fits."""
    keys = _UNENFORCEABLE.intersection(schema)
    if "format" in schema and schema["format"] not in _FORMATS:
        numeric = schema.get("type") in ("integer", "number")  # Only strings have formats.
        keys.update(() if numeric else ["format"])
    if _NOT_REGULAR.search(schema.get("pattern", "")):
        keys.add("pattern")
    if "oneOf" in schema:
        schema.setdefault("anyOf", schema["oneOf"])
        keys.add("oneOf")
    for key in keys:
        del schema[key]
    loosened |= keys


def checked(schema: Any, param: str, location: str = "#", loosened: set[str] | None = None) -> Any:
    """A copy of `schema` whose references hold once it stands at `location` in a larger one.

    Raises `RenderError` if it is no JSON Schema. `param` is its path in the request.
    With `loosened`, keywords that no grammar can enforce move from the copy to that set.
    """

    def visit(node: Any, path: str, depth: int) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise RenderError(f"{path} must be a JSON Schema, which is an object", param=path)
        if depth > _MAX_DEPTH:
            raise RenderError(f"{param} nests more than {_MAX_DEPTH} schemas deep", param=param)
        copy = dict(node)
        for key, value in node.items():
            here = f"{path}.{key}"
            if key in _RULES and not _RULES[key][0](value):
                raise RenderError(f"{here} must be {_RULES[key][1]}", param=here)
            if key in _NAMED:
                copy[key] = {k: visit(v, f"{here}.{k}", depth + 1) for k, v in value.items()}
            elif key in _MANY or (key == "items" and isinstance(value, list)):
                copy[key] = [visit(v, f"{here}[{i}]", depth + 1) for i, v in enumerate(value)]
            elif key in _ONE:
                copy[key] = visit(value, here, depth + 1)
            elif key == "$ref":
                if not isinstance(resolve(value, schema), dict | bool):
                    message = f"{here} must point into the same schema, as '#/$defs/Name' does"
                    raise RenderError(message, param=here)
                copy[key] = location + value[1:]
        if location != "#":
            copy.pop("$id", None)  # It would make this schema the base of its references.
        if loosened is not None:
            _loosen(copy, loosened)
        return copy

    return visit(schema, param, 0)
