"""How large a value an operator, a method or a filter is about to build.

Only what can multiply a size is here. All else grows by a small factor, and is checked afterwards.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from render_serve.protocol.errors import LimitError
from render_serve.render.templates.budget import ITEM_SIZE, weigh

# Arithmetic on longer numbers takes seconds in one step, and Python would not print them anyway.
MAX_INT_BITS = 1 << 16
_PERCENT_FIELD = re.compile(r"%(?:\([^%]*\))?([-#+ \d.*]*)")
_NUMBER = re.compile(r"\d+")


def _count(value: Any) -> int:
    return max(value, 0) if isinstance(value, int) else len(value) if isinstance(value, str) else 0


def _check_bits(bits: int) -> int:
    if bits > MAX_INT_BITS:
        raise LimitError(f"the chat template computes a number of more than {MAX_INT_BITS} bits")
    return 0


def _formatted(template: str, specs: list[str], values: Any) -> int:
    widths = [int(number[:18]) for spec in specs for number in _NUMBER.findall(spec.lstrip("0"))]
    widest = weigh(values)
    if any("*" in spec or "{" in spec for spec in specs) and widest < 1 << 20:
        widest += max((int(n[:18]) for n in _NUMBER.findall(str(values))), default=0)
    return len(template) + sum(widths) + len(specs) * widest


def braces(template: str, values: Any) -> int:
    specs = [spec for _, _, spec, _ in string.Formatter().parse(template) if spec is not None]
    return _formatted(template, specs, values)


def _percent(template: Any, values: Any) -> int:
    text = template.decode("latin-1") if isinstance(template, bytes) else str(template)
    return _formatted(text, _PERCENT_FIELD.findall(text), values)


def operator(symbol: str, left: Any, right: Any) -> int:
    if symbol == "%":
        return _percent(left, right) if isinstance(left, str | bytes) else 0
    if isinstance(left, int) and isinstance(right, int):
        if symbol == "*":
            return _check_bits(left.bit_length() + right.bit_length())
        return _check_bits((abs(left).bit_length() - 1) * right if left and right > 0 else 0)
    value, times = (right, left) if isinstance(left, int) else (left, right)
    if symbol == "*" and isinstance(times, int):
        slots = len(value) * ITEM_SIZE if isinstance(value, list | tuple) else 0
        return (weigh(value) + slots) * times
    return 0


def _replace(text: Any, old: Any, new: Any, count: Any = None) -> int:
    found = text.count(old) if count is None or count < 0 else min(count, text.count(old))
    return int(len(text) + found * (weigh(new) - len(old)))


def _padded(text: Any, width: Any = 0, *_: Any) -> int:
    return _count(width)


def _lines(text: Any) -> int:
    return len(str(text).splitlines()) + 1


# Each takes the arguments of the method or the filter that it is named after.
METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    "expandtabs": lambda text, tabsize=8: len(text) * _count(tabsize),
    "replace": _replace,
    "join": lambda glue, parts: len(glue) * len(parts) + weigh(parts),
    "translate": lambda text, table, **_: len(text) * max(1, weigh(table)),
    "to_bytes": lambda number, length=1, *_, **__: _count(length),
    "fromkeys": lambda maker, keys, value=None: len(keys) * (ITEM_SIZE + weigh(value)),
}
FILTERS: dict[str, Callable[..., int]] = {
    "center": lambda value, width=80: _count(width),
    "indent": lambda s, width=4, first=False, blank=False: _lines(s) * _count(width),
    "replace": lambda s, old, new, count=None: _replace(str(s), str(old), str(new), count),
    "join": lambda value, d="", attribute=None: len(value) * len(str(d)),
    "format": lambda value, *args, **kwargs: _percent(value, kwargs or args),
    "wordwrap": lambda s, width=79, break_long_words=True, wrapstring=None, *_, **__: (
        len(s) * _count(wrapstring)
    ),
    "urlize": lambda value, *args, **kwargs: len(str(value)) * weigh((args, kwargs)),
    "batch": lambda value, linecount, fill_with=None: (
        0 if fill_with is None else _count(linecount) * (ITEM_SIZE + weigh(fill_with))
    ),
    "slice": lambda value, slices, fill_with=None: (
        _count(slices) * (8 * ITEM_SIZE + weigh(fill_with))
    ),
    "round": lambda value, precision=0, method="common": _check_bits(4 * abs(precision)),
    "list": lambda value: len(value) * ITEM_SIZE,
}


def lorem_ipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> int:
    return n * (max + 1) * 100  # Counted high, because it is slow.
