"""The time and the memory that one run of a template may use."""

import itertools
import time
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from jinja2.runtime import markup_join

from render_serve.protocol.errors import LimitError
from render_serve.render import budget, hurry
from render_serve.render.templates.runtime import Namespace

T = TypeVar("T")

ITEM_SIZE = 8  # What one place in a list counts for, in characters.
# Text passes through nested macros and lists on its way out, and is counted at each.
_KEPT_PER_OUTPUT = 4
_SECONDS_PER_CHAR = 2e-9
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


class Budget:
    """No one value may pass `max_chars`, nor all that is stored a small multiple of it."""

    def __init__(self, timeout_s: float, max_chars: int) -> None:
        self._stated_chars = max_chars
        self.max_chars = max_chars = min(max_chars, budget.left() // budget.CHAR_BYTES)
        self.unchecked_chars = min(max_chars, 1 << 16)
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self.next_check = min(self._deadline, hurry.deadline())
        self._room = _KEPT_PER_OUTPUT * max_chars
        # Set once a small list may stand for a huge text, by holding one value many times.
        self.has_repeats = False

    def check_time(self) -> bool:
        if (now := time.monotonic()) > self.next_check:
            if now > self._deadline:
                raise LimitError(
                    f"the chat template ran for more than {self._timeout_s:g} s "
                    "(--template-timeout)"
                )
            hurry.expect(0)
            self.next_check = min(self._deadline, hurry.deadline())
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
            hurry.expect(size * _SECONDS_PER_CHAR)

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
        self._room -= ITEM_SIZE + (len(value) if isinstance(value, str) else weigh(value))
        if self._room < 0:
            self.refuse()
        return value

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
