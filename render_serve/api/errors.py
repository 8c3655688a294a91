"""Writes an error in the shape of the dialect that was called."""

from starlette.responses import Response

from render_serve.api.bodies import json_response
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import ServeError, Unavailable

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {**_ANTHROPIC_TYPES, 409: "fingerprint_mismatch"}


def error_body(path: str, error: ServeError) -> Json:
    status = error.status
    # A message may quote the caller's text, which may hold half a surrogate pair.
    message = _printable(error.message)
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = error.param and _printable(error.param)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(path: str, error: ServeError) -> Response:
    headers = {} if error.retry_after_s is None else {"retry-after": str(error.retry_after_s)}
    if error.forbids_retry:
        headers["x-should-retry"] = "false"  # Or OpenAI's and Anthropic's SDKs resend on 5xx.
    return json_response(error_body(path, error), error.status, headers)


def drain_ended() -> Unavailable:
    """For a request that the server cancelled, which it does only when its drain ends."""
    return Unavailable("the server stopped before the request ended (--drain-timeout)")


def _printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
