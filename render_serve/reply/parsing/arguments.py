"""Builds JSON, by the tool's schema, from arguments that a model wrote in some other way."""

import ast
import re
from json.encoder import encode_basestring as quote
from typing import Any

import orjson

from render_serve.reply.parsing.events import CallWriter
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
# How long a value of uncertain type may grow before it has to be streamed.
_MAX_SCALAR, _MAX_CONTAINER = 64, 2048
_KEY = re.compile(r"[^<\n]*")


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


def parameter_types(parameters: Any, key: str) -> list[str]:
    """The JSON types that the schema allows for `key`. Empty if it does not say."""
    owners = (owner.get("properties") for owner in _alternatives([parameters], parameters))
    schemas = [properties.get(key) for properties in owners if isinstance(properties, dict)]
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


class ArgumentWriter(CallWriter):
    def key(self, text: str) -> int:
        return self._collect(_KEY, text)

    def value(self, text: str) -> int:
        memory = self.memory
        shown = text if text.isascii() else text.translate(self._in_arguments)
        if memory.value == "undecided":
            memory.word += shown
            nests = not memory.types or "array" in memory.types or "object" in memory.types
            limit = _MAX_CONTAINER if nests else _MAX_SCALAR
            if len(memory.word) > limit:
                self._stream_value(nests and memory.word[:limit].lstrip().startswith(("[", "{")))
        else:
            self._write(quote(shown)[1:-1] if memory.value == "string" else shown)
        return len(text)

    def end_key(self) -> bool:
        memory = self.memory
        key = self._take_word().translate(self._in_arguments)
        self._write(f"{self._separator()}{quote(key)}: ")
        top = memory.depth == 1
        memory.types = parameter_types(self._tools.get(memory.name), key) if top else []
        return True

    def end_any_key(self) -> bool:
        """Ends a key without quotes, or follows one that has gone out as a string."""
        if self.has_word():
            return self.end_key()
        self.memory.comma = False
        self._write(": ")
        return True

    def has_word(self) -> bool:
        return bool(self.memory.word.strip())

    def open_value(self) -> bool:
        """Begins a value whose type only the schema can tell."""
        if self.memory.types == ["string"]:
            return self.open_string()
        self.memory.value = "undecided"
        return True

    def open_json(self) -> bool:
        """Begins a value that the model says is no string."""
        self.memory.types = []
        return self.open_value()

    def open_string(self) -> bool:
        self.memory.value = "string"
        self._write(self._separator() + '"')
        return True

    def open_quoted(self) -> bool:
        """Begins a string, unless the schema rules that out: some templates quote every value."""
        memory = self.memory
        if self.has_word():
            return False
        memory.word = ""
        other = memory.depth == 1 and memory.types and "string" not in memory.types
        return self.open_value() if other else self.open_string()

    def close_value(self) -> bool:
        memory = self.memory
        if memory.value == "undecided":
            self._write(typed_json(memory.word, memory.types))
        elif memory.value == "string":
            self._write('"')
        memory.value, memory.word, memory.comma = "none", "", True
        return True

    def end_scalar(self) -> bool:
        """Ends a value without quotes, if there is one."""
        if word := self._take_word():
            self._write(self._separator() + typed_json(word.translate(self._in_arguments), []))
            self.memory.comma = True
        return True

    def open_nested(self) -> bool:
        if self.has_word() or not self.push():
            return False
        self._write(self._separator())
        return True

    def close_nested(self) -> bool:
        self.end_scalar()
        self.memory.comma = True
        return self.pop()

    def close_parenthesis(self) -> bool:
        """Ends a tuple, or the call."""
        self.close_nested()
        self._write("]" if self.memory.depth > 0 else "}")
        return True

    def give_up(self) -> None:
        memory = self.memory
        if memory.value == "undecided" and memory.word:
            self._stream_value(memory.types != [] and "string" not in memory.types)
        super().give_up()

    def _stream_value(self, verbatim: bool) -> None:
        text, self.memory.word = self.memory.word, ""
        self.memory.value = "verbatim" if verbatim else "string"
        self._write(text if verbatim else quote(text)[:-1])

    def _separator(self) -> str:
        needed, self.memory.comma = self.memory.comma, False
        return ", " if needed else ""
