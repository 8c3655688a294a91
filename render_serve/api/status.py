"""Routes that describe the process: health, identity and models."""

import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version

from fastapi import APIRouter, Response

from render_serve.api.bodies import json_response
from render_serve.api.metrics import exposition
from render_serve.api.service import Service
from render_serve.pipeline.model import ModelIdentity, ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import Health


def _describe(model: ModelIdentity) -> Json:
    facts: Json = {"model": model.names[0], "model_names": list(model.names)}
    if isinstance(model, ServedModel):
        facts["tool_call_parser"] = model.replies.tool_call_parser
        facts["reasoning_parser"] = model.replies.reasoning_parser
        facts["parser_faults"] = list(model.replies.faults)
    return facts


def status_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["status"])
    started, release = int(time.time()), version("render-serve")
    engine = service.engine

    def health() -> Health:
        return Health(alive=True, ready=True) if engine is None else engine.health()

    def verdict(good: bool, detail: str) -> Response:
        if good:
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable", "detail": detail}, 503, {"retry-after": "1"})

    @routes.head("/health", include_in_schema=False)  # As `wget --spider` and uptime checks ask.
    @routes.get("/health")
    async def liveness() -> Response:
        """503 when the process should be restarted."""
        state = health()
        return verdict(state.alive, state.detail)

    @routes.head("/ready", include_in_schema=False)
    @routes.get("/ready")
    async def readiness() -> Response:
        """503 when the process should get no traffic."""
        state = health()
        return verdict(state.alive and state.ready, state.detail)

    @routes.get("/server_info")
    async def server_info(model: str | None = None) -> Response:
        """The role, the base models, and the render fingerprint of the first or of `model`."""
        bases, base = service.catalog.bases, service.find(model).base
        chosen = next(each for each in bases if each.names[0] == base)
        info = {
            "role": service.role,
            "version": release,
            **_describe(chosen),
            "render_fingerprint": chosen.manifest.to_json(),
            "models": [
                {
                    **_describe(each),
                    "source": each.manifest.info.get("model"),
                    "fingerprint": each.manifest.digest,
                }
                for each in bases
            ],
        }
        return json_response({**info, **(engine.describe() if engine else {})})

    def cards(models: Iterable[tuple[str, ModelIdentity]]) -> Iterator[Json]:
        # A worker's KV cache may hold less than the model's context.
        held = engine.describe().get("engine", {}).get("max_model_len") if engine else None
        for name, served in models:
            context = served.renderer.max_model_len if isinstance(served, ServedModel) else None
            yield {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "render-serve",
                **({"root": served.root} if served.root else {}),
                "parent": served.parent,
                "max_model_len": min(filter(None, (context, held)), default=None),
            }

    @routes.get("/v1/models")
    async def models() -> Response:
        named = ((name, served) for served in service.models for name in served.names)
        return json_response({"object": "list", "data": list(cards(named))})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """One served model. Its name may hold slashes."""
        if not name:
            return await models()
        if service.catalog.get(name) is None and service.refresh_models:
            await service.refresh_models()
        served = service.catalog.get(name) or service.catalog.refuse(name)
        return json_response(next(cards([(name, served)])))

    @routes.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(exposition(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return routes
