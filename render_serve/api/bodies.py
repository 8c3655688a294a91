"""Reads request bodies and writes JSON replies."""

import asyncio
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
from render_serve.api.options import ServerOptions
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import LimitError, RenderError

# Not orjson, which turns an integer past 64 bits into a float and so changes a tool's schema.
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode

# Parsing is one call that holds the GIL. Pauses around it keep others from waiting for more.
_LARGE_BYTES = 2 << 20
_BREATH_SECONDS = 0.002

# Escaped backslashes and whole pairs match too, so that they are stepped over.
_SURROGATES = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


class Body(NamedTuple):
    raw: bytes  # Clean UTF-8 JSON, fit to pass on.
    json: Json
    warnings: tuple[Notice, ...] = ()


async def read_body(request: Request, options: ServerOptions) -> Body:
    """The JSON object that was sent, whatever the content type says. Enforces size and depth."""
    raw = await _receive(request, options.max_body_size)
    if is_large := len(raw) > _LARGE_BYTES:
        await asyncio.sleep(_BREATH_SECONDS)
    started = time.perf_counter()
    body = parse_body(raw, options.max_json_depth)
    PARSE_SECONDS.observe(time.perf_counter() - started)
    if is_large:
        await asyncio.sleep(_BREATH_SECONDS)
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
            value = _decode(raw)
        except (msgspec.DecodeError, UnicodeError):
            raw, warnings = _mend(raw)
            value = _decode(raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f"is not valid JSON: {error}" if raw.strip() else "is empty: send a JSON object"
        raise RenderError(f"the body {cause}") from error
    except RecursionError:
        raise _too_deep(max_depth) from None
    if not isinstance(value, dict):
        raise RenderError("the body must be a JSON object")
    _check_depth(value, max_depth)
    return Body(raw, value, warnings)


def _mend(raw: bytes) -> tuple[bytes, tuple[Notice, ...]]:
    """Undoes what real clients do to JSON: a BOM, UTF-16, and an emoji cut in half."""
    raw = raw.decode(json.detect_encoding(raw)).encode()
    mended = _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], raw)
    if mended == raw:
        return raw, ()
    return mended, (Notice("lone_surrogate", "Lone UTF-16 surrogates were replaced by U+FFFD."),)


def _check_depth(value: Json, limit: int) -> None:
    # The collector lists a whole level's children in C, far faster than a walk in Python.
    level = [value]
    for _ in range(limit):
        level = gc.get_referents(*level)
        if not level:
            return
    if any(isinstance(item, dict | list) for item in level):
        raise _too_deep(limit)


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
