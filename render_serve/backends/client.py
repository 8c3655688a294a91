"""The HTTP client for other servers: aiohttp, which takes a fraction of the CPU that httpx does."""

import asyncio
import json
import ssl
import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import aiohttp
import orjson

from render_serve.backends.pacing import Pacer
from render_serve.fingerprint.differences import printable
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import LimitError, RenderError, ServeError, SetupError

# unreachable: no connection. broken: it ended or made no sense. silent: it took too long.
# failed: the worker reported its own fault. busy: 429 or 503. stale: 404 or 409.
FaultKind: TypeAlias = Literal["unreachable", "broken", "silent", "failed", "busy", "stale"]

_MAX_REPLY = 1 << 28
_BYTES_PER_TURN = 4096  # Of one stream: about 50 events.


class WorkerFault(Exception):
    """The worker did not do what was asked, through no fault of the request's."""

    def __init__(self, kind: FaultKind, message: str, status: int | None = None) -> None:
        super().__init__(message if status is None else f"HTTP {status} {message}".strip())
        self.kind = kind
        self.message = message
        self.status = status

    @property
    def summary(self) -> str:
        """For logs and status pages: without the worker's own words, which may quote a prompt."""
        if self.status is None:
            return str(self)
        hint = " (check --worker-api-key)" if self.status in (401, 403) else ""
        return f"HTTP {self.status}{hint}"


class ProbeError(SetupError):
    """Nothing was learnt about the server. The message is one line, and names the URL."""


class JsonReply(NamedTuple):
    status: int
    value: Any

    @property
    def fields(self) -> Json:
        """The object in a successful reply, or an empty one."""
        return self.value if self.status == 200 and isinstance(self.value, dict) else {}

    @property
    def complaint(self) -> str:
        text = printable(_error_fields(self.value)[0][:200]) if isinstance(self.value, dict) else ""
        return f"HTTP {self.status}: {text}" if text else f"HTTP {self.status}"


def _error_fields(reply: object) -> tuple[str, str | None]:
    """The message and the field's path of an error in any engine's shape."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    fields = error if isinstance(error, dict) else {"message": error}
    message = " ".join(str(fields.get("message") or fields.get("detail") or "").split())[:500]
    return message, param if isinstance(param := fields.get("param"), str) else None


def error_of(status: int, reply: object) -> ServeError | WorkerFault:
    message, param = _error_fields(reply)
    if status in (400, 413, 422):
        kind = LimitError if status == 413 else RenderError
        return kind(message or "the worker refused the request", param=param)
    kinds: dict[int, FaultKind] = {404: "stale", 409: "stale", 429: "busy", 503: "busy"}
    return WorkerFault(kinds.get(status, "failed"), message, status)


def _loose_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return data.decode(errors="replace")


def _fault_of(error: Exception) -> WorkerFault:
    if isinstance(error, TimeoutError):
        return WorkerFault("silent", "no answer in time")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", error.certificate_error)
        hint = "SSL_CERT_FILE names the authorities"
        return WorkerFault("unreachable", f"its certificate is not trusted: {cause} ({hint})")
    if isinstance(error, aiohttp.ClientConnectorError):
        return WorkerFault("unreachable", f"cannot connect: {error.os_error}")
    return WorkerFault("broken", f"the connection broke ({type(error).__name__})")


class Transport:
    """It follows no redirect and keeps no cookie."""

    def __init__(self, api_key: str | None, timeout_s: float, *, use_proxy: bool = False) -> None:
        self.timeout_s = timeout_s
        self._key = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._use_proxy = use_proxy
        self.pacer = Pacer()

    async def __aenter__(self) -> Self:
        self.session = aiohttp.ClientSession(
            # Engines close idle connections after 5 s; closing first avoids a race with that.
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=4, ssl=ssl.create_default_context()
            ),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=1 << 16,  # What a stream that waits for its turn may pile up.
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=self._use_proxy,
            headers={"content-type": "application/json", "accept-encoding": "identity"} | self._key,
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.session.close()

    async def fetch(
        self,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> tuple[int, bytes]:
        """A GET, or a POST if there is a body. Raises `WorkerFault` if no reply comes."""
        exchange = Exchange(self)
        try:
            async with asyncio.timeout(timeout_s or self.timeout_s):
                await exchange.send(url, body, headers or {})
                return exchange.status, await exchange.read_all()
        except TimeoutError as error:
            raise _fault_of(error) from error
        finally:
            exchange.close()

    async def get(self, url: str) -> bytes:
        """Raises `WorkerFault` unless the answer is 200."""
        status, data = await self.fetch(url)
        if status != 200:
            error = error_of(status, _loose_json(data))
            raise error if isinstance(error, WorkerFault) else WorkerFault("failed", str(error))
        return data

    async def json(self, url: str) -> dict[str, Any]:
        """The object at this URL, or an empty one if the worker has no such route."""
        try:
            reply = _loose_json(await self.get(url))
        except WorkerFault as fault:
            if fault.status in (404, 405, 501):
                return {}
            raise
        return reply if isinstance(reply, dict) else {}

    async def ask(
        self,
        base: str,
        path: str,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> JsonReply:
        """For questions where an error is an answer too. Raises `ProbeError`."""
        try:
            data = None if body is None else json.dumps(body).encode()
            status, data = await self.fetch(base + path, data, headers)
        except WorkerFault as fault:
            raise ProbeError(f"cannot reach {base}: {printable(str(fault))}") from fault
        if status == 401:
            raise ProbeError(f"{base} wants a valid API key (HTTP 401)")
        if status in (408, 429, 502, 503, 504):
            raise ProbeError(f"{base} is busy or not ready (HTTP {status})")
        return JsonReply(status, _loose_json(data))


class Exchange:
    """One request and its reply. It has no timers: whoever watches the worker calls `abort`."""

    def __init__(self, transport: Transport) -> None:
        self._session = transport.session
        self._pacer = transport.pacer
        self._response: aiohttp.ClientResponse | None = None
        self._sending: asyncio.Timeout | None = None
        self.status = 0
        self.headers: Mapping[str, str] = {}
        # None while it is the reader who is slow, which is no fault of the worker's.
        self.waiting_since: float | None = None
        self.heard_at = 0.0

    async def send(self, url: str, body: bytes | None, headers: Mapping[str, str]) -> None:
        """Returns once the reply's headers are in."""
        method = "GET" if body is None else "POST"
        self.waiting_since = time.monotonic()
        try:
            async with asyncio.timeout(None) as self._sending:
                self._response = await self._session.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _fault_of(error) from error
        finally:
            self._sending = self.waiting_since = None
        self.status, self.headers = self._response.status, self._response.headers

    async def read(self) -> bytes:
        """Some of what has arrived of a stream, or nothing at the end. Streams take turns."""
        data = await self._read(_BYTES_PER_TURN)
        if data and not self._pacer.has_time():
            await self._pacer.wait()
            assert self._response is not None
            content = self._response.content
            if len(data) < _BYTES_PER_TURN and content.exception() is None:
                data += content.read_nowait(_BYTES_PER_TURN - len(data))
        return data

    async def _read(self, most: int) -> bytes:
        assert self._response is not None
        self.waiting_since = time.monotonic()
        try:
            data = await self._response.content.read(most)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _fault_of(error) from error
        finally:
            self.waiting_since = None
        self.heard_at = time.monotonic()
        return data

    async def read_all(self) -> bytes:
        data = bytearray()
        while chunk := await self._read(1 << 16):
            data += chunk
            if len(data) > _MAX_REPLY:
                raise WorkerFault("broken", "the reply is too large")
        return bytes(data)

    async def error(self) -> ServeError | WorkerFault:
        return error_of(self.status, _loose_json(await self.read_all()))

    def abort(self) -> None:
        """Makes the pending or next `send` or `read` raise `WorkerFault`."""
        if self._sending is not None:
            if not self._sending.expired():
                self._sending.reschedule(0)
        elif self._response is not None and not self._response.content.is_eof():
            self._response.content.set_exception(TimeoutError())

    def close(self) -> None:
        """Hangs up if the reply is unfinished, which is what aborts a request on every engine."""
        if self._response is not None:
            self._response.close()
