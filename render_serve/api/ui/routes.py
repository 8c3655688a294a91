"""Serves the inspector. Its files need no key; `/inspect`, which renders, does."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from render_serve.api.bodies import json_response, read_body
from render_serve.api.offload import offload
from render_serve.api.service import Service
from render_serve.api.ui.outline import outline
from render_serve.api.ui.pieces import token_kinds, token_pieces
from render_serve.api.ui.recognition import likely_dialects
from render_serve.api.ui.rehearsal import mask_fields, rehearse, route_of
from render_serve.dialects.image_spans import write_image_spans
from render_serve.dialects.registry import CHAT, DIALECTS, error_body
from render_serve.dialects.writing import write_warnings
from render_serve.pipeline.prepare import Prepared, PrepareOptions
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import NotFound, RenderError
from render_serve.render import budget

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
        """`model` is for a body that names none. The status is 200 if there is a prompt to show."""
        if (chosen := DIALECTS.get(f"/{route}")) is None and route != "auto":
            raise NotFound(f"/inspect is followed by /auto or one of {', '.join(DIALECTS)}")
        body = await read_body(request, service.options)
        likely = await offload(lambda: likely_dialects(body.json))
        dialect = chosen or next(iter(likely), CHAT)
        result = await rehearse(service, request, dialect, body, model)
        prepared, refusal = result.prepared, result.refusal
        verdict = {
            "api": dialect.path,
            "likely_apis": [each.path for each in likely],
            "route": route_of(service, dialect),
            "as_text": result.as_text,
            **(error_body(dialect.path, refusal) if refusal else {}),
        }
        if prepared is None:
            assert refusal is not None
            return json_response(verdict, refusal.status)
        try:
            return await offload(
                lambda: json_response(verdict | _describe(prepared, result.options)), is_slow=True
            )
        except RenderError as error:  # The inspector's own limit must not pass for the route's.
            said = f"refuses this request: {refusal}" if refusal else "takes this request"
            why = f"POST {verdict['route']} {said.rstrip('.')}. Its tokens cannot be shown: {error}"
            raise type(error)(why, param=error.param) from None

    return routes


def _describe(prepared: Prepared, options: PrepareOptions) -> Json:
    if len(prepared.rendered) > 1:
        raise RenderError("the inspector shows one prompt at a time", param="prompt")
    (rendered,), renderer = prepared.rendered, prepared.model.renderer
    budget.spend(len(rendered.ids) * 2 * budget.VALUE_BYTES, "the text of each token")
    text = rendered.text
    if text is None and rendered.kept_tokens:
        text = renderer.tokenizer.decode(rendered.token_ids)
    return {
        "model": prepared.model.names[0],
        "token_ids": rendered.ids,
        "pieces": token_pieces(renderer, rendered.token_ids),
        "kinds": token_kinds(renderer, rendered.token_ids),
        "text": text,
        "images": write_image_spans(rendered.images),
        "warnings": write_warnings(prepared.warnings(rendered)),
        "fingerprint": rendered.fingerprint,
        "date": rendered.date.isoformat(),
        "cache_salt": prepared.call.prompts[0].cache_salt,
        "max_model_len": renderer.max_model_len,
        "kept_tokens": rendered.kept_tokens,
        "outline": outline(prepared.body.json, prepared.call),
        **mask_fields(prepared, options),
    }
