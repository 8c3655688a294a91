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

# On the wall clock, which is cheap to read, and in the thread's CPU time, which decides: a render
# that only had to wait for a core would gain nothing by starting again.
_deadlines = ContextVar("deadlines", default=(math.inf, math.inf))


class TooSlow(BaseException):
    """Not an `Exception`, so that no handler for a failed render mistakes it for one."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Runs `work`, or raises `TooSlow` part of the way. It can then be run again elsewhere."""
    token = _deadlines.set((time.monotonic() + seconds, time.thread_time() + seconds))
    try:
        return work()
    finally:
        _deadlines.reset(token)


def expect(seconds: float) -> None:
    """Announces work of about this length. Does nothing outside `within`."""
    wall, cpu = _deadlines.get()
    if time.monotonic() + seconds > wall and time.thread_time() + seconds > cpu:
        raise TooSlow


def deadline() -> float:
    """The `time.monotonic` before which a loop that watches the clock need not call `expect`."""
    return _deadlines.get()[0]
