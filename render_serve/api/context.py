"""The identity of the request being served, for logs and for calls to workers."""

from contextvars import ContextVar

# Set for each request. The values are checked, so they are safe in headers and log lines.
# Keys: x-request-id always; traceparent and tracestate if the caller sent them.
trace_headers: ContextVar[dict[str, str]] = ContextVar("trace_headers")


def current_trace() -> dict[str, str]:
    return trace_headers.get({})
