"""Keeps slow work off the event loop, and stops it once its client has left."""

import asyncio
import contextlib
import contextvars
import gc
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from render_serve.api.eager import own_task
from render_serve.api.exchange import Exchange
from render_serve.render import budget, deadline
from render_serve.render.malloc import release_free_memory

T = TypeVar("T")

# Most work takes less than the hop to a thread and back, so it starts on the event loop.
INLINE_SECONDS = 0.02
# The loop gives up the GIL at every system call, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 0.0005
_SWEEP_BYTES = 32 << 20
_QUICK_SECONDS = 0.3
_LONG_BYTES = 100 << 20  # Work on a request that has spent this much would only start twice.
# Few, because they share the GIL and fastokens keeps a word cache for each. Work that outlasts the
# quick threads starts again on the others, so that long jobs cannot keep short ones waiting.
_quick_threads = ThreadPoolExecutor(2, thread_name_prefix="render")
_long_threads = ThreadPoolExecutor(2, thread_name_prefix="render-long")

# How to hear from the current request's client, once its body has been read.
client: contextvars.ContextVar[Receive | None] = contextvars.ContextVar("client", default=None)


class _LoopShare:
    """Keeps slowish jobs to half of the loop's time. Many may be ready at once, as for `n`."""

    _SLOWISH_SECONDS = 0.005
    _BURST_SECONDS = 0.1

    def __init__(self) -> None:
        self._paid_until = 0.0

    def has_room(self, now: float) -> bool:
        return self._paid_until - now < self._BURST_SECONDS

    def use(self, start: float, end: float) -> None:
        if end - start > self._SLOWISH_SECONDS:
            self._paid_until = max(self._paid_until, start) + 2 * min(
                end - start, self._BURST_SECONDS
            )


_share = _LoopShare()


async def offload(work: Callable[[], T], *, is_slow: bool = False) -> T:
    """`work` may be cut short and started again, so it must change nothing."""
    before, start = budget.spent(), time.monotonic()
    if not (is_slow or budget.is_large()) and _share.has_room(start):
        try:
            return deadline.within(INLINE_SECONDS, work)
        except deadline.DeadlineExceeded:
            budget.refund_to(before)
        finally:
            _share.use(start, time.monotonic())
    if before < _LONG_BYTES:
        try:
            return await in_thread(lambda: deadline.within(_QUICK_SECONDS, work))
        except deadline.DeadlineExceeded:
            budget.refund_to(before)
    return await in_thread(work, _long_threads)


async def in_thread(work: Callable[[], T], threads: ThreadPoolExecutor = _quick_threads) -> T:
    """Runs `work` just once. By default it is for work whose time the budget bounds."""
    await own_task()
    sys.setswitchinterval(_SWITCH_SECONDS)
    loop, stop, receive = asyncio.get_running_loop(), threading.Event(), client.get()
    if task := asyncio.current_task():
        task.remove_done_callback(_sweep)
        task.add_done_callback(_sweep)
    try:
        async with until_disconnect(receive) if receive else contextlib.nullcontext():
            run = contextvars.copy_context().run
            return await loop.run_in_executor(threads, lambda: run(deadline.until, stop, work))
    finally:
        stop.set()


def _sweep(_: object) -> None:
    """Each thread's heap would keep what its largest request took, and an error keeps the body."""
    if budget.peak() > _SWEEP_BYTES:
        _quick_threads.submit(_free)


def _free() -> None:
    gc.collect()
    release_free_memory()


class until_disconnect:
    """Cancels its block when the client leaves, and raises `ClientDisconnect`."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._exchange = Exchange.of(receive)
        self._has_left = False

    async def __aenter__(self) -> None:
        if self._exchange is None:
            self._watcher = asyncio.create_task(self._watch())
        elif self._exchange.done:
            raise ClientDisconnect
        else:
            self._exchange.on_disconnect = self._cancel
        task = asyncio.current_task()
        assert task is not None, "`own_task` comes first"
        self._task = task
        self._outer = client.set(None)  # One watch is enough.

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        client.reset(self._outer)
        if self._exchange is None:
            self._watcher.cancel()
        else:
            self._exchange.on_disconnect = None
        # A cancellation from elsewhere, such as the drain's, goes on.
        if self._has_left and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        self._has_left = True
        self._task.cancel()
