"""The memory that one request may take, spent as the request is read and expanded.

A limit on each field misses their products, such as prompts times stop strings. So a step that is
about to build something large says how large, in estimated bytes, and one total is limited. The
time that a step takes follows what it builds, so this bounds work too. Outside a server there is
no budget, and nothing here refuses.
"""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from render_serve.protocol.errors import LimitError
from render_serve.render import deadline

# What each of these takes at the peak, with the copies that later steps make of it.
VALUE_BYTES = 128  # Any key or value in JSON.
_STRING_BYTES = 128  # More for a key or a string, apart from its text.
_KEY_BYTES = 160  # More again for a key.
_CONTAINER_BYTES = 480  # More for an array or an object.
_LONG_NUMBER_BYTES = 1 << 17  # For 256 digits. Converting a number takes the square of its length.
VARIABLE_BYTES = 2048  # A key that is handed to a template, through many copies of its object.
CHAR_BYTES = 16  # One emoji makes Python store a whole text at four bytes a character.
TOKEN_BYTES = 24
LOGPROB_BYTES = 768

_LARGE_BYTES = 4 << 20
_SECONDS_PER_BYTE = 4e-9
_NOT_SYNTAX = bytes(set(range(256)) - set(b'"[{,:0123456789'))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_JSON_STEP = 1 << 16


@dataclass(slots=True)
class RequestBudget:
    limit: int
    body_bytes: int = 0
    spent: int = 0
    peak: int = 0  # The most that was asked for, refused or not.


current: ContextVar[RequestBudget | None] = ContextVar("request_budget", default=None)


def spent() -> int:
    return budget.spent if (budget := current.get()) else 0


def is_large() -> bool:
    """Whether a pass over what the request holds is too slow for an event loop."""
    return spent() >= _LARGE_BYTES


def body_bytes() -> int:
    return budget.body_bytes if (budget := current.get()) else 0


def peak() -> int:
    return budget.peak if (budget := current.get()) else 0


def left() -> int:
    return budget.limit - budget.spent if (budget := current.get()) else sys.maxsize


def refuse(what: str, param: str | None = None) -> NoReturn:
    limit = (spent() + left()) / (1 << 20)
    raise LimitError(
        f"the request needs more than {limit:g} MiB of memory (--max-request-memory): "
        f"it ran out at {what}",
        param=param,
    )


def require(size: int, what: str, param: str | None = None) -> None:
    """For memory that is freed again soon. Raises `LimitError`, which names `what`."""
    if (budget := current.get()) is not None:
        budget.peak = max(budget.peak, budget.spent + size)
        if budget.spent + size > budget.limit:
            refuse(what, param)
        deadline.expect(size * _SECONDS_PER_BYTE)


def spend(size: int, what: str, param: str | None = None) -> None:
    """For memory that is held until the reply ends."""
    if (budget := current.get()) is not None:
        require(size, what, param)
        budget.spent += size


def refund_to(earlier: int) -> None:
    """For work whose results were dropped. `earlier` is what `spent` gave before it."""
    if (budget := current.get()) is not None:
        budget.spent = earlier


def utf8_size(text: str) -> int:
    """About how many bytes a tokenizer sees."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def json_cost(data: bytes) -> int:
    """What `data` will take once it is parsed, found without parsing it."""
    size, in_string, start = len(data), False, 0
    while bare := data[start : (start := start + _JSON_STEP)]:
        if in_string and b'"' not in bare and not bare.endswith(b"\\"):
            continue  # As in most of an image.
        if b"\\" in bare:
            bare = bare.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += bare.endswith(b"\\")  # Past the character that it escapes.
        if not (syntax := bare.translate(_DIGITS_AS_ZEROS, _NOT_SYNTAX)):
            continue
        marks = np.frombuffer(syntax, np.uint8)
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        in_string, outside = bool(quoted[-1]), marks[~quoted].tobytes()
        size += outside.count(b",") * VALUE_BYTES + outside.count(b":") * (VALUE_BYTES + _KEY_BYTES)
        size += outside.count(b'"') * _STRING_BYTES  # The closing ones.
        size += (outside.count(b"[") + outside.count(b"{")) * _CONTAINER_BYTES
        size += outside.count(b"0" * 256) * _LONG_NUMBER_BYTES
    return size
