"""Reads request bodies, and writes JSON replies and errors."""

import time
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from render_serve.api.metrics import PARSE_SECONDS
from render_serve.api.offload import client, offload
from render_serve.api.server_options import ServerOptions
from render_serve.dialects.registry import error_body
from render_serve.dialects.writing import json_bytes
from render_serve.pipeline.body import LARGE_BYTES, Body, parse_body
from render_serve.pipeline.known_bodies import Recall
from render_serve.protocol.errors import LimitError, RenderError, ServeError, Unavailable
from render_serve.render import budget


async def read_body(request: Request, options: ServerOptions, recall: Recall | None = None) -> Body:
    return await parse_received(await receive_body(request, options), options, recall)


async def receive_body(request: Request, options: ServerOptions) -> bytes:
    raw = await _receive(request, options.max_body_size)
    client.set(request.receive)
    return raw


async def parse_received(raw: bytes, options: ServerOptions, recall: Recall | None) -> Body:
    """The JSON object that was sent, whatever the content type says. Opens the request's budget."""
    budget.current.set(budget.RequestBudget(options.request_memory, len(raw)))
    started = time.perf_counter()
    if len(raw) > LARGE_BYTES:
        body = await offload(lambda: parse_body(raw, options.max_json_depth, recall), is_slow=True)
    else:
        body = parse_body(raw, options.max_json_depth, recall)
    PARSE_SECONDS.observe(time.perf_counter() - started)
    return body


async def _receive(request: Request, limit: int) -> bytes:
    size = 0
    for name, value in request.scope["headers"]:
        if name == b"content-length" and int(value) > limit:
            raise _too_large(limit)
        if name == b"content-encoding" and value.lower() != b"identity":
            raise RenderError("compressed bodies are not supported: send no Content-Encoding")
    chunks = []
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(chunks)


def _too_large(limit: int) -> LimitError:
    return LimitError(f"the body is larger than {limit} bytes (--max-body-size)")


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_bytes(value), status, headers, "application/json")


def error_response(path: str, error: ServeError) -> Response:
    headers = {} if error.retry_after_s is None else {"retry-after": str(error.retry_after_s)}
    if error.forbids_retry:
        headers["x-should-retry"] = "false"  # Or OpenAI's and Anthropic's SDKs resend on 5xx.
    return json_response(error_body(path, error), error.status, headers)


def drain_ended() -> Unavailable:
    """For a request that the server cancelled, which it does only when its drain ends."""
    return Unavailable("the server stopped before the request ended (--drain-timeout)")
