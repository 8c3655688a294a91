"""Resumes a task from a socket's callback, without the turn of the loop that a future takes."""

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any, Self


class Waker:
    """One task at a time may await it, again and again. To that task it is a future."""

    __slots__ = ("_asyncio_future_blocking", "_context", "_loop", "_resume")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._asyncio_future_blocking = False
        self._resume: Callable[[Self], object] | None = None

    def wake(self) -> None:
        """Runs the waiting task until it waits again. Only a callback of the loop may do that."""
        if (resume := self._resume) is not None:
            self._resume = None
            self._context.run(resume, self)

    def wake_soon(self) -> None:
        """From anywhere."""
        if (resume := self._resume) is not None:
            self._resume = None
            self._loop.call_soon(resume, self, context=self._context)

    def __await__(self) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        yield self

    def add_done_callback(self, resume: Callable[[Self], object], *, context: Context) -> None:
        self._resume, self._context = resume, context

    def result(self) -> None:
        pass

    def cancel(self, msg: object = None) -> bool:
        """False leaves it to the task to raise `CancelledError` when it resumes."""
        self.wake_soon()
        return False
