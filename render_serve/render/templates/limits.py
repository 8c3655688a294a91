"""The time and memory that one run of a template may use, and what each operation will take.

Only what can multiply a size is here. All else grows by a small factor, and is checked afterwards.
"""

import itertools
import re
import string
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from jinja2.runtime import markup_join

from render_serve.protocol.errors import LimitError
from render_serve.render import budget, deadline
from render_serve.render.templates.environment import Namespace

T = TypeVar("T")

ITEM_SIZE = 8  # What one place in a list counts for, in characters.
# Text passes through nested macros and lists on its way out, and is counted at each.
_KEPT_PER_OUTPUT = 4
_SECONDS_PER_CHAR = 2e-9
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
# Arithmetic on longer numbers takes seconds in one step, and Python would not print them anyway.
MAX_INT_BITS = 1 << 16
_PERCENT_FIELD = re.compile(r"%(?:\([^%]*\))?([-#+ \d.*]*)")
_NUMBER = re.compile(r"\d+")


class Budget:
    """No one value may pass `max_chars`, nor all that is stored a small multiple of it."""

    def __init__(self, timeout_s: float, max_chars: int) -> None:
        self._stated_chars = max_chars
        self.max_chars = max_chars = min(max_chars, budget.left() // budget.CHAR_BYTES)
        self.unchecked_chars = min(max_chars, 1 << 16)
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self.next_check = min(self._deadline, deadline.next_check())
        self._room = _KEPT_PER_OUTPUT * max_chars
        self.stored = 0
        # Set once a small list may stand for a huge text, by holding one value many times.
        self.has_repeats = False

    def check_time(self) -> bool:
        if (now := time.monotonic()) > self.next_check:
            if now > self._deadline:
                raise LimitError(
                    f"the chat template ran for more than {self._timeout_s:g} s "
                    "(--template-timeout)"
                )
            deadline.expect(0)
            self.next_check = min(self._deadline, deadline.next_check())
        return True

    def refuse(self) -> NoReturn:
        if self.max_chars < self._stated_chars:
            budget.refuse("the text that the chat template writes")
        raise LimitError(
            f"the chat template builds more than {self.max_chars} characters (--max-prompt-size)"
        )

    def allow(self, size: int) -> None:
        """Call this before building a value of about this size."""
        if size > self.unchecked_chars:
            if size > self.max_chars:
                self.refuse()
            deadline.expect(size * _SECONDS_PER_CHAR)

    def sized(self, value: T) -> T:
        """Checks a value that is at most a few times the size of what it was made from."""
        if isinstance(value, str | bytes):
            self.allow(len(value))
        elif isinstance(value, list | tuple):
            self.allow(len(value) * ITEM_SIZE)
        self.check_time()
        return value

    def added(self, value: T) -> T:
        self.has_repeats |= isinstance(value, list | tuple)
        return self.sized(value)

    def keep(self, value: T) -> T:
        """Counts a value that goes into a buffer or a container."""
        self.stored += ITEM_SIZE + (len(value) if isinstance(value, str) else weigh(value))
        if self.stored > self._room:
            self.refuse()
        return value

    def has_room(self, size: int) -> bool:
        return self.stored + size <= self._room

    def printable(self, value: T) -> T:
        """Checks a value that may be turned into text."""
        if self.has_repeats or type(value) is Namespace:
            self.allow(weigh(value))
        return value

    def text(self, value: Any) -> str:
        return str(self.printable(value))

    def concat(self, texts: list[str]) -> str:
        self.allow(sum(map(len, texts)))
        return "".join(texts)

    def str_join(self, values: Iterable[Any]) -> str:
        return self.concat([value if type(value) is str else self.text(value) for value in values])

    def markup_join(self, values: tuple[Any, ...]) -> str:
        self.allow(weigh(values))
        return markup_join(values)


current: ContextVar[Budget] = ContextVar("budget")


def weigh(value: Any, seen: dict[int, int] | None = None) -> int:
    """About how long `value` is as text. Takes one step for each part, however often it occurs."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // 4
    parts: Iterable[Any]
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, dict):
        parts = itertools.chain(value, value.values())
    elif isinstance(value, Namespace):
        parts = value._values.values()
    elif isinstance(value, _DICT_VIEWS):
        parts = itertools.chain(value.mapping, value.mapping.values())  # type: ignore[attr-defined]
    else:
        return 0
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = 0
        seen[id(value)] = sum(1 + (len(p) if type(p) is str else weigh(p, seen)) for p in parts)
    return seen[id(value)]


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
