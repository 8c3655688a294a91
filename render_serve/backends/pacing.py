"""Keeps the event loop responsive while many streams have tokens waiting."""

import asyncio
import time
from collections import deque

# A new connection needs about five turns to be answered, and more with TLS.
_SLICE_S = 0.01

_LONGEST_SLICE_S = 0.025  # When other work takes long, streams get as long, up to this.
_UNTIMED_READS = 15  # Timing a slice takes a turn of the loop, which a lone token is spared.


class Pacer:
    """Streams share one slice of time in each turn of the loop, and queue once it is spent.

    Unpaced, a long turn lets more tokens pile up, which makes the next turn longer still.
    """

    def __init__(self) -> None:
        self._slice_began: float | None = None
        self._untimed = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._serving: asyncio.Task[None] | None = None
        self._batch = 16  # How many streams fit in a slice, as last measured.

    def has_time(self, now: float) -> bool:
        """`now` is `time.monotonic()`."""
        if self._serving is not None:
            return False
        if self._slice_began is None:
            if self._untimed < _UNTIMED_READS:
                self._untimed += 1
                return True
            self._untimed = 0
            self._begin_slice()
            asyncio.get_running_loop().call_soon(self._end_slice)
            return True
        return now - self._slice_began < _SLICE_S

    async def wait(self) -> None:
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        await turn

    async def _serve(self) -> None:
        while self._queue:
            # Callbacks run in order: this one, then the streams, and then this task again.
            asyncio.get_running_loop().call_soon(self._begin_slice)
            count = min(self._batch, len(self._queue))
            for _ in range(count):
                if not (turn := self._queue.popleft()).cancelled():
                    turn.set_result(None)
            yielded_at = time.monotonic()
            await asyncio.sleep(0)
            assert self._slice_began is not None
            slice_s = max(_SLICE_S, min(self._slice_began - yielded_at, _LONGEST_SLICE_S))
            fit = int(count * slice_s / max(time.monotonic() - self._slice_began, 1e-6))
            self._batch = max(1, min(fit, 4 * self._batch))
        self._serving = self._slice_began = None

    def _begin_slice(self) -> None:
        self._slice_began = time.monotonic()

    def _end_slice(self) -> None:
        self._slice_began = None
