"""One call to a worker, as the router reads and watches it."""

import asyncio
import time
from collections.abc import Callable, Mapping

from render_serve.backends.client import MAX_REPLY, WorkerFault, error_of, loose_json, silence
from render_serve.backends.connections import (
    Connection,
    Connections,
    Response,
    Server,
    header_lines,
    locate,
)
from render_serve.protocol.errors import ServeError

_BYTES_PER_TURN = 4096  # Of one stream: about 50 events.


class Exchange:
    """One request and its reply. It has no timers: whoever watches the worker calls `abort`."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._pacer = connections.pacer
        self._response: Response | None = None
        self._connecting: asyncio.Timeout | None = None
        self.status = 0
        self.headers: Mapping[str, str] = {}  # By lower-case name.
        # None while it is the reader who is slow, which is no fault of the worker's.
        self.waiting_since: float | None = None
        self.heard_at = 0.0

    async def send(
        self, url: str, body: bytes, headers: Mapping[str, str], *, reuse: bool = True
    ) -> None:
        """A POST. Returns once the reply's headers are in. `reuse` is of the connection."""
        (server, opening), pool = locate(url), self._connections
        lines = header_lines(headers if reuse else {**headers, "connection": "close"})
        head = f"{opening}{pool.header_lines}{lines}content-length: {len(body)}\r\n\r\n"
        self.waiting_since = time.monotonic()
        try:
            connection = pool.take_idle(server) or await self._connect(server)
            response = self._response = connection.send(head.encode(), body, reuse)
            while not (response.status or response.ended):
                await response.wait()
        finally:
            self.waiting_since = None
        if response.fault is not None and not response.status:
            raise response.fault
        self.status, self.headers = response.status, response.headers

    async def _connect(self, server: Server) -> Connection:
        try:
            async with asyncio.timeout(None) as self._connecting:
                return await self._connections.connect(server)
        except TimeoutError as error:
            raise silence() from error
        finally:
            self._connecting = None

    async def read(self, *, paced: bool = True) -> bytes:
        """Some of what has arrived of a stream, or nothing at the end. Streams take turns."""
        response = self._response
        assert response is not None
        if not (response.unread or response.ended):
            self.waiting_since = time.monotonic()
            try:
                while not (response.unread or response.ended):
                    await response.wait()
            finally:
                self.waiting_since = None
        if response.unread:
            self.heard_at = time.monotonic()
            if paced and not self._pacer.has_time(self.heard_at):
                await self._pacer.wait()
        return response.take(_BYTES_PER_TURN if paced else MAX_REPLY)

    async def pour(self, take: Callable[[bytes], bool]) -> None:
        """Gives `take` what `read` would, but in the socket's callback, until it returns False.

        It also returns, and leaves the rest to `read`, at a backlog and at the end.
        """
        response, has_time = self._response, self._pacer.has_time
        assert response is not None
        unread = response.unread

        def copes() -> bool:
            now = time.monotonic()
            if response.ended or not 0 < len(unread) <= _BYTES_PER_TURN or not has_time(now):
                return False
            self.waiting_since = self.heard_at = now
            data = bytes(unread)
            unread.clear()
            return take(data)

        if not (unread or response.ended):
            self.waiting_since = time.monotonic()
            try:
                await response.wait(copes)
            finally:
                self.waiting_since = None

    async def read_all(self) -> bytes:
        data = bytearray()
        while chunk := await self.read(paced=False):
            data += chunk
            if len(data) > MAX_REPLY:
                raise WorkerFault("broken", "the reply is too large")
        return bytes(data)

    async def error(self) -> ServeError | WorkerFault:
        return error_of(self.status, loose_json(await self.read_all()))

    def abort(self) -> None:
        """Makes the pending or next `send` or `read` raise `WorkerFault`."""
        if self._connecting is not None:
            if not self._connecting.expired():
                self._connecting.reschedule(0)
        elif self._response is not None:
            self._response.cut(silence())

    def close(self) -> None:
        """Hangs up if the reply is unfinished, which is what aborts a request on every engine."""
        if self._response is not None and not self._response.ended:
            self._response.cut(WorkerFault("broken", "the router hung up"))
