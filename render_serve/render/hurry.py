"""Lets a caller that must not block, such as an event loop, give up on a slow render.

A request's size does not tell how long it will take: that depends on the template and on how
much of the text is cached. So the stages that can be slow say when they are about to be.
"""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class TooSlow(BaseException):
    """Not an `Exception`, so that no handler for a failed render mistakes it for one."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Runs `work`, or raises `TooSlow` part of the way. It can then be run again elsewhere."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        return work()
    finally:
        _deadline.reset(token)


def expect(seconds: float) -> None:
    """Announces work of about this length. Does nothing outside `within`."""
    if time.monotonic() + seconds > _deadline.get():
        raise TooSlow


def deadline() -> float:
    """The `time.monotonic` at which to raise `TooSlow`, for loops that watch the clock anyway."""
    return _deadline.get()
