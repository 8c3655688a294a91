"""Which dialect routes a process gets."""

from functools import partial

from fastapi import APIRouter, Request, Response

from render_serve.api.routes import generating, rendering
from render_serve.api.routes.intake import Intake, service_rules
from render_serve.api.service import Service
from render_serve.render.dialects.generate import GENERATE_PATH
from render_serve.render.dialects.table import DIALECTS


def dialect_routes(service: Service) -> list[APIRouter]:
    routes = APIRouter()
    engine, rules = service.engine, service_rules(service)

    def add(path: str, handler: "partial[object]") -> None:
        async def endpoint(request: Request) -> Response:
            return await handler(request)  # type: ignore

        routes.post(path)(endpoint)

    if service.text is not None:
        intake = Intake(service, service.text, rules)
        for path, dialect in DIALECTS.items():
            add(f"{path}/render", partial(rendering.render, intake, dialect))
            if engine is not None:
                add(path, partial(generating.generate, intake, engine, dialect))
    if engine is not None:
        add(GENERATE_PATH, partial(generating.generate_from_ids, service, engine, rules))
    return [routes]
