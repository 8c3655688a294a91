"""One sequence's output, on its way from the engine's process to a route."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.errors import ServeError, Unavailable


class WorkerStream:
    """A reader that falls behind gets what has piled up as one delta, and slows nobody else."""

    def __init__(self, abort: Callable[[], None], warnings: Sequence[Notice] = ()) -> None:
        self.warnings = warnings
        self._abort = abort
        self._deltas: list[TokenDelta] = []
        self._error: ServeError | None = None
        self._changed = asyncio.Event()

    @property
    def headers(self) -> Mapping[str, str]:
        return {}

    def put(self, result: TokenDelta | ServeError) -> None:
        if isinstance(result, ServeError):
            self._error = result
        else:
            self._deltas.append(result)
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[TokenDelta]:
        while True:
            if self._deltas:
                delta, self._deltas = TokenDelta.join(self._deltas), []
                yield delta
                if delta.finish_reason is not None:
                    return
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def aclose(self) -> None:
        self._abort()
        self.put(self._error or Unavailable("the sequence was aborted"))
