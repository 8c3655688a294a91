"""An HTTP client for timing. httpx takes longer over a request than the servers do."""

import socket
import ssl
import time
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import httptools

from render_serve.protocol.errors import SetupError

RENDER_PATH = "/v1/chat/completions/render"
_TIMEOUT_S = 120


class Answer(NamedTuple):
    seconds: float  # From the first byte sent to the last byte received.
    body: bytes
    status: int = 200


class Connection:
    """One keep-alive connection. Any failure, and any status but 200, is a `SetupError`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        if not f"{url}{api_key}".isprintable():
            raise SetupError(f"{url!r} or its API key has a character that HTTP cannot carry")
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it is not a URL such as http://127.0.0.1:8000")
            port = parts.port or (443 if parts.scheme == "https" else 80)
            self._socket = socket.create_connection((parts.hostname, port), _TIMEOUT_S)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if parts.scheme == "https":
                context = ssl.create_default_context()
                self._socket = context.wrap_socket(self._socket, server_hostname=parts.hostname)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot connect to {url}: {error}") from error
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        self._chunks: list[bytes] = []
        self._complete = False

    def send(self, path: str, body: bytes = b"", *, may_lack: bool = False) -> Answer:
        """A POST, or a GET if there is no body. With `may_lack`, a 404 is an answer too."""
        line = f"{'POST' if body else 'GET'} {self._prefix}{path} HTTP/1.1\r\n"
        request = f"{line}{self._headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
        self._chunks, self._complete = [], False
        started = time.perf_counter()
        try:
            self._socket.sendall(request)
            while not self._complete:
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError("the server closed the connection")
                self._parser.feed_data(data)
        except (OSError, httptools.HttpParserError) as error:
            raise SetupError(f"{self.url} did not answer {path}: {error}") from error
        seconds, status = time.perf_counter() - started, self._parser.get_status_code()
        answer = Answer(seconds, b"".join(self._chunks), status)
        if status != 200 and not (may_lack and status == 404):
            detail = answer.body[:300].decode(errors="replace")
            raise SetupError(f"{self.url} answered {path} with {status}: {detail!r}")
        return answer

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
