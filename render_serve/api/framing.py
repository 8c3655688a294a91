"""Cuts a connection's bytes into requests. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import unquote

import httptools
from starlette.types import Scope

from render_serve.protocol.errors import RenderError

# In a row that are not body: a request line and its headers, a chunk's extensions, or trailers.
MAX_HEADER_BYTES = 64 << 10

_PIECE_BYTES = 4096
_MAX_DIGITS = 18
_STEPS_PER_READ = 500  # Pieces and chunks, which take a microsecond or two each.
_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]+)\r\n", re.IGNORECASE)
# Some releases of llhttp accept it, and a piece would then run past the end of a head.
_BARE_LINE_END = "a line ends without CR"
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class BadFraming(RenderError):
    """Nothing more can be read from this connection."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Head(NamedTuple):
    scope: Scope  # Shared by the requests that repeat this head, so it is copied before use.
    keep_alive: bool
    expects_continue: bool


class RequestReader:
    """llhttp parses heads and chunked bodies. A body with a stated length is only cut out.

    llhttp neither tells its position nor pauses, so it is fed in pieces. No piece goes past the
    end of a head or of a request. Headers are thus counted before they are parsed, and a pipelined
    request stays bytes until it is asked for.

    Most clients repeat their head but for the length. Such a head is not parsed again.
    """

    def __init__(self, scope: Scope) -> None:
        """`scope` is what all requests of the connection share."""
        self._shared = {"type": "http", "asgi": _ASGI, "root_path": "", **scope}
        self.reading = False  # Between a request's first byte and its last.
        self.head: Head | None = None  # Of the latest request, once it is whole.
        self.headers: list[tuple[bytes, bytes]] = []
        self._parser: httptools.HttpRequestParser | None = None
        # The last head that was parsed, by its text without the digits of its Content-Length.
        # A dict compares keyed hashes first, so its timing tells nothing of another caller's key.
        self._known: dict[bytes, Head] = {}
        self._known_bytes = self._digits_at = self._header_at = 0
        self._url = b""
        self._chunks: list[bytes] = []
        self._header_bytes = 0
        self._body_left = 0

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        """Gives the body bytes in `data`, and what is left for the next call.

        Stops at the end of a request, or once it has done enough for one turn of an event loop.
        """
        if self._body_left:
            start = 0
        elif self.reading or not (start := self._repeated_head(data)):
            if not self.reading:
                self.head = None
            start = self._parse(data)
            if not self._body_left:
                body, self._chunks = b"".join(self._chunks), []
                return body, data[start:]
        end = start + self._body_left
        body = data[start:end]
        self._body_left -= len(body)
        self.reading = self._body_left > 0
        return body, data[end:]

    def close(self) -> None:
        self._parser = None  # It refers back to this object.

    def _repeated_head(self, data: bytes) -> int:
        """Where the body starts, or 0 if the head has to be parsed."""
        at = self._digits_at
        length = data[at : at + _MAX_DIGITS].partition(b"\r")[0]
        end = self._known_bytes + len(length)
        head = self._known.get(data[:at] + data[at + len(length) : end])
        if head is None or not length.isdigit() or self._header_bytes:
            return 0
        self.head, self.headers = head, head.scope["headers"].copy()
        self.headers[self._header_at] = (b"content-length", length)
        self._body_left = int(length)
        return end

    def _parse(self, data: bytes) -> int:
        parser = self._parser = self._parser or httptools.HttpRequestParser(self)  # type: ignore[arg-type,unused-ignore]
        start, steps = 0, 0
        while start < len(data) and steps + len(self._chunks) <= _STEPS_PER_READ:
            if self._header_bytes >= MAX_HEADER_BYTES:
                raise BadFraming(431, f"the headers are larger than {MAX_HEADER_BYTES} bytes")
            is_first = not self.reading
            piece = data[start : self._piece_end(data, start)]
            start += len(piece)
            steps += 1
            self._header_bytes += len(piece)  # Until the parser says otherwise.
            try:
                parser.feed_data(piece)
            except httptools.HttpParserUpgrade:
                pass  # It is served as plain HTTP, and is the connection's last.
            except httptools.HttpParserError:
                raise BadFraming(400, "Invalid HTTP request received.") from None
            if self._body_left:
                self._parser = None  # It would wait for the body.
                if is_first:
                    self._remember(piece)
                break
            if self.head and not self.reading:
                break
        return start

    def _piece_end(self, data: bytes, start: int) -> int:
        """A head ends with an empty line, and so does a chunked body."""
        if data[start] in b"\r\n":  # The last piece may have ended within an empty line.
            return start + 1
        end = start + min(_PIECE_BYTES, MAX_HEADER_BYTES - self._header_bytes)
        found = data.find(b"\r\n\r\n", start, end)
        return end if found < 0 else found + 4

    def _remember(self, text: bytes) -> None:
        if self.head and (line := _LENGTH.search(text)):
            start, end = line.span(1)
            self._known = {text[:start] + text[end:]: self.head}
            self._known_bytes, self._digits_at = len(text) - len(line[1]), start
            self._header_at = self.headers.index((b"content-length", line[1]))

    def on_message_begin(self) -> None:
        if self.head is not None:
            raise ValueError(_BARE_LINE_END)
        self.reading, self._url, self.headers = True, b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.head is None:  # Trailers are dropped.
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        parser, url, named = self._parser, httptools.parse_url(self._url), dict(self.headers)
        version, path = parser.get_http_version(), url.path.decode("ascii")
        scope = {
            **self._shared,
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self.headers.copy(),
        }
        is_modern = version == "1.1"
        keep_alive = is_modern and parser.should_keep_alive() and not parser.should_upgrade()
        expects = is_modern and named.get(b"expect", b"").lower() == b"100-continue"
        self.head = Head(scope, keep_alive, expects)
        self._header_bytes, self._body_left = 0, int(named.get(b"content-length", 0))

    def on_body(self, chunk: bytes) -> None:
        if self._body_left:
            raise ValueError(_BARE_LINE_END)
        self._header_bytes = 0
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.reading, self._header_bytes = False, 0
