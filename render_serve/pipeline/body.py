"""A request's body, from bytes or from a Python object."""

import gc
import json
from typing import Any, NamedTuple

import msgspec
import orjson

from render_serve.pipeline.known_bodies import Recall
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import budget
from render_serve.render.surrogates import LONE_SURROGATE, repair_json

# Not orjson, which turns an integer past 64 bits into a float and so changes a tool's schema.
_decode = msgspec.json.Decoder().decode
# A larger body is priced before it is parsed. A smaller one is priced by its number of values,
# which the depth check has at no cost, each at a rate between an object's and a number's.
LARGE_BYTES = 1 << 20
_ANY_VALUE_BYTES = 256
_BODY = "the arrays, objects and values of the body"
_NO_OBJECT = 'the body must be a JSON object, such as {"messages": [...]}'


class Body(NamedTuple):
    raw: bytes  # Clean UTF-8 JSON, fit to pass on. The library's may be empty.
    json: Json
    warnings: tuple[Notice, ...] = ()
    recall: Recall | None = None


def parse_body(raw: bytes, max_depth: int, recall: Recall | None = None) -> Body:
    """With `recall`, the values may be those of an earlier body."""
    warnings: tuple[Notice, ...] = ()
    try:
        try:
            value, cost, is_rest = _parse(raw, recall)
        except (msgspec.DecodeError, UnicodeError):
            raw, warnings = _repair(raw)
            value, cost, is_rest = _parse(raw, recall)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f"is not valid JSON: {error}" if raw.strip() else "is empty: send a JSON object"
        raise RenderError(f"the body {cause}") from error
    except RecursionError:
        raise _too_deep(max_depth) from None
    if not isinstance(value, dict):
        raise RenderError(_NO_OBJECT)
    values = _check_depth(value, max_depth)
    if recall and is_rest:
        values += recall.restore(value)
    budget.spend(cost or 2 * len(raw) + values * _ANY_VALUE_BYTES, _BODY)
    return Body(raw, value, warnings, recall)


def _parse(raw: bytes, recall: Recall | None) -> tuple[Any, int | None, bool]:
    """The value, what it takes if that had to be known first, and whether it has stand-ins."""
    cost = None
    if len(raw) > LARGE_BYTES:
        budget.require(cost := len(raw) + budget.json_cost(raw), _BODY)
    rest = recall.parse_rest(raw) if recall else None
    return rest or _decode(raw), cost, rest is not None


def _repair(raw: bytes) -> tuple[bytes, tuple[Notice, ...]]:
    """Undoes what real clients do to JSON: a BOM, UTF-16, and an emoji cut in half."""
    budget.require(6 * len(raw) + raw.count(b"\\") * budget.VALUE_BYTES, "a body that needs repair")
    raw = raw.decode(json.detect_encoding(raw)).encode()
    repaired = repair_json(raw)
    return repaired, () if repaired == raw else (LONE_SURROGATE,)


def _check_depth(value: Json, limit: int) -> int:
    """Returns the number of values."""
    # The collector lists a whole level's children in C, far faster than a walk in Python.
    level, values = [value], 0
    for _ in range(limit):
        level = gc.get_referents(*level)
        if not level:
            return values
        values += len(level)
    if any(isinstance(item, dict | list) for item in level):
        raise _too_deep(limit)
    return values


def _too_deep(limit: int) -> LimitError:
    return LimitError(f"the body is nested more than {limit} levels deep (--max-json-depth)")


def body_of(value: Any) -> Body:
    """For a body that never was JSON text. It is repaired as that text would be."""
    if not isinstance(value, dict):
        raise RenderError(_NO_OBJECT)
    try:
        # The quickest way to learn that every string is valid.
        orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        try:
            raw, warnings = _repair(json.dumps(value, default=_as_json, skipkeys=True).encode())
        except (RecursionError, ValueError):
            raise RenderError("the request is nested too deeply") from None
        if warnings:
            return Body(raw, json.loads(raw), warnings)
    return Body(b"", value)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
