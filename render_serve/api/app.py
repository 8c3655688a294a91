"""Assembles a process's ASGI application."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from render_serve.api.bodies import error_response
from render_serve.api.eager import own_task
from render_serve.api.guard import Guard
from render_serve.api.otel_extra import start_tracing
from render_serve.api.routes.registry import DirectDispatch, dialect_routes
from render_serve.api.service import Service
from render_serve.api.status import status_routes
from render_serve.api.ui.routes import ui_routes
from render_serve.protocol.errors import ServeError


class App(FastAPI):
    """Our layers come before FastAPI's own, which the dialects' routes never enter."""

    serve_http: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.serve_http if scope["type"] == "http" else self.inner)(scope, receive, send)

    async def inner(self, scope: Scope, receive: Receive, send: Send) -> None:
        await own_task()
        await super().__call__(scope, receive, send)


def create_app(service: Service, extra_routes: Sequence[APIRouter] = ()) -> App:
    """The application's lifespan starts and stops the service's engine, and ends its tracing."""
    tracing = start_tracing(service.options, service.role)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as cleanup:
            if tracing is not None:
                cleanup.callback(tracing.close)
            if service.engine is not None:
                await service.engine.start()
                cleanup.push_async_callback(service.engine.stop)
            yield

    # FastAPI's two documentation pages load scripts from a CDN.
    app = App(
        title="render-serve",
        version=version("render-serve"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    direct = dialect_routes(service)
    calls_out = service.engine is not None or service.render_pool is not None
    dispatch = DirectDispatch(app.inner, direct, needs_task=calls_out)
    app.serve_http = Guard(dispatch.handle, service.options, tracing).handle

    @app.exception_handler(Exception)
    async def leave_to_guard(_: Request, cause: Exception) -> Response:
        raise cause  # Without a handler, Starlette would first answer in plain text.

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, cause: HTTPException) -> Response:
        path = request.scope["path"]
        error = ServeError(
            f"this {service.role} does not serve {request.method} {path}; "
            "/openapi.json lists its routes"
        )
        error.status = cause.status_code
        response = error_response(path, error)
        response.headers.update(cause.headers or {})
        return response

    for routes in (direct, *extra_routes, status_routes(service), ui_routes(service)):
        app.include_router(routes)
    return app
