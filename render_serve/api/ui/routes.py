"""Serves the inspector. Its files need no key; `/inspect`, which renders, does."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from render_serve.api.bodies import json_response
from render_serve.api.offload import offload
from render_serve.api.routes.intake import Intake, all_warnings, service_rules
from render_serve.api.service import Service
from render_serve.api.ui.pieces import token_kinds, token_pieces
from render_serve.protocol.errors import NotFound, RenderError
from render_serve.render import budget
from render_serve.render.dialects.table import DIALECTS
from render_serve.render.dialects.writers.base import write_warnings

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
    if service.text is None:
        return routes
    intake, renderer = Intake(service, service.text, service_rules(service)), service.text.renderer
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
    async def inspect(route: str, request: Request) -> Response:
        if (dialect := DIALECTS.get(f"/{route}")) is None:
            raise NotFound(f"/inspect is followed by one of {', '.join(DIALECTS)}")
        body, call = await intake.read(request, dialect.read)
        if len(call.prompts) > 1:
            raise RenderError("the inspector shows one prompt at a time", param="prompt")
        (rendered,) = await intake.render(request, dialect.path, body, call, check_length=False)
        budget.spend(len(rendered.ids) * 2 * budget.VALUE_BYTES, "the text of each token")

        def describe() -> Response:
            reply = {
                "token_ids": rendered.ids,
                "pieces": token_pieces(renderer, rendered.token_ids),
                "kinds": token_kinds(renderer, rendered.token_ids),
                "text": rendered.text,
                "warnings": write_warnings(all_warnings(body, call, rendered)),
                "fingerprint": rendered.fingerprint,
                "date": rendered.date.isoformat(),
                "cache_salt": call.prompts[0].cache_salt,
                "max_model_len": renderer.max_model_len,
            }
            return json_response(reply)

        return await offload(describe, is_slow=True)

    return routes
