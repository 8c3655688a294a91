"""Lets a caller give up on a render: an event loop on a slow one, a thread on an unwanted one.

A request's size does not tell how long it will take: that depends on the template and on how
much of the text is cached. So the stages that can be slow say when they are about to be.
"""

import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_POLL_S = 0.05

# On the wall clock, which is cheap to read, and in the thread's CPU time, which decides: a render
# that only had to wait for a core would gain nothing by starting again.
_deadlines = ContextVar("deadlines", default=(math.inf, math.inf))
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class DeadlineExceeded(BaseException):
    """Not an `Exception`, so that no handler for a failed render mistakes it for one."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Runs `work`, or raises `DeadlineExceeded`. It can then be run again elsewhere."""
    token = _deadlines.set((time.monotonic() + seconds, time.thread_time() + seconds))
    try:
        return work()
    finally:
        _deadlines.reset(token)


def until(stop: threading.Event, work: Callable[[], T]) -> T:
    """Runs `work`, or raises `DeadlineExceeded` soon after `stop` is set."""
    token = _stop.set(stop)
    try:
        return work()
    finally:
        _stop.reset(token)


def expect(seconds: float) -> None:
    """Announces work of about this length. Does nothing outside `within` and `until`."""
    wall, cpu = _deadlines.get()
    if time.monotonic() + seconds > wall and time.thread_time() + seconds > cpu:
        raise DeadlineExceeded
    if (stop := _stop.get()) is not None and stop.is_set():
        raise DeadlineExceeded


def next_check() -> float:
    """The `time.monotonic` before which a loop that watches the clock need not call `expect`."""
    wall = _deadlines.get()[0]
    return wall if _stop.get() is None else min(wall, time.monotonic() + _POLL_S)
