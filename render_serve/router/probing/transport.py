"""The one HTTP exchange that probing needs, and how it can fail.

ProbeError        nothing was learnt about how the server renders; try again later
  Unprobeable     it answers, but has no route that shows its token IDs
Refused           it would not render this one request
  Crashed         it answered with a server error, which may not happen next time
  Unaskable       no route of its would show what it makes of this request
"""

from typing import Any, NamedTuple

import httpx
import orjson

from render_serve.fingerprint.differences import printable
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError

_BUSY = (408, 429, 502, 503, 504)


class ProbeError(SetupError):
    """The message is one line, and names the URL."""


class Unprobeable(ProbeError):
    pass


class Refused(Exception):
    """The message is the server's own, and may quote the request."""


class Crashed(Refused):
    pass


class Unaskable(Refused):
    pass


class Answer(NamedTuple):
    status: int
    value: Any  # None if the body is not JSON.

    @property
    def fields(self) -> Json:
        """The object in a successful reply, or an empty one."""
        return self.value if self.status == 200 and isinstance(self.value, dict) else {}

    @property
    def complaint(self) -> str:
        value = self.value
        for key in ("error", "message", "detail"):
            if isinstance(value, dict) and key in value:
                value = value[key]
        text = printable(" ".join(value.split())[:200]) if isinstance(value, str) else ""
        return f"HTTP {self.status}: {text}" if text else f"HTTP {self.status}"


async def exchange(
    client: httpx.AsyncClient,
    base: str,
    path: str,
    body: Json | None = None,
    headers: dict[str, str] | None = None,
) -> Answer:
    """GET, or POST if there is a body. Raises `ProbeError`."""
    method = "GET" if body is None else "POST"
    try:
        response = await client.request(method, base + path, json=body, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = printable(str(error)) or type(error).__name__
        raise ProbeError(f"cannot reach {base}: {cause}") from error
    except UnicodeEncodeError as error:
        raise Unaskable("the request holds half a surrogate pair") from error
    try:
        answer = Answer(response.status_code, orjson.loads(response.content))
    except orjson.JSONDecodeError:
        answer = Answer(response.status_code, None)
    if answer.status == 401:
        raise ProbeError(f"{base} wants a valid API key (HTTP 401)")
    if answer.status in _BUSY:
        raise ProbeError(f"{base} is busy or not ready (HTTP {answer.status})")
    return answer
