"""Runs a request from the callback that read it. A task would add much to a short render."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any


class Runner:
    """Steps coroutines as tasks do, but at once, and with no `asyncio.current_task()`.

    Timeouts, task groups and most libraries need one, so `await own_task()` comes before them.
    """

    def __init__(self) -> None:
        # For each unfinished coroutine, its task or what it waits for. Cancelling that cancels it.
        self.pending: set[asyncio.Future[Any]] = set()

    def run(self, work: Coroutine[Any, Any, None], context: Context) -> None:
        try:
            awaited = context.run(work.send, None)
        except StopIteration:
            return
        if awaited is None:
            awaited = asyncio.create_task(work, context=context)
            awaited.add_done_callback(self.pending.discard)
        else:

            def resume(done: asyncio.Future[Any]) -> None:
                self.pending.discard(done)
                self.run(work, context)

            awaited.add_done_callback(resume)
        self.pending.add(awaited)


async def own_task() -> None:
    """From here on, the caller runs in a task."""
    if asyncio.current_task() is None:
        await asyncio.sleep(0)
