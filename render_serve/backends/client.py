"""The HTTP client for questions to other servers, and the ways in which those fail."""

import asyncio
import json
import ssl
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import aiohttp
import orjson

from render_serve.fingerprint.differences import printable
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import LimitError, RenderError, ServeError, SetupError

# unreachable: no connection. broken: it ended or made no sense. silent: it took too long.
# failed: the worker reported its own fault. busy: 429 or 503. stale: 404 or 409.
FaultKind: TypeAlias = Literal["unreachable", "broken", "silent", "failed", "busy", "stale"]

MAX_REPLY = 1 << 28
IDLE_S = 4.0  # Engines close idle connections after 5 s; closing first avoids a race with that.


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


def loose_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return data.decode(errors="replace")


def silence() -> WorkerFault:
    return WorkerFault("silent", "no answer in time")


def unreachable(error: Exception) -> WorkerFault:
    if isinstance(error, ssl.CertificateError):
        cause = getattr(error, "verify_message", error)
        hint = "SSL_CERT_FILE names the authorities"
        return WorkerFault("unreachable", f"its certificate is not trusted: {cause} ({hint})")
    return WorkerFault("unreachable", f"cannot connect: {error}")


def _fault_of(error: Exception) -> WorkerFault:
    if isinstance(error, TimeoutError):
        return silence()
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return unreachable(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return unreachable(error.os_error)
    return WorkerFault("broken", f"the connection broke ({type(error).__name__})")


class Transport:
    """On aiohttp, far cheaper than httpx. It follows no redirect and keeps no cookie."""

    def __init__(self, api_key: str | None, timeout_s: float, *, use_proxy: bool = False) -> None:
        self.timeout_s = timeout_s
        self.headers = {"content-type": "application/json", "accept-encoding": "identity"}
        self.headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._use_proxy = use_proxy

    async def __aenter__(self) -> Self:
        self.tls = ssl.create_default_context()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S, ssl=self.tls),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=self._use_proxy,
            headers=self.headers,
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def fetch(
        self,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> tuple[int, bytes]:
        """A GET, or a POST if there is a body. Raises `WorkerFault` if no reply comes."""
        method, data = "GET" if body is None else "POST", bytearray()
        try:
            async with (
                asyncio.timeout(timeout_s or self.timeout_s),
                self._session.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                ) as response,
            ):
                while chunk := await response.content.readany():
                    data += chunk
                    if len(data) > MAX_REPLY:
                        raise WorkerFault("broken", "the reply is too large")
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _fault_of(error) from error
        return response.status, bytes(data)

    async def get(self, url: str) -> bytes:
        """Raises `WorkerFault` unless the answer is 200."""
        status, data = await self.fetch(url)
        if status != 200:
            error = error_of(status, loose_json(data))
            raise error if isinstance(error, WorkerFault) else WorkerFault("failed", str(error))
        return data

    async def json(self, url: str) -> dict[str, Any]:
        """The object at this URL, or an empty one if the worker has no such route."""
        try:
            reply = loose_json(await self.get(url))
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
        return JsonReply(status, loose_json(data))
