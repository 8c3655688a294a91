"""Typed access to a request's JSON. Null is absent, and every refusal names the field's path."""

import array
import base64
import binascii
import contextlib
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import LimitError, refuse
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget
from render_serve.render.adapt.vllm_habits import VllmHabits

T = TypeVar("T")

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
_LONG_PATH = 64

_KINDS = {
    str: "a string",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


class Rules(NamedTuple):
    """What a server's flags change in the reading of a request."""

    max_messages: int = sys.maxsize
    max_tools: int = sys.maxsize
    max_n: int = sys.maxsize
    match_vllm: bool = False
    vllm_habits: VllmHabits = VllmHabits()
    generates: bool = False  # The route's, and no flag's.


DEFAULT_RULES = Rules()


def wrong_type(param: str, expected: str, value: Any) -> NoReturn:
    if value is None:
        refuse(param, f"is required, and must be {expected}")
    refuse(param, f"must be {expected}, not {_KINDS.get(type(value), type(value).__name__)}")


def check_count(param: str, count: int, limit: int, flag: str) -> None:
    if count > limit:
        raise LimitError(f"{param} asks for {count}; the limit is {limit} ({flag})", param=param)


def quoted(text: str) -> str:
    """The caller's text, short enough for a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def skipped(code: str, what: str, kinds: Sequence[str], param: str) -> list[Notice]:
    """One warning for all that was left out, however much that was."""
    if not kinds:
        return []
    names = ", ".join(map(quoted, list(dict.fromkeys(kinds))[:16]))
    return [Notice(code, f"left out {what}: {names}", param)]


class Fields:
    """One JSON object and its path in the body."""

    __slots__ = ("json", "path")

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            wrong_type(path or "the request", "an object", value)
        self.json: Json = value
        self.path = path

    def param(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.json.get(key)
        if value is None or isinstance(value, kind):
            return value
        wrong_type(self.param(key), _KINDS[kind], value)

    def required(self, key: str, kind: type[T]) -> T:
        value = self.json.get(key)
        if isinstance(value, kind):
            return value
        wrong_type(self.param(key), _KINDS[kind], value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.json.get(key)
        if value is None:
            return default
        return value if isinstance(value, bool) else wrong_type(self.param(key), "a boolean", value)

    def name(self, key: str) -> str:
        return self.required(key, str) or refuse(self.param(key), "must not be empty")

    def short_text(self, key: str, limit: int) -> str | None:
        value = self.optional(key, str)
        if value is not None and not 0 < len(value) <= limit:
            refuse(self.param(key), f"must have between 1 and {limit} characters")
        return value

    def one_of(self, key: str, choices: Collection[T]) -> T | None:
        value = self.optional(key, str)
        if value is None:
            return None
        if value not in choices:
            names = ", ".join(map(repr, choices))
            refuse(self.param(key), f"must be one of {names}, not {quoted(value)}")
        return cast("T", value)

    def integer(self, key: str, low: int, high: int = INT32_MAX) -> int | None:
        value = self.json.get(key)
        if value is None or (type(value) is int and low <= value <= high):
            return value
        return whole_number(value, self.param(key), low, high)

    def number(self, key: str, low: float, high: float) -> float | None:
        value = self.json.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float):
            wrong_type(self.param(key), "a number", value)
        if not low <= value <= high:  # Also false for NaN.
            refuse(self.param(key), f"must be between {low:g} and {high:g}")
        return float(value)

    def child(self, key: str) -> "Fields":
        """The object at `key`; an empty one if it is absent."""
        value = self.json.get(key)
        return Fields({} if value is None else value, self.param(key))

    def children(self, key: str) -> list["Fields"]:
        """The objects in the array at `key`; none if it is absent."""
        param = self.param(key)
        items = self.optional(key, list) or ()
        if len(param) > _LONG_PATH:  # Each item holds a copy.
            budget.spend(len(items) * len(param), "deeply nested items", param)
        return [Fields(item, f"{param}[{i}]") for i, item in enumerate(items)]

    def read(self, readers: "Mapping[str, FieldReader]") -> Json:
        """What each reader makes of its field, unless None. An absent field costs nothing."""
        found = {}
        for key in filter(readers.__contains__, self.json):
            if self.json[key] is not None and (value := readers[key](self, key)) is not None:
                found[key] = value
        return found

    def unsupported(self, *keys: str, why: str = "") -> None:
        """Refuses the first of `keys` that asks for something. False and empty values do not."""
        for key in keys:
            if self.json.get(key):
                refuse(self.param(key), f"is not supported{why and ': '}{why}")


FieldReader: TypeAlias = Callable[[Fields, str], Any]


def refusing(*keys: str, why: str = "") -> dict[str, FieldReader]:
    return dict.fromkeys(keys, partial(Fields.unsupported, why=why))


def whole_number(value: Any, param: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float):
        wrong_type(param, "a whole number", value)
    if not low <= value <= high or value != math.floor(value):
        refuse(param, f"must be a whole number between {low} and {high}")
    return int(value)


def encode_ids(ids: TokenIds) -> str:
    return base64.b64encode(ids.astype("<u4", copy=False).tobytes()).decode("ascii")


def decode_ids(text: str, param: str = "token_ids_b64") -> TokenIds:
    try:
        raw = binascii.a2b_base64(text, strict_mode=True)
        return np.frombuffer(raw, "<u4").astype(np.uint32, copy=False)
    except ValueError:
        refuse(param, "must be base64 of little-endian 32-bit token IDs")


def id_list(value: Any, param: str) -> list[int]:
    if not isinstance(value, list):
        wrong_type(param, "an array of token IDs", value)
    if set(map(type, value)) == {int} and min(value) >= 0 and max(value) <= INT32_MAX:
        return value
    return [whole_number(item, f"{param}[{i}]", 0, INT32_MAX) for i, item in enumerate(value)]


def id_array(value: Any, param: str) -> TokenIds:
    """`id_list` as a new array. The library's callers may also give tuples, arrays and tensors."""
    value = _plain(value)
    if not isinstance(value, list | tuple):
        wrong_type(param, "an array of token IDs", value)
    budget.spend(len(value) * budget.TOKEN_BYTES, "the token IDs", param)
    with contextlib.suppress(TypeError, OverflowError):
        ids = np.frombuffer(array.array("I", value), np.uint32)
        maybe_flags = map(value.__getitem__, np.flatnonzero(ids <= 1).tolist())
        if ids.max(initial=0) <= INT32_MAX and bool not in map(type, maybe_flags):
            return ids
    return np.array(id_list([*map(_plain, value)], param), np.uint32)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def read_ids(body: Fields) -> TokenIds:
    """The prompt of a body that has either `token_ids` or `token_ids_b64`."""
    listed, packed = body.json.get("token_ids"), body.optional("token_ids_b64", str)
    if packed is None:
        ids = np.array(id_list(listed, body.param("token_ids")), np.uint32)
    elif listed is None:
        ids = decode_ids(packed, body.param("token_ids_b64"))
    else:
        refuse(body.param("token_ids_b64"), "cannot be sent together with token_ids")
    if not len(ids):
        refuse(body.param("token_ids"), "must not be empty")
    return ids


def check_vocabulary(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and max(ids) >= vocab_size:
        at = next(i for i, token_id in enumerate(ids) if token_id >= vocab_size)
        refuse(f"{param}[{at}]", f"is {ids[at]}, outside the vocabulary of {vocab_size} tokens")
