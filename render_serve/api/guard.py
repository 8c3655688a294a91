"""What surrounds every request: its ID, the key check, the cap on load, a metric and a log line."""

import asyncio
import functools
import logging
import time

from prometheus_client import Histogram
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from render_serve.api.auth import HEALTH_PATHS, Keys
from render_serve.api.context import read_trace, trace_headers
from render_serve.api.errors import drain_ended, error_response
from render_serve.api.known_fields import known_part
from render_serve.api.metrics import IN_FLIGHT, REQUEST_SECONDS
from render_serve.api.options import ServerOptions
from render_serve.protocol.errors import Overloaded, ServeError
from render_serve.protocol.worker import LOAD_PATH

logger = logging.getLogger(__name__)

# Whoever watches a full server must still be able to see it. These read no body and wait for
# nothing, so they do not pile up. A worker's cache snapshot is costly, and is not among them.
_UNCAPPED = HEALTH_PATHS | {
    LOAD_PATH,
    "/metrics",
    "/server_info",
    "/workers",
    "/v1/models",
    "/",
    "/ui",
}
_UNCAPPED_FOLDERS = ("/v1/models/", "/ui/")
_CLIENT_LEFT = 499


@functools.cache
def _histogram(route: str, status: int) -> Histogram:
    return REQUEST_SECONDS.labels(route, status)


def _reportable(cause: BaseException, request_id: str) -> ServeError:
    if isinstance(cause, ServeError):
        return cause
    if isinstance(cause, asyncio.CancelledError):
        return drain_ended()
    logger.error("the request failed", exc_info=cause)
    return ServeError(f"internal error in request {request_id}")


class Guard:
    """Plain ASGI middleware, which costs microseconds and does not buffer streams."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._options = options
        self._keys = Keys(options.api_key, options.admin_key)
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, path, headers = time.perf_counter(), scope["path"], dict(scope["headers"])
        trace = read_trace(headers)
        trace_headers.set(trace)
        status, param = 0, None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                kept = [item for item in message["headers"] if item[0] != b"x-request-id"]
                message["headers"] = [*kept, (b"x-request-id", trace["x-request-id"].encode())]
            await send(message)

        try:
            self._keys.check(path, headers)
            await self._admit(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as cause:  # noqa: BLE001
            error = _reportable(cause, trace["x-request-id"])
            param = error.param
            # Once a reply has begun, returning unfinished makes the server drop the connection.
            if not status:
                await error_response(path, error)(scope, receive, send_with_id)
        finally:
            self._record(scope, status or _CLIENT_LEFT, param, time.perf_counter() - started)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _UNCAPPED or scope["path"].startswith(_UNCAPPED_FOLDERS):
            await self._app(scope, receive, send)
            return
        if self._in_flight >= (limit := self._options.max_requests):
            raise Overloaded(f"{limit} requests are in flight already (--max-requests)")
        self._in_flight += 1
        IN_FLIGHT.set(self._in_flight)
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= 1
            IN_FLIGHT.set(self._in_flight)

    def _record(self, scope: Scope, status: int, param: str | None, seconds: float) -> None:
        # The route's pattern, never the path: callers must not be able to invent labels.
        route = scope["route"].path_format if "route" in scope else "other"
        _histogram(route, status).observe(seconds)
        failed = status >= 400 and scope["path"] not in HEALTH_PATHS
        if failed or self._options.access_log:
            # An error's message may quote the prompt, and its `param` the keys of a schema.
            fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
            fields["ms"] = round(seconds * 1000, 2)
            if param and (known := known_part(param)):
                fields["param"] = known
            logger.info("request", extra={"fields": fields})
