"""Which routes a process gets. FastAPI documents them, but does not dispatch them.

Its routing and dependency handling take about as long as rendering a short chat does.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from render_serve.api.eager import own_task
from render_serve.api.routes import generate, render
from render_serve.api.service import Service
from render_serve.dialects.registry import (
    CHAT,
    COMPLETIONS,
    DIALECTS,
    FREE_CACHE_PATH,
    MESSAGES,
    TOKENIZE_PATH,
)
from render_serve.dialects.tokens import schema
from render_serve.dialects.tokens.reader import GENERATE_PATH

_ERRORS = {"description": "An error, in the shape of the dialect that was called."}
_DERENDERED = ((CHAT, schema.ChatDerenderRequest), (COMPLETIONS, schema.CompletionDerenderRequest))


class DirectRoute(APIRoute):
    """A POST whose endpoint takes the request alone. Its declared signature only feeds OpenAPI."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


class DirectDispatch:
    """ASGI middleware that finds a `DirectRoute` by its path, and leaves the rest to the app."""

    def __init__(self, app: ASGIApp, routes: APIRouter, *, needs_task: bool) -> None:
        self._app = app
        self._needs_task = needs_task
        self._routes = {
            route.path: route for route in routes.routes if isinstance(route, DirectRoute)
        }

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"]) if scope["method"] == "POST" else None
        if route is None:
            await self._app(scope, receive, send)
            return
        scope["route"] = route
        if self._needs_task:
            await own_task()
        response = await route.endpoint(Request(scope, receive))
        await response(scope, receive, send)


def dialect_routes(service: Service) -> APIRouter:
    routes, engine = APIRouter(route_class=DirectRoute), service.engine

    def add(path: str, summary: str, body: Any, *handler: Any, reply: Any = None) -> None:
        """`handler` is a function, and the arguments that it takes between service and request."""
        handle: partial[Awaitable[Response]] = partial(handler[0], service, *handler[1:])

        def endpoint(request: Request) -> Awaitable[Response]:
            return handle(request)

        parameter = inspect.Parameter("body", inspect.Parameter.KEYWORD_ONLY, annotation=body)
        endpoint.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
        name = path.strip("/_").replace("/", "_")
        post = routes.post(
            path,
            summary=summary,
            operation_id=name,
            response_model=reply,
            responses={"default": _ERRORS},
        )
        post(endpoint)

    if engine is not None:
        summary = "Generate from token IDs"
        add(GENERATE_PATH, summary, schema.GenerateRequest, generate.generate_from_ids, engine)
    if not service.has_tokenizer:
        return routes
    for path, dialect in DIALECTS.items():
        if engine is not None:
            summary = f"Answer a {dialect.name} request"
            add(path, summary, dialect.schema, generate.generate, engine, dialect)
        summary = f"Render a {dialect.name} request to token IDs"
        reply = list[schema.RenderReply] if dialect is COMPLETIONS else schema.RenderReply
        add(f"{path}/render", summary, dialect.schema, render.render, dialect, reply=reply)
    summary = "Count the tokens of a messages request"
    add(f"{MESSAGES.path}/count_tokens", summary, MESSAGES.schema, render.count_tokens)
    add(TOKENIZE_PATH, "Tokenize", schema.TokenizeRequest, render.tokenize)
    add("/detokenize", "Detokenize", schema.DetokenizeRequest, render.detokenize)
    summary = "Turn generated token IDs into a reply"
    for dialect, body in _DERENDERED:
        add(f"{dialect.path}/derender", summary, body, render.derender, dialect is CHAT)
    if engine is not None:
        summary = "Free the cached blocks of a conversation past the part to retain"
        add(FREE_CACHE_PATH, summary, schema.TruncateRequest, render.free_cache, engine)
    return routes
