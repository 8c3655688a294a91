"""One request and its reply: ASGI's `receive` and `send`, and shorter ways for hot routes."""

import asyncio
import email.utils
import functools
import http.client
import re
import time
from collections.abc import Callable, Sequence

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from render_serve.api.framing import Head

READ_AHEAD_BYTES = 64 << 10
JSON_HEADERS = b"content-type: application/json\r\ncontent-length: %d\r\n"

# A list of buffers, and each buffer in it, costs about as much as a copy of this many bytes.
_LIST_BYTES, _BUFFER_BYTES = 16 << 10, 1 << 10
_HEADER = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+: [^\x00-\x08\x0a-\x1f\x7f]*\r\n")
_CHUNK, _LAST_CHUNK = b"%x\r\n%b\r\n", b"0\r\n\r\n"

Bytes = bytes | memoryview


@functools.lru_cache(16)
def opening(status: int, second: int) -> bytes:
    """A reply's status line and date."""
    date = email.utils.formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {http.client.responses.get(status, '')}\r\ndate: {date}\r\n".encode()


class Exchange:
    status = 0  # Until the reply begins.
    request_id = b""  # It replaces the application's X-Request-Id.
    done = False  # The reply has ended, or the client has left.
    on_disconnect: Callable[[], None] | None = None

    _held_head = b""
    _is_chunked = False
    _is_streaming = False  # In chunks, past the head and not done.
    _length_left: int | None = None
    _has_room = True
    _was_read = False
    _receivers: tuple[asyncio.Future[None], ...] = ()
    _writers: tuple[Callable[[], object], ...] = ()

    def __init__(
        self,
        transport: asyncio.Transport,
        head: Head,
        body: bytes,
        is_whole: bool,
        gather_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        """`body` came with the head. `receive` gives all of it at once, up to `gather_bytes`.

        `on_change` is called when the reply ends, and when `is_full` may have become false.
        """
        self._transport, self._gather_bytes, self._on_change = transport, gather_bytes, on_change
        self._scope, self.keep_alive, self._owes_continue = head
        self._parts, self._size, self._is_whole = [body], len(body), is_whole

    @staticmethod
    def of(receive: Receive) -> "Exchange | None":
        """None under any other ASGI server, such as a test client."""
        owner = getattr(receive, "__self__", None)
        return owner if type(owner) is Exchange else None

    def feed(self, body: bytes, is_last: bool) -> None:
        if body and not self.done:
            self._parts.append(body)
            self._size += len(body)
        self._is_whole = is_last
        if self._receivers and (is_last or self._size > self._gather_bytes):
            self._wake_receivers()

    def is_full(self) -> bool:
        """Whether the rest of the body should wait until the application asks for it."""
        if self._receivers or self._is_whole:
            return False
        # After one read it has hardly had the time, and a pause takes two system calls.
        return self._size > READ_AHEAD_BYTES and len(self._parts) > 1

    async def receive(self) -> Message:
        if self._owes_continue and not (self.status or self.done):
            self._owes_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.done:
            if not self._was_read and (self._is_whole or self._size > self._gather_bytes):
                body, self._parts, self._size = b"".join(self._parts), [], 0
                self._was_read = self._is_whole
                return {"type": "http.request", "body": body, "more_body": not self._is_whole}
            woken = asyncio.get_running_loop().create_future()
            self._receivers = (*(other for other in self._receivers if not other.done()), woken)
            self._on_change()
            await woken
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self.done:
            return
        if (message["type"] == "http.response.start") == bool(self.status):
            raise RuntimeError(f"{message['type']} is out of order")
        if not self.status:
            self._begin(message["status"], message.get("headers", ()))
        elif not message.get("more_body"):
            self._write_framed(message.get("body", b""), is_last=True)
            self._finish()
        else:
            if not self._has_room:
                await self.drain()
            self.write(message.get("body", b""))

    def write(self, data: bytes) -> bool:
        """More of a reply that has begun. After False, write no more until it has drained."""
        if not self._is_streaming:
            self._write_framed(data, is_last=False)
        elif data:
            self._transport.write(_CHUNK % (len(data), data))
        return self._has_room

    def send_json(self, parts: Sequence[Bytes]) -> None:
        """A whole reply to a POST, with status 200."""
        if not self.done:
            size = sum(map(len, parts))
            self._write_all((self._head(200, JSON_HEADERS % size), *parts), size)
            self._finish()

    def when_drained(self, callback: Callable[[], object]) -> None:
        """Calls it once, when the client has caught up or left."""
        self._writers += (callback,)
        self.set_room(self._has_room)

    async def drain(self) -> None:
        while not self._has_room:
            drained = asyncio.Event()
            self.when_drained(drained.set)
            await drained.wait()

    def set_room(self, has_room: bool) -> None:
        self._has_room = has_room or self.done
        if self._has_room:
            writers, self._writers = self._writers, ()
            for writer in writers:
                asyncio.get_running_loop().call_soon(writer)

    def disconnect(self) -> None:
        if not self.done:
            self._end()
            if self.on_disconnect:
                self.on_disconnect()

    def _begin(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        lines = []
        for name, value in headers:
            name = name.lower()
            if name == b"content-length":
                self._length_left = int(value)
            elif name == b"x-request-id":
                continue
            lines.append(b"%b: %b\r\n" % (name, value))
            if not _HEADER.fullmatch(lines[-1]):
                raise RuntimeError("a reply's header has a character that HTTP cannot carry")
        if self._scope["method"] == "HEAD" or status in (204, 304):
            self._length_left = None
        elif self._length_left is None:
            # An HTTP/1.0 client knows no chunks, and reads until the connection ends.
            self._is_chunked = self._scope["http_version"] == "1.1"
            lines.append(b"transfer-encoding: chunked\r\n" if self._is_chunked else b"")
            asyncio.get_running_loop().call_soon(self.write, b"")  # The first event may be far off.
        self._held_head = self._head(status, b"".join(lines))

    def _head(self, status: int, lines: bytes) -> bytes:
        self.status = status
        start = opening(status, int(time.time()))
        closing = b"" if self.keep_alive else b"connection: close\r\n"
        return b"%b%bx-request-id: %b\r\n%b\r\n" % (start, lines, self.request_id, closing)

    def _write_framed(self, data: bytes, is_last: bool) -> None:
        if self.done:
            return
        parts = [self._held_head, data]
        if self._is_chunked:
            if data:
                parts[1:] = b"%x\r\n" % len(data), data, b"\r\n"
            if is_last:
                parts.append(_LAST_CHUNK)
        elif self._length_left is not None:
            self._length_left -= len(data)
            if self._length_left < 0 or (is_last and self._length_left):
                raise RuntimeError("a reply's length is not its Content-Length")
        elif self._scope["method"] == "HEAD" or self.status in (204, 304):
            del parts[1]
        self._held_head, self._is_streaming = b"", self._is_chunked
        self._write_all(parts, len(data))

    def _write_all(self, parts: Sequence[Bytes], size: int) -> None:
        if size > _LIST_BYTES + _BUFFER_BYTES * len(parts):
            self._transport.writelines(parts)
        else:
            self._transport.write(b"".join(parts))

    def _finish(self) -> None:
        self._end()
        self._on_change()

    def _end(self) -> None:
        self.done, self._is_streaming, self._parts, self._size = True, False, [], 0
        if self._receivers:
            self._wake_receivers()
        if not self._has_room:
            self.set_room(True)

    def _wake_receivers(self) -> None:
        receivers, self._receivers = self._receivers, ()
        for receiver in receivers:
            if not receiver.done():
                receiver.set_result(None)


class JsonReply(Response):
    """JSON text in parts, which our server writes without joining them."""

    def __init__(self, *parts: Bytes) -> None:
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if exchange := Exchange.of(receive):
            exchange.send_json(self._parts)
        else:
            joined = Response(b"".join(self._parts), media_type="application/json")
            await joined(scope, receive, send)
