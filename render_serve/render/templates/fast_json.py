"""`tojson`, with the bytes of `json.dumps` at a fraction of its cost."""

import gc
import json
import sys
from typing import Any

import msgspec
import orjson

from render_serve.render import turns
from render_serve.render.templates.limits import current

_msgpack = msgspec.msgpack.Encoder().encode
_FLOAT_MARK = 0xCB
_PLAIN = frozenset({dict, list, tuple, str, int, float, bool, type(None)})
_DEEPEST = 256  # orjson refuses anything deeper.


def tojson(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    budget = current.get()
    if budget.has_repeats:
        budget.printable(x)
    if not (ensure_ascii or sort_keys or separators is not None):
        text = _usual(x, indent, budget.max_chars)
        if text is not None:
            return text if len(text) <= budget.unchecked_chars else budget.sized(text)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and len(encoder.item_separator) + len(encoder.key_separator) <= 4:
        return budget.sized(encoder.encode(x))
    # Indents and separators multiply the size, so this is watched as it grows.
    budget.allow(indent if isinstance(indent, int) else 0)
    chunks, size = [], 0
    for chunk in encoder.iterencode(x):
        chunks.append(chunk)
        if (size := size + len(chunk)) > budget.max_chars:
            budget.refuse()
        budget.check_time()
    return "".join(chunks)


def known_json(*args: Any, **kwargs: Any) -> str:
    """`tojson`, or what it gave for the same arguments in the conversation's previous turn."""

    def write() -> str:
        turns.hold(sys.getsizeof(text := tojson(*args, **kwargs)))
        return text

    return turns.once(tojson, (args, kwargs), write)


def _usual(x: Any, indent: object, max_chars: int) -> str | None:
    """None where the quick way might differ, or might build too much."""
    try:
        data = orjson.dumps(x)
        if type(x) is str:
            return data.decode() if indent is None else None
        # orjson spells some floats its own way. MessagePack marks each with one byte, which is
        # the quickest way to be sure that there is none. A length can be that byte too.
        if _FLOAT_MARK in _msgpack(x) and not _floats_agree(x):
            data = json.dumps(x, ensure_ascii=False, allow_nan=False).encode()
        if indent is None:
            return msgspec.json.format(data, indent=0).decode()
        if type(indent) is not int or indent < 1:
            return None
        if len(data) * indent * _DEEPEST > max_chars:
            openers = data.count(b"[") + data.count(b"{")
            if (data.count(b",") + 2 * openers) * indent * min(openers, _DEEPEST) > max_chars:
                return None
        return msgspec.json.format(data, indent=indent).decode()
    except (TypeError, ValueError):
        return None


def _floats_agree(x: Any) -> bool:
    """Whether orjson spells each float in `x` as Python does."""
    level = [x]
    while level:
        types = set(map(type, level))
        if not types <= _PLAIN:
            return False
        floats = [item for item in level if type(item) is float] if float in types else ()
        if any(orjson.dumps(number) != repr(number).encode() for number in floats):
            return False
        level = gc.get_referents(*level)  # The next level's values, listed in C.
    return True
