"""One client's connection: one request at a time, with bounds on time and memory."""

import asyncio
import contextlib
import logging
import socket
import time
from contextvars import Context
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Scope

from render_serve.api.eager import Runner
from render_serve.api.exchange import JSON_HEADERS, READ_AHEAD_BYTES, Exchange, opening
from render_serve.api.framing import BadFraming, RequestReader
from render_serve.api.server_options import ServerOptions
from render_serve.dialects.registry import error_body
from render_serve.dialects.writing import json_bytes

logger = logging.getLogger(__name__)

# Longer than the 90 s after which Go clients drop idle connections. If the server closes first,
# a request that is just being sent is lost.
_KEEP_ALIVE_S = 95
# Once the server drains, a request that may be on its way gets this long to begin.
FIRST_REQUEST_GRACE_S = 1.0
_NEXT_REQUEST_GRACE_S = 0.1


@dataclass(frozen=True)
class Site:
    """What a server's connections share."""

    app: ASGIApp
    options: ServerOptions
    runner: Runner = field(default_factory=Runner)
    connections: set["Connection"] = field(default_factory=set)


class Connection(asyncio.Protocol):
    """Requests only move a deadline. One timer looks at it, often enough never to be late."""

    _transport: asyncio.Transport
    _reader: RequestReader
    _timer: asyncio.TimerHandle

    def __init__(self, site: Site) -> None:
        self._site = site
        self._loop = asyncio.get_running_loop()
        self._timeout_s = site.options.client_timeout
        self._idle_s: float = _KEEP_ALIVE_S
        self._deadline = time.monotonic() + self._timeout_s  # Void while the client waits for us.
        self._exchange: Exchange | None = None  # Until it has been both read and answered.
        self._unread = b""
        self._is_new = True
        self._will_read = False
        self._is_held = False
        self._draining = False
        self._write_timer: asyncio.TimerHandle | None = None  # While the client is behind.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        info = transport.get_extra_info
        self._is_tls = bool(info("sslcontext"))
        self._reader = RequestReader(
            {
                "scheme": "https" if self._is_tls else "http",
                "server": (address := info("sockname")) and address[:2],
                "client": (address := info("peername")) and address[:2],
            }
        )
        self._site.connections.add(self)
        self._arm_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._site.connections.discard(self)
        self._timer.cancel()
        if self._write_timer is not None:
            self._write_timer.cancel()
        self._reader.close()
        self._close()

    def data_received(self, data: bytes) -> None:
        if self._unread or not self._may_read():
            self._unread += data
            self._settle()
        else:
            self._read(data)

    def pause_writing(self) -> None:
        self._await_progress(self._transport.get_write_buffer_size())
        if self._exchange is not None:
            self._exchange.set_room(False)

    def resume_writing(self) -> None:
        if self._write_timer is not None:
            self._write_timer.cancel()
            self._write_timer = None
        if self._exchange is not None:
            self._exchange.set_room(True)
        self._settle()

    def shutdown(self) -> None:
        """Answers what has been asked, or is about to be, and then closes."""
        if self._draining:
            return
        self._draining, self._idle_s = True, _NEXT_REQUEST_GRACE_S
        if self._exchange.done if self._exchange else not self._reader.reading:
            grace_s = FIRST_REQUEST_GRACE_S if self._is_new else _NEXT_REQUEST_GRACE_S
            self._deadline = time.monotonic() + grace_s
        self._timer.cancel()
        self._arm_timer()
        self._settle()

    def _may_read(self) -> bool:
        if self._transport.is_closing():
            return False
        return self._reader.reading or (self._exchange is None and self._write_timer is None)

    def _read_on(self) -> None:
        self._will_read = False
        if self._unread and self._may_read():
            self._read(self._unread)

    def _read(self, data: bytes) -> None:
        reader, exchange = self._reader, self._exchange
        was_reading = reader.reading
        try:
            body, self._unread = reader.read(data)
        except BadFraming as error:
            logger.warning("a request was refused with %d: %s", error.status, error.message)
            self._refuse(error)
            return
        if reader.reading and not was_reading:
            self._deadline = time.monotonic() + self._timeout_s
        if exchange is not None:
            exchange.feed(body, not reader.reading)
        elif (head := reader.head) is not None:
            site, self._is_new = self._site, False
            limit = site.options.max_body_size
            self._exchange = exchange = Exchange(
                self._transport, head, body, not reader.reading, limit, self._settle
            )
            if self._draining:
                self._settle()
            scope = {**head.scope, "headers": reader.headers}
            site.runner.run(self._answer(scope, exchange), Context())
            if self._exchange is None:
                return
        self._settle()

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        try:
            await self._site.app(scope, exchange.receive, exchange.send)
        except Exception:
            logger.exception("the application failed")
        finally:
            if not exchange.done:  # Only the connection's end can tell the client so.
                self._close()

    def _settle(self) -> None:
        """Acts on whatever has changed."""
        exchange, unread = self._exchange, self._unread
        if exchange is not None:
            if not exchange.done:
                if self._draining and not unread:
                    exchange.keep_alive = False
            elif not exchange.keep_alive:
                self._close()
            elif not self._reader.reading:
                self._exchange = exchange = None
                self._deadline = time.monotonic() + self._idle_s
        if unread and not self._will_read and self._may_read():
            self._will_read = True
            self._loop.call_soon(self._read_on)
        # A little is read ahead, since only reading shows that the client has left.
        hold = len(unread) > READ_AHEAD_BYTES or (exchange is not None and exchange.is_full())
        if hold != self._is_held and not self._transport.is_closing():
            self._is_held = hold
            (self._transport.pause_reading if hold else self._transport.resume_reading)()

    def _arm_timer(self) -> None:
        wait_s = min(self._timeout_s, self._idle_s)
        if 0 < (left_s := self._deadline - time.monotonic()) < wait_s:
            wait_s = left_s + 0.001  # The loop's clock counts whole milliseconds.
        self._timer = self._loop.call_later(wait_s, self._check_deadline)

    def _check_deadline(self) -> None:
        if self._transport.is_closing():
            if self._draining and self._is_tls:
                self._skip_tls_goodbye()
            # Closing waits for what is unsent, even if that is too little to pause writing.
            if self._write_timer is None and (unsent := self._transport.get_write_buffer_size()):
                self._await_progress(unsent)
        elif time.monotonic() >= self._deadline:
            if self._reader.reading:
                why = f"the request took over {self._timeout_s:g} s (--client-timeout)"
                self._refuse(BadFraming(408, why))
            elif self._exchange is None and not self._unread:
                self._close()
        self._arm_timer()

    def _skip_tls_goodbye(self) -> None:
        """Closing TLS waits 30 s for the client's close, which an idle one never sends.

        An end of input stops that wait and, unlike `abort`, loses nothing that is still unsent.
        """
        raw = self._transport.get_extra_info("socket")
        if raw and not self._transport.get_write_buffer_size():
            with contextlib.suppress(OSError), raw.dup() as twin:
                twin.shutdown(socket.SHUT_RD)

    def _await_progress(self, unsent: int) -> None:
        self._write_timer = self._loop.call_later(self._timeout_s, self._check_progress, unsent)

    def _check_progress(self, before: int) -> None:
        if (unsent := self._transport.get_write_buffer_size()) < before:
            self._await_progress(unsent)
        else:
            self._transport.abort()

    def _refuse(self, error: BadFraming) -> None:
        if self._exchange is None or not self._exchange.status:
            head = self._reader.head
            body = json_bytes(error_body(head.scope["path"] if head else "", error))
            lines = opening(error.status, int(time.time())) + JSON_HEADERS % len(body)
            self._transport.write(lines + b"connection: close\r\n\r\n" + body)
        self._close()

    def _close(self) -> None:
        exchange, self._exchange, self._unread = self._exchange, None, b""
        if not self._transport.is_closing():
            self._transport.close()
        if exchange is not None:
            exchange.disconnect()
