"""What surrounds every request: its ID, the key check, the cap on load, and its records."""

import asyncio
import hashlib
import hmac
import logging
import re
from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias, get_args, get_origin

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from render_serve.api.bodies import drain_ended, error_response
from render_serve.api.exchange import Exchange
from render_serve.api.logs import current_trace, read_trace, trace_headers
from render_serve.api.metrics import STREAM_ERRORS, observe_request, set_in_flight
from render_serve.api.server_options import ServerOptions
from render_serve.api.timeline import Timeline, milliseconds, request_timeline
from render_serve.dialects.registry import DIALECTS
from render_serve.dialects.tokens import schema as token_bodies
from render_serve.protocol.errors import Forbidden, Overloaded, ServeError, Unauthorized
from render_serve.protocol.worker import LOAD_PATH, TRUNCATE_PATH

if TYPE_CHECKING:
    from render_serve.api.tracing import Spans, Tracing

HEALTH_PATHS = frozenset({"/health", "/ready"})
_TO_INSPECTOR = frozenset({"/", "/ui"})  # A GET of these only redirects.
_ADMIN_PREFIXES = ("/_resource_governor/", TRUNCATE_PATH)
_Tree: TypeAlias = dict[str, "_Tree"]

_STEP = re.compile(r"\.(\w+)|\[[0-9]{1,7}\]")
_ITEM = "[]"


def _digest(key: bytes) -> bytes:
    # Digests have one length, so a comparison does not reveal the key's.
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, api_key: str | None, admin_key: str | None) -> None:
        self._api = None if api_key is None else _digest(api_key.encode())
        self._admin = None if admin_key is None else _digest(admin_key.encode())

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        needs_admin = self._admin is not None and path.startswith(_ADMIN_PREFIXES)
        is_page = path.startswith("/ui/") or (method == "GET" and path in _TO_INSPECTOR)
        is_open = self._api is None or path in HEALTH_PATHS or is_page
        if is_open and not needs_admin:
            return
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = [_digest(headers.get(b"x-api-key", b""))]
        if scheme.lower() == b"bearer":
            offered.append(_digest(bearer.strip()))
        if _holds(offered, self._admin):
            return
        if self._api is not None and not _holds(offered, self._api):
            raise Unauthorized("send a valid key, as a Bearer token or in x-api-key")
        if needs_admin:
            raise Forbidden("cache control needs the admin key (--admin-key)")


def _holds(offered: list[bytes], key: bytes | None) -> bool:
    return key is not None and any(hmac.compare_digest(digest, key) for digest in offered)


def _grow(tree: _Tree, kind: Any) -> None:
    """Adds the fields of a type. An object whose keys the caller chooses has none."""
    if get_origin(kind) is list:
        _grow(tree.setdefault(_ITEM, {}), get_args(kind)[0])
    elif get_origin(kind) is not None:
        for member in get_args(kind):
            _grow(tree, member)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            _grow(tree.setdefault(field.alias or name, {}), field.annotation)


_FIELDS: _Tree = {"input_tokens": {}}  # vLLM's name for the prompt, in errors about its length.
for _body in (*(dialect.schema for dialect in DIALECTS.values()), *vars(token_bodies).values()):
    _grow(_FIELDS, _body)


def known_part(param: str) -> str:
    """`tools[0].function.parameters.properties.x` gives `tools[0].function.parameters`."""
    path, tree, end = f".{param}", _FIELDS, 0
    while (step := _STEP.match(path, end)) and (name := step[1] or _ITEM) in tree:
        tree, end = tree[name], step.end()
    return path[1:end]


logger = logging.getLogger(__name__)

# Whoever watches a full server must still be able to see it. These read no body and wait for
# no queue, so they do not pile up. A worker's cache snapshot is costly, and is not among them.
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
# Routers, Kubernetes and Prometheus call these all the time, which would bury the access log.
_POLLED = HEALTH_PATHS | {LOAD_PATH, "/metrics"}
_CLIENT_LEFT = 499


def _reportable(cause: BaseException, request_id: str) -> ServeError:
    if isinstance(cause, ServeError):
        return cause
    if isinstance(cause, asyncio.CancelledError):
        return drain_ended()
    logger.error("the request failed", exc_info=cause)
    return ServeError(f"internal error in request {request_id}")


class _Stamp:
    """Under another ASGI server, does what an `Exchange` does with `request_id` and `status`."""

    status = 0
    request_id = b""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            kept = [item for item in message["headers"] if item[0] != b"x-request-id"]
            message["headers"] = [*kept, (b"x-request-id", self.request_id)]
        await self._send(message)


class Guard:
    """Plain ASGI middleware for HTTP, which costs microseconds and does not buffer streams."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, tracing: "Tracing | None" = None
    ) -> None:
        self._app = app
        self._tracing = tracing
        self._options = options
        is_open = options.api_key is None and options.admin_key is None
        self._keys = None if is_open else Keys(options.api_key, options.admin_key)
        self._in_flight = 0

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeline, path, headers = Timeline(), scope["path"], dict(scope["headers"])
        request_timeline.set(timeline)
        trace = read_trace(headers)
        trace_headers.set(trace)
        spans = None
        if self._tracing is not None and scope["method"] == "POST":  # Not checks and scrapes.
            spans = self._tracing.open(timeline, trace)
        reply = Exchange.of(receive) or _Stamp(send)
        reply.request_id = trace["x-request-id"].encode()
        param, is_counted = None, False
        try:
            if self._keys is not None:
                self._keys.check(scope["method"], path, headers)
            if not (path in _UNCAPPED or path.startswith(_UNCAPPED_FOLDERS)):
                if self._in_flight >= (limit := self._options.max_requests):
                    raise Overloaded(f"{limit} requests are in flight already (--max-requests)")
                self._in_flight += 1
                is_counted = True
                set_in_flight(self._in_flight)
            await self._app(scope, receive, reply.send)
        except ClientDisconnect:
            timeline.client_left = True
        except (Exception, asyncio.CancelledError) as cause:  # noqa: BLE001
            error = _reportable(cause, trace["x-request-id"])
            param = error.param
            timeline.fail(cause if isinstance(cause, Exception) else error)
            # Once a reply has begun, returning unfinished makes the server drop the connection.
            if not reply.status:
                await error_response(path, error)(scope, receive, reply.send)
        finally:
            if is_counted:
                self._in_flight -= 1
                set_in_flight(self._in_flight)
            timeline.end = perf_counter()
            self._record(scope, reply.status or _CLIENT_LEFT, param, timeline, spans)

    def _record(
        self,
        scope: Scope,
        status: int,
        param: str | None,
        timeline: Timeline,
        spans: "Spans | None",
    ) -> None:
        # The route's pattern, never the path: callers must not be able to invent labels.
        route, path = scope["route"].path_format if "route" in scope else None, scope["path"]
        observe_request(route or "other", status, seconds := timeline.end - timeline.start)
        if status < 400 and timeline.error_status:
            STREAM_ERRORS.labels(timeline.error_status).inc()
        outcome = max(status, timeline.error_status)
        failed = outcome >= 400 and path not in HEALTH_PATHS
        is_logged, is_traced = failed or self._options.access_log, spans and spans.are_sampled
        if not (is_logged or is_traced):
            return
        # An error's message may quote the prompt, and its `param` the keys of a schema.
        fields = {"method": scope["method"], "path": path[:200], "status": status}
        fields["ms"] = milliseconds(seconds)
        if param and (known := known_part(param)):
            fields["param"] = known
        fields |= timeline.summary()
        if failed:
            level = logging.WARNING if outcome >= 500 else logging.INFO
        else:
            by_inspector = path in _UNCAPPED and (b"x-render-poll", b"1") in scope["headers"]
            level = logging.DEBUG if by_inspector or path in _POLLED else logging.INFO
        if is_logged:
            logger.log(level, "request", extra={"fields": fields})
        if spans and is_traced:
            spans.end(timeline, route, fields | {"request_id": current_trace()["x-request-id"]})
