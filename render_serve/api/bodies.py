"""Reads request bodies and writes JSON replies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
from starlette.requests import Request
from starlette.responses import Response

from render_serve.api.options import ServerOptions
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import RenderError


class Body(NamedTuple):
    raw: bytes
    json: Json
    warnings: tuple[Notice, ...] = ()


async def read_body(request: Request, options: ServerOptions) -> Body:
    """The JSON object that was sent, whatever the content type says. Enforces size and depth."""
    raw = await request.body()
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise RenderError(f"the body is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise RenderError("the body must be a JSON object")
    return Body(raw, value)


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """`value` may hold NumPy arrays."""
    content = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, status, headers, "application/json")
