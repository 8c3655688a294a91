"""Drops connections whose client is too slow. Uvicorn would wait for them for ever."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from render_serve.api.bodies import json_bytes
from render_serve.api.errors import error_body
from render_serve.protocol.errors import RenderError

MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    timeout_s = 30.0

    _reading = False  # Between a request's first byte and its last.
    _header_bytes: int | None = None  # None outside a request's headers.
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_read_timer()
        self._stop_write_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are larger than {MAX_HEADER_BYTES} bytes")
        # A request that arrives whole, as most do, never pays for a timer.
        if self._reading or self.cycle is None or self.cycle.response_complete:
            self._await_request()

    def on_message_begin(self) -> None:
        self._stop_read_timer()
        self._reading, self._header_bytes = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # Uvicorn copies a chunk into a bytearray and out again. Added to b"", it is kept as it is.
        if not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        elif type(self.cycle.body) is not bytearray:
            self.cycle.body = bytearray(self.cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._stop_read_timer()
        self._reading = False
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_progress(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._stop_write_timer()
        super().resume_writing()

    def _await_request(self) -> None:
        if self._read_timer is None:
            self._read_timer = self.loop.call_later(self.timeout_s, self._read_timed_out)

    def _read_timed_out(self) -> None:
        if self._reading:
            self._refuse(408, f"the request took over {self.timeout_s:g} s (--client-timeout)")
        self.transport.close()

    def _await_progress(self, unsent: int) -> None:
        self._write_timer = self.loop.call_later(self.timeout_s, self._check_progress, unsent)

    def _check_progress(self, before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < before:
            self._await_progress(unsent)
        else:
            self.transport.abort()

    def _stop_read_timer(self) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None

    def _stop_write_timer(self) -> None:
        if self._write_timer is not None:
            self._write_timer.cancel()
            self._write_timer = None

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        in_headers = self._header_bytes is not None
        if self.cycle is None or (
            self.cycle.response_complete if in_headers else not self.cycle.response_started
        ):
            error = RenderError(message)
            error.status = status
            body = json_bytes(error_body(self.scope.get("path", ""), error))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
