"""Reads request bodies and writes JSON replies."""

import gc
import json
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from render_serve.api.metrics import PARSE_SECONDS
from render_serve.api.offload import client, offload
from render_serve.api.options import ServerOptions
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import budget

# Not orjson, which turns an integer past 64 bits into a float and so changes a tool's schema.
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode

# A larger body is priced before it is parsed. A smaller one is priced by its number of values,
# which the depth check has at no cost, each at a rate between an object's and a number's.
_LARGE_BYTES = 1 << 20
_ANY_VALUE_BYTES = 256
_BODY = "the arrays, objects and values of the body"

# Escaped backslashes and whole pairs match too, so that they are stepped over.
_SURROGATES = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


class Body(NamedTuple):
    raw: bytes  # Clean UTF-8 JSON, fit to pass on.
    json: Json
    warnings: tuple[Notice, ...] = ()


async def read_body(request: Request, options: ServerOptions) -> Body:
    """The JSON object that was sent, whatever the content type says. Opens the request's budget."""
    raw = await _receive(request, options.max_body_size)
    budget.current.set(budget.RequestBudget(options.request_memory, len(raw)))
    client.set(request.receive)
    started = time.perf_counter()
    if len(raw) > _LARGE_BYTES:
        body = await offload(lambda: parse_body(raw, options.max_json_depth), is_slow=True)
    else:
        body = parse_body(raw, options.max_json_depth)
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


def parse_body(raw: bytes, max_depth: int) -> Body:
    warnings: tuple[Notice, ...] = ()
    try:
        try:
            value, cost = _parse(raw)
        except (msgspec.DecodeError, UnicodeError):
            raw, warnings = _mend(raw)
            value, cost = _parse(raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f"is not valid JSON: {error}" if raw.strip() else "is empty: send a JSON object"
        raise RenderError(f"the body {cause}") from error
    except RecursionError:
        raise _too_deep(max_depth) from None
    if not isinstance(value, dict):
        raise RenderError("the body must be a JSON object")
    values = _check_depth(value, max_depth)
    budget.spend(cost or 2 * len(raw) + values * _ANY_VALUE_BYTES, _BODY)
    return Body(raw, value, warnings)


def _parse(raw: bytes) -> tuple[Any, int | None]:
    """The value, and what it takes if that had to be known first."""
    cost = None
    if len(raw) > _LARGE_BYTES:
        budget.require(cost := len(raw) + budget.json_cost(raw), _BODY)
    return _decode(raw), cost


def _mend(raw: bytes) -> tuple[bytes, tuple[Notice, ...]]:
    """Undoes what real clients do to JSON: a BOM, UTF-16, and an emoji cut in half."""
    budget.require(6 * len(raw) + raw.count(b"\\") * budget.VALUE_BYTES, "a body that needs repair")
    raw = raw.decode(json.detect_encoding(raw)).encode()
    mended = _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], raw)
    if mended == raw:
        return raw, ()
    return mended, (Notice("lone_surrogate", "Lone UTF-16 surrogates were replaced by U+FFFD."),)


def _check_depth(value: Json, limit: int) -> int:
    """Returns the number of values."""
    # The collector lists a whole level's children in C, far faster than a walk in Python.
    level, values = [value], 0
    for _ in range(limit):
        level = gc.get_referents(*level)
        if not level:
            return values
        values += len(level)
    if any(isinstance(item, dict | list) for item in level):
        raise _too_deep(limit)
    return values


def _too_deep(limit: int) -> LimitError:
    return LimitError(f"the body is nested more than {limit} levels deep (--max-json-depth)")


def json_bytes(value: Any) -> bytes:
    """`value` may hold NumPy arrays, and anything that `parse_body` returns."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        return _encode(value)


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_bytes(value), status, headers, "application/json")
