"""Assembles a process's ASGI application."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request, Response

from render_serve.api.errors import error_response
from render_serve.api.routes.table import dialect_routes
from render_serve.api.service import Service
from render_serve.api.status import status_routes
from render_serve.protocol.errors import ServeError


def create_app(service: Service, extra_routes: Sequence[APIRouter] = ()) -> FastAPI:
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

    app = FastAPI(title="render-serve", lifespan=lifespan)

    @app.exception_handler(ServeError)
    async def refuse(request: Request, error: ServeError) -> Response:
        return error_response(request.scope["path"], error)

    for routes in (*dialect_routes(service), *extra_routes, status_routes(service)):
        app.include_router(routes)
    return app
