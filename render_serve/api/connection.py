"""One client's connection, with the bounds on time, memory and work that Uvicorn leaves out."""

import asyncio
import contextlib
import socket
from http import HTTPStatus

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from render_serve.dialects.registry import error_body
from render_serve.dialects.writing import json_bytes
from render_serve.protocol.errors import RenderError

# In a row that are not body: a request line and its headers, a chunk's extensions, or trailers.
MAX_HEADER_BYTES = 64 << 10
# Once the server drains, a request that may be on its way gets this long to begin.
FIRST_REQUEST_GRACE_S = 1.0
_NEXT_REQUEST_GRACE_S = 0.1

_PIECE_BYTES = 4096
_STEPS_PER_TURN = 500  # Pieces and chunks, which take a microsecond or two each.


class _Flow(FlowControl):
    """Uvicorn resumes reading whenever the application listens. This can keep it paused."""

    _held = False

    def hold(self, held: bool) -> None:
        if held and not self._held:
            self._transport.pause_reading()
        elif self._held and not (held or self.read_paused):
            self._transport.resume_reading()
        self._held = held

    def resume_reading(self) -> None:
        if self._held:
            self.read_paused = False
        else:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """The parser neither tells its position nor pauses, so it is fed in pieces.

    No piece goes past the end of the headers or of a request. Headers are thus counted before they
    are parsed, and a pipelined request stays bytes until the one before it has been answered.
    """

    timeout_s = 30.0
    flow: _Flow

    _unparsed = b""
    _reading = False  # Between a request's first byte and its last.
    _in_headers = False
    _header_bytes = 0
    _body_left = 0  # Of a body with a stated length.
    _steps = 0
    _draining = False
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._await_client()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unparsed = b""
        self._stop_read_timer()
        self._stop_write_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Uvicorn would close an idle connection at once, though its request may be unread."""
        if not self._draining:
            self._draining = True
            if not self._owes_reply():
                self._stop_read_timer()
            self._await_client()
            if self.scheme == "https":
                self._skip_tls_goodbye()

    def _skip_tls_goodbye(self) -> None:
        """Closing TLS waits 30 s for the client's close, which an idle one never sends.

        An end of input stops that wait and, unlike `abort`, loses nothing that is still unsent.
        """
        if self not in self.connections:
            return
        raw = self.transport.get_extra_info("socket")
        if raw and self.transport.is_closing() and not self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError), raw.dup() as twin:
                twin.shutdown(socket.SHUT_RD)
        self.loop.call_later(_NEXT_REQUEST_GRACE_S, self._skip_tls_goodbye)

    def data_received(self, data: bytes) -> None:
        was_waiting = bool(self._unparsed)
        self._unparsed += data
        if was_waiting:
            self.flow.hold(len(self._unparsed) > HIGH_WATER_LIMIT)
        else:
            self._parse()

    def _parse(self) -> None:
        data, start, self._steps = self._unparsed, 0, 0
        while start < len(data) and (self._reading or not self._is_answering()):
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are larger than {MAX_HEADER_BYTES} bytes")
            if self.transport.is_closing():
                return
            if self._steps > _STEPS_PER_TURN:
                self.loop.call_soon(self._parse)
                break
            piece = data[start : self._piece_end(data, start)]
            start += len(piece)
            self._steps += 1
            self._header_bytes += len(piece)  # Until the parser says otherwise.
            super().data_received(piece)
        self._unparsed = data[start:]
        if not self.transport.is_closing():
            # A little is read ahead, since only reading shows that the client has left.
            self.flow.hold(len(self._unparsed) > HIGH_WATER_LIMIT)
            self._await_client()

    def _piece_end(self, data: bytes, start: int) -> int:
        """Headers end with an empty line, and so does a chunked body."""
        if self._body_left:
            return start + self._body_left
        if data[start] in b"\r\n":  # The last piece may have ended within an empty line.
            return start + 1
        end = start + min(_PIECE_BYTES, MAX_HEADER_BYTES - self._header_bytes)
        found = data.find(b"\r\n\r\n", start, end)
        return end if found < 0 else found + 4

    def on_message_begin(self) -> None:
        self._stop_read_timer()
        self._reading = self._in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers, self._header_bytes = False, 0
        for name, value in self.headers:
            if name == b"content-length":
                self._body_left = int(value)
        super().on_headers_complete()
        if self.parser.should_upgrade():  # The parser skips its body, which is no next request.
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._steps += 1
        if self._body_left:
            self._body_left -= len(body)
        # Uvicorn copies a chunk into a bytearray and out again. Added to b"", it is kept as it is.
        if not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        elif type(self.cycle.body) is not bytearray:
            self.cycle.body = bytearray(self.cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._stop_read_timer()
        self._reading, self._header_bytes, self._body_left = False, 0, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._unparsed:
            self._parse()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_progress(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        self._stop_write_timer()
        super().resume_writing()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _owes_reply(self) -> bool:
        return self._in_headers or self._is_answering()

    def _await_client(self) -> None:
        answering = self._is_answering()
        if self._draining and answering and not self._unparsed:
            self.cycle.keep_alive = False
        # A request that arrives whole, as most do, never pays for a timer.
        if self._read_timer is None and (self._reading or not answering):
            timeout_s = self.timeout_s
            if self._draining and not self._owes_reply():
                timeout_s = FIRST_REQUEST_GRACE_S if self.cycle is None else _NEXT_REQUEST_GRACE_S
            self._read_timer = self.loop.call_later(timeout_s, self._read_timed_out)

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
        in_body = self._reading and not self._in_headers
        if not (in_body and self.cycle.response_started):
            error = RenderError(message)
            error.status = status
            body = json_bytes(error_body(self.scope["path"] if in_body else "", error))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
