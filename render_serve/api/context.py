"""The identity of the request being served, for logs and for calls to workers."""

import random
import re
from collections.abc import Mapping
from contextvars import ContextVar

_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")
_ids = random.Random()  # Its own generator: a library that seeds the shared one would repeat IDs.

trace_headers: ContextVar[dict[str, str]] = ContextVar("trace_headers")


def read_trace(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """The caller's tracing headers, where they are safe to repeat. Always has `x-request-id`."""
    given = headers.get(b"x-request-id")
    usable = given is not None and _REQUEST_ID.fullmatch(given)
    trace = {"x-request-id": given.decode() if given and usable else _ids.randbytes(16).hex()}
    if (parent := headers.get(b"traceparent")) and _TRACEPARENT.fullmatch(parent):
        trace["traceparent"] = parent.decode()
        if (state := headers.get(b"tracestate")) and _TRACESTATE.fullmatch(state):
            trace["tracestate"] = state.decode()
    return trace


def current_trace() -> dict[str, str]:
    return trace_headers.get({})
