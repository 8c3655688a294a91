"""Assembles a process's ASGI application."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from render_serve.api.bodies import error_response
from render_serve.api.guard import Guard
from render_serve.api.routes.registry import DirectDispatch, dialect_routes
from render_serve.api.service import Service
from render_serve.api.status import status_routes
from render_serve.api.ui.routes import ui_routes
from render_serve.protocol.errors import ServeError


def create_app(service: Service, extra_routes: Sequence[APIRouter] = ()) -> FastAPI:
    """The application's lifespan starts and stops the service's engine."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if service.engine is None:
            yield
            return
        await service.engine.start()
        try:
            yield
        finally:
            await service.engine.stop()

    # FastAPI's two documentation pages load scripts from a CDN.
    app = FastAPI(
        title="render-serve",
        version=version("render-serve"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    direct = dialect_routes(service)
    app.add_middleware(DirectDispatch, routes=direct)
    app.add_middleware(Guard, options=service.options)  # Added last, so it comes first.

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
