"""HTTP/1.1 connections for the calls that generate, where aiohttp's work on each event tells."""

import asyncio
import contextvars
import functools
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import aiohappyeyeballs
import httptools

from render_serve.backends.client import IDLE_S, Transport, WorkerFault, unreachable
from render_serve.backends.pacing import Pacer

_MOST_UNREAD = 1 << 17  # What a stream may pile up before its worker has to wait.
_MOST_FRAMING = 1 << 17  # Bytes in a row that are not the body's: headers, say.
_ADDRESSES_S = 10.0
_NEXT_ADDRESS_S = 0.25  # RFC 8305's wait for one address before the next is tried too.


class Server(NamedTuple):
    host: str
    port: int
    is_tls: bool


@functools.lru_cache(maxsize=4096)
def locate(url: str) -> tuple[Server, str]:
    """The server, and the first lines of a POST. `parse_url` has seen to it that all is ASCII."""
    parts = urlsplit(url)
    is_tls = parts.scheme == "https"
    server = Server(parts.hostname or "", parts.port or (443 if is_tls else 80), is_tls)
    return server, f"POST {parts.path or '/'} HTTP/1.1\r\nhost: {parts.netloc}\r\n"


class Response:
    """Fills as the reply arrives. Its `on_` methods are the parser's."""

    def __init__(self, connection: "Connection") -> None:
        self.status = 0  # Until the headers are in.
        self.headers: dict[str, str] = {}  # By lower-case name.
        self.unread = bytearray()
        self.ended = False  # Nothing more will come.
        self.fault: WorkerFault | None = None  # Why not, unless the reply is whole.
        self.copes: Callable[[], bool] = bool  # Which gives False.
        self.keeps_alive = self.ends_with_connection = False
        self.on_body = self.unread.extend
        self._connection = connection
        self._woken: asyncio.Future[None] | None = None

    async def wait(self, copes: Callable[[], bool] = bool) -> None:
        """Until something changes, and `copes`, which is called then, has not dealt with it."""
        self._woken = asyncio.get_running_loop().create_future()
        self.copes = functools.partial(contextvars.copy_context().run, copes)
        try:
            await self._woken
        finally:
            self.copes = bool

    def wake(self, error: Exception | None = None) -> None:
        self.copes = bool
        if self._woken is not None and not self._woken.done():
            if error is None:
                self._woken.set_result(None)
            else:
                self._woken.set_exception(error)

    def take(self, most: int) -> bytes:
        """Raises the fault once all that came before it has been taken."""
        unread = self.unread
        if not unread and self.fault is not None:
            raise self.fault
        if len(unread) <= most:
            data = bytes(unread)
            unread.clear()
        else:
            data = bytes(unread[:most])
            del unread[:most]
        if self._connection.is_paused and len(unread) < _MOST_UNREAD // 2 and not self.ended:
            self._connection.resume()
        return data

    def cut(self, fault: WorkerFault) -> None:
        """Hangs up, and drops what is unread, unless the reply has ended."""
        if not self.ended:
            self.unread.clear()
            self._connection.end(fault)
            self.wake()

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            text = value.rstrip(b" \t").decode("latin-1")
            self.headers.setdefault(name.decode("latin-1").lower(), text)

    def on_headers_complete(self) -> None:
        parser, headers = self._connection.parser, self.headers
        if (status := parser.get_status_code()) < 200:  # An interim reply.
            headers.clear()
            return
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise ValueError("compressed, which was not asked for")
        self.status, self.keeps_alive = status, parser.should_keep_alive()
        is_chunked = headers.get("transfer-encoding", "").lower().endswith("chunked")
        self.ends_with_connection = not (is_chunked or "content-length" in headers)

    def on_message_complete(self) -> None:
        self.ended = self.status > 0


class Connection(asyncio.Protocol):
    parser: httptools.HttpResponseParser
    _transport: asyncio.Transport

    def __init__(self, pool: "Connections", server: Server) -> None:
        self.is_paused = False
        self._pool, self._server = pool, server
        self._response: Response | None = None
        self._is_reusable = False
        self._framing = 0

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, head: bytes, body: bytes, reuse: bool) -> Response:
        response = self._response = Response(self)
        self.parser = httptools.HttpResponseParser(response)  # type: ignore[arg-type,unused-ignore]
        self._is_reusable, self._framing = reuse, 0
        if self.is_open:
            self._transport.writelines((head, body))
        else:
            self.end(_broke("closed at once"))
        return response

    def resume(self) -> None:
        self.is_paused = False
        self._transport.resume_reading()

    def end(self, fault: WorkerFault | None) -> None:
        """Ends the reply, if there is one, and the connection too unless it can serve another."""
        response, self._response = self._response, None
        if response is not None:
            response.ended, response.fault = True, fault
            del self.parser  # It holds the response.
            # A worker may answer before it has read the whole request.
            is_clean = fault is None and not self._transport.get_write_buffer_size()
            if is_clean and self._is_reusable and response.keeps_alive and not self.is_paused:
                self._pool.keep(self._server, self)
                return
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (response := self._response) is None:
            self._transport.abort()
            return
        unread = response.unread
        before = len(unread)
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._is_reusable = False
            if not response.ended:
                # Only our own reasons are shown: the parser's may quote the reply.
                self.end(_broke(str(error.__context__ or type(error).__name__)))
        self._framing = 0 if len(unread) > before else self._framing + len(data)
        if response.ended:
            if self._response is not None:
                self.end(None)
        elif self._framing > _MOST_FRAMING:
            self.end(_broke("its headers are too long"))
        elif len(unread) > _MOST_UNREAD and not self.is_paused:
            self.is_paused = True
            self._transport.pause_reading()
        try:
            if not response.copes():
                response.wake()
        except Exception as error:  # noqa: BLE001
            response.wake(error)

    def eof_received(self) -> None:
        self.connection_lost(None)  # Now, though a request may be left to write.

    def connection_lost(self, error: Exception | None) -> None:
        self._is_reusable = False
        if (response := self._response) is not None:
            is_whole = error is None and response.ends_with_connection
            self.end(None if is_whole else _broke(type(error).__name__ if error else "closed"))
            response.wake()


def _broke(how: str) -> WorkerFault:
    return WorkerFault("broken", f"the connection broke ({how})")


class Connections:
    """The pool. It has `transport`'s key and authorities, and follows no redirect either."""

    def __init__(self, transport: Transport) -> None:
        self.pacer = Pacer()
        self.header_lines = header_lines({**transport.headers, "user-agent": "render-serve"})
        self._tls = transport.tls
        self._idle: dict[Server, list[tuple[float, Connection]]] = {}  # Until when, oldest first.
        self._lookups: dict[Server, tuple[float, asyncio.Task[Any]]] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._is_closed = False

    def take_idle(self, server: Server) -> Connection | None:
        idle, now = self._idle.get(server), time.monotonic()
        while idle and idle[-1][0] > now:
            if (connection := idle.pop()[1]).is_open:
                return connection
        return None

    async def connect(self, server: Server) -> Connection:
        """Raises `WorkerFault`."""
        try:
            addresses = await asyncio.shield(self._lookup(server))
            sock = await aiohappyeyeballs.start_connection(
                addresses, happy_eyeballs_delay=_NEXT_ADDRESS_S
            )
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self, server),
                sock=sock,
                ssl=self._tls if server.is_tls else None,
                server_hostname=server.host.rstrip(".") if server.is_tls else None,
            )
        except (OSError, UnicodeError) as error:
            self._lookups.pop(server, None)  # The worker may have moved.
            raise unreachable(error) from error
        return connection

    def keep(self, server: Server, connection: Connection) -> None:
        if self._is_closed:
            connection.end(None)
            return
        self._idle.setdefault(server, []).append((time.monotonic() + IDLE_S, connection))
        self._sweep_later()

    def close(self) -> None:
        """A reply that is under way goes on until its reader closes it."""
        self._is_closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        self._expire(float("inf"))

    def _lookup(self, server: Server) -> asyncio.Task[Any]:
        """One serves a burst of connections."""
        if server not in self._lookups:
            loop = asyncio.get_running_loop()
            asking = loop.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)
            task = asyncio.ensure_future(asking)
            self._lookups[server] = time.monotonic() + _ADDRESSES_S, task
            self._sweep_later()
        return self._lookups[server][1]

    def _sweep_later(self) -> None:
        if self._sweep is None and not self._is_closed:
            loop, context = asyncio.get_running_loop(), contextvars.Context()
            self._sweep = loop.call_later(1, self._expire, context=context)

    def _expire(self, now: float | None = None) -> None:
        now, self._sweep = now or time.monotonic(), None
        for server, idle in list(self._idle.items()):
            for until, connection in idle:
                if until <= now:
                    connection.end(None)
            idle[:] = [item for item in idle if item[0] > now]
            if not idle:
                del self._idle[server]
        self._lookups = {s: item for s, item in self._lookups.items() if item[0] > now}
        if self._idle or self._lookups:
            self._sweep_later()


def header_lines(headers: Mapping[str, str]) -> str:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if not lines.count("\n") == lines.count("\r") == len(headers):
        raise ValueError("a header must not hold a line break")
    return lines
