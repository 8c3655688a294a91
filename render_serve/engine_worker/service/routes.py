"""The routes that only a worker has. Routers call them."""

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from render_serve.api.bodies import json_response, read_body
from render_serve.api.server_options import ServerOptions
from render_serve.dialects.fields import Fields, decode_ids, quoted
from render_serve.engine_worker.service.worker import Worker
from render_serve.protocol.errors import NotFound, refuse
from render_serve.protocol.images import ImageFile, ImageSpan
from render_serve.protocol.worker import LOAD_PATH, SNAPSHOT_PATH, TRUNCATE_PATH

_TRUNCATE_SCHEMA = {
    "type": "object",
    "properties": {
        "token_ids_b64": {"type": "string", "examples": ["AQAAAAIAAAA="]},
        "keep": {"type": "integer", "minimum": 0},
        "cache_salt": {"type": ["string", "null"]},
        "adapter": {"type": ["string", "null"], "examples": [None]},
        "images": {"type": "array", "description": "[start, end, digest] for each, in order."},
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
        body = Fields((await read_body(request, options)).json)
        if (keep := body.integer("keep", 0)) is None:
            refuse("keep", "is required")
        ids = decode_ids(body.required("token_ids_b64", str))
        images = _spans(body.optional("images", list) or [], len(ids))
        adapter = body.optional("adapter", str)
        if adapter is not None and adapter not in worker.facts.adapters:
            why = f"there is no adapter {quoted(adapter)} here: /v1/models lists them"
            raise NotFound(why, param="adapter")
        await worker.truncate_cache(ids, keep, body.optional("cache_salt", str), adapter, images)
        return json_response({})

    return routes


def _spans(items: list[Any], length: int) -> list[ImageSpan]:
    """With only what block hashes take in."""
    spans: list[ImageSpan] = []
    for index, item in enumerate(items):
        param, free = f"images[{index}]", spans[-1].end if spans else 0
        match item:
            case [int(start), int(end), str(digest)] if (
                free <= start < end <= length and len(digest) == 64 and digest.isascii()
            ):
                spans.append(ImageSpan(ImageFile(digest, 0, 0, ""), start, end, 0, (), param))
            case _:
                refuse(param, "must be [start, end, digest], inside the prompt and in order")
    return spans
