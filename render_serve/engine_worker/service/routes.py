"""The routes that only a worker has. Routers call them."""

import asyncio
import base64

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from render_serve.api.bodies import json_response, read_body
from render_serve.api.options import ServerOptions
from render_serve.engine_worker.service.worker import Worker
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.worker import LOAD_PATH, SNAPSHOT_PATH, TRUNCATE_PATH

_TRUNCATE_SCHEMA = {
    "type": "object",
    "properties": {
        "token_ids_b64": {"type": "string", "examples": ["AQAAAAIAAAA="]},
        "keep": {"type": "integer", "minimum": 0},
        "cache_salt": {"type": ["string", "null"]},
    },
    "required": ["token_ids_b64", "keep"],
}
_TRUNCATE_BODY = {"required": True, "content": {"application/json": {"schema": _TRUNCATE_SCHEMA}}}


def worker_routes(worker: Worker, options: ServerOptions) -> APIRouter:
    routes = APIRouter(tags=["worker"])

    @routes.get(LOAD_PATH)
    async def load() -> Response:
        """Running and waiting sequences, and the share of the KV cache that they hold."""
        return json_response(worker.load())

    @routes.get(SNAPSHOT_PATH, response_class=Response)
    async def snapshot() -> Response:
        """The whole prefix cache as KV events, in msgpack. It holds prompt tokens."""
        body = await asyncio.to_thread(msgspec.msgpack.encode, await worker.snapshot())
        return Response(body, media_type="application/msgpack")

    @routes.post(TRUNCATE_PATH, openapi_extra={"requestBody": _TRUNCATE_BODY})
    async def truncate(request: Request) -> Response:
        """Frees the idle blocks of the prompt `token_ids_b64` past its first `keep` tokens."""
        body = (await read_body(request, options)).json
        keep, salt = body.get("keep"), body.get("cache_salt")
        if type(keep) is not int or keep < 0:
            raise RenderError("keep must be a whole number of tokens", param="keep")
        if salt is not None and not isinstance(salt, str):
            raise RenderError("cache_salt must be a string", param="cache_salt")
        await worker.truncate_cache(_token_ids(body.get("token_ids_b64")), keep, salt)
        return json_response({})

    return routes


def _token_ids(text: object) -> TokenIds:
    fault = RenderError(
        "token_ids_b64 must be little-endian 32-bit IDs in base64", param="token_ids_b64"
    )
    if not isinstance(text, str):
        raise fault
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<u4")
    except ValueError:
        raise fault from None
