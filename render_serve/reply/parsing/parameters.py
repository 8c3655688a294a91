"""Reads what a model wrote by the tool's schema: its parameters, and the types of their values."""

import ast
import json
from json.encoder import encode_basestring as quote
from typing import Any

import msgspec
import orjson
import regex

from render_serve.reply.schemas import resolve

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ALIASES = {
    "integer": "number",
    "int": "number",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
# Types are looked up for each argument of a reply, so only so much of a schema is read.
_MAX_SUBSCHEMAS = 64
_MAX_REFERENCE = 512
_ENUM_ENDS = 128
_WRAPPER = regex.compile(r'\{\s{0,64}"(arguments|parameters|input)"')


def _alternatives(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """`schemas` and those that they refer to or combine."""
    found: list[dict[str, Any]] = []
    pending = schemas[-_MAX_SUBSCHEMAS:]
    while pending and len(found) < _MAX_SUBSCHEMAS:
        if isinstance(node := pending.pop(), dict):
            found.append(node)
            if isinstance(node.get("$ref"), str) and len(node["$ref"]) <= _MAX_REFERENCE:
                pending.append(resolve(node["$ref"], root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(node.get(keyword), list):
                    pending += node[keyword][-_MAX_SUBSCHEMAS:]
            del pending[:-_MAX_SUBSCHEMAS]
    return found


def _properties(parameters: Any) -> list[dict[str, Any]]:
    found = (owner.get("properties") for owner in _alternatives([parameters], parameters))
    return [properties for properties in found if isinstance(properties, dict)]


def has_parameter(parameters: Any, key: str) -> bool:
    return any(key in properties for properties in _properties(parameters))


def may_be_wrapped(start: str, parameters: Any) -> bool:
    """Whether arguments that begin so may turn out to be `{"arguments": {...}}`."""
    found = _WRAPPER.match(start, partial=True)
    if found is None or found.partial:
        return found is not None
    return any(_properties(parameters)) and not has_parameter(parameters, found[1])


def unwrapped(text: str) -> str | None:
    """The object inside such arguments, if it is all that they hold."""
    try:
        (inner,) = msgspec.json.decode(text, type=dict[str, msgspec.Raw]).values()
        value = msgspec.json.decode(inner)
        inner_text = value if isinstance(value, str) else bytes(inner).decode()
        msgspec.json.decode(inner_text, type=dict)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None
    return inner_text


def parameter_types(parameters: Any, key: str) -> list[str]:
    """The JSON types that the schema allows for `key`. Empty if it does not say."""
    schemas = [properties.get(key) for properties in _properties(parameters)]
    types: set[str] = set()
    for node in _alternatives(schemas, parameters):
        declared = node.get("type")
        names = declared[: len(_TYPE_NAMES)] if isinstance(declared, list) else [declared]
        types.update(_ALIASES.get(name, name) for name in names if isinstance(name, str))
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(values, list):
            kinds = set(map(type, values[:_ENUM_ENDS] + values[-_ENUM_ENDS:]))
            types.update(_TYPE_NAMES.get(kind, "string") for kind in kinds)
    return sorted(types.intersection(_TYPE_NAMES.values()))


def _as_json(text: str) -> str:
    """Reads JSON, or Python's spelling of it, which many templates write."""
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        value = ast.literal_eval(text)
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text


def typed_json(text: str, types: list[str]) -> str:
    """`text` as a JSON value: of one of `types` if it can be, and a string if all else fails."""
    try:
        value = _as_json(text.strip())
        kind = _TYPE_NAMES[type(orjson.loads(value))]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return quote(text)
    fits = kind != "string" and (kind in types or "string" not in types)
    return value if fits else quote(text)
