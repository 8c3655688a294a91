"""Serves the inspector. Its files need no key; `/inspect`, which renders, does."""

import functools
from collections.abc import Sequence
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from render_serve.api.bodies import json_response
from render_serve.api.offload import offload
from render_serve.api.service import Service
from render_serve.dialects.image_spans import write_image_spans
from render_serve.dialects.registry import DIALECTS
from render_serve.dialects.training import write_mask
from render_serve.dialects.writing import write_warnings
from render_serve.protocol.errors import NotFound, RenderError
from render_serve.render import budget
from render_serve.render.renderer import PromptRenderer

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_BROKEN = "\ufffd"
_LONGEST_GROUP = 8


def ui_routes(service: Service) -> APIRouter:
    """Empty for a process that has no tokenizer. These routes are not part of the public API."""
    routes = APIRouter(include_in_schema=False)
    if not service.has_tokenizer:
        return routes

    # Read once, so that no request ever names a file.
    pages = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in (files("render_serve.api.ui") / "static").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }

    @routes.get("/")
    @routes.get("/ui")
    async def front_door() -> Response:
        return RedirectResponse("ui/")  # Relative, to keep a proxy's prefix.

    @routes.get("/ui/{name:path}")
    async def page(name: str) -> Response:
        if (found := pages.get(name or "index.html")) is None:
            raise NotFound("the inspector has no such file")
        return Response(found[0], media_type=found[1], headers=_HEADERS)

    @routes.post("/inspect/{route:path}")
    async def inspect(route: str, request: Request, model: str | None = None) -> Response:
        """`model` is for a body that names none."""
        if (dialect := DIALECTS.get(f"/{route}")) is None:
            raise NotFound(f"/inspect is followed by one of {', '.join(DIALECTS)}")
        read = await service.read_turn(request, dialect.path, "inspect", model)
        prepared = await service.prepare(request, dialect.path, "inspect", read=read)
        if len(prepared.rendered) > 1:
            raise RenderError("the inspector shows one prompt at a time", param="prompt")
        (rendered,), renderer = prepared.rendered, prepared.model.renderer
        budget.spend(len(rendered.ids) * 2 * budget.VALUE_BYTES, "the text of each token")

        def describe() -> Response:
            reply = {
                "model": prepared.model.names[0],
                "token_ids": rendered.ids,
                "pieces": token_pieces(renderer, rendered.token_ids),
                "kinds": token_kinds(renderer, rendered.token_ids),
                "text": rendered.text,
                "images": write_image_spans(rendered.images),
                "warnings": write_warnings(prepared.warnings(rendered)),
                "fingerprint": rendered.fingerprint,
                "date": rendered.date.isoformat(),
                "cache_salt": prepared.call.prompts[0].cache_salt,
                "max_model_len": renderer.max_model_len,
                **write_mask(rendered),
            }
            return json_response(reply)

        return await offload(describe, is_slow=True)

    return routes


def token_pieces(renderer: PromptRenderer, ids: Sequence[int]) -> list[str]:
    """Tokens that split a character are shown together: the first has the text, the rest none."""
    pieces = list(map(functools.cache(renderer.tokenizer.piece), ids))
    for start, piece in enumerate(pieces):
        if not piece.endswith(_BROKEN):
            continue
        for end in range(start + 2, min(start + _LONGEST_GROUP, len(ids)) + 1):
            text = renderer.tokenizer.decode(ids[start:end])
            if _BROKEN not in text:
                pieces[start:end] = [text] + [""] * (end - start - 1)
                break
    return pieces


def token_kinds(renderer: PromptRenderer, ids: Sequence[int]) -> dict[str, str]:
    """By ID, for the added tokens among `ids`: "control" or "added"."""
    added, control = renderer.tokenizer.added_tokens, renderer.control_tokens
    return {
        str(i): "control" if added[i].content in control else "added" for i in added.keys() & ids
    }
