"""Turns argument values that a model wrote as bare text into JSON, by the tool's schema."""

import ast
from json.encoder import encode_basestring as quote
from typing import Any

import orjson

from render_serve.render.output.schemas import resolve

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
_MAX_SUBSCHEMAS = 64


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """`schema` and those that it refers to or combines."""
    found: list[dict[str, Any]] = []
    pending = [schema]
    while pending and len(found) < _MAX_SUBSCHEMAS:
        if isinstance(node := pending.pop(), dict):
            found.append(node)
            if isinstance(node.get("$ref"), str):
                pending.append(resolve(node["$ref"], root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(node.get(keyword), list):
                    pending += node[keyword]
    return found


def parameter_types(parameters: Any, key: str) -> list[str]:
    """The JSON types that the schema allows for `key`. Empty if it does not say."""
    types: set[str] = set()
    for owner in _alternatives(parameters, parameters):
        properties = owner.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        for node in _alternatives(schema, parameters):
            declared = node.get("type")
            names = declared if isinstance(declared, list) else [declared]
            types.update(_ALIASES.get(name, name) for name in names if isinstance(name, str))
            values = [node["const"]] if "const" in node else node.get("enum")
            if isinstance(values, list):
                types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
    return sorted(types.intersection(_TYPE_NAMES.values()))


def _as_json(text: str) -> str:
    """Reads JSON, or Python's spelling of it, which many templates write."""
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return orjson.dumps(ast.literal_eval(text)).decode()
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
