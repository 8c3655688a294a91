"""Routes that describe the process: health, identity and models."""

import time
from importlib.metadata import version

from fastapi import APIRouter, Response

from render_serve.api.bodies import json_response
from render_serve.api.metrics import exposition
from render_serve.api.service import Service
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.engine import Health


def status_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["status"])
    started, release = int(time.time()), version("render-serve")
    engine, first = service.engine, service.models[0]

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
    async def server_info() -> Response:
        """The role, the model and the render fingerprint."""
        info: dict[str, object] = {
            "role": service.role,
            "version": release,
            "model": first.names[0],
            "model_names": list(first.names),
            "render_fingerprint": first.manifest.to_json(),
        }
        if isinstance(first, ServedModel):
            info["tool_call_parser"] = first.replies.tool_call_parser
            info["reasoning_parser"] = first.replies.reasoning_parser
            info["parser_faults"] = list(first.replies.faults)
        return json_response({**info, **(engine.describe() if engine else {})})

    def card(name: str) -> dict[str, object]:
        # A worker's KV cache may hold less than the model's context.
        worker = engine.describe().get("engine", {}) if engine else {}
        served = service.find(name)
        context = served.renderer.max_model_len if isinstance(served, ServedModel) else None
        limits = (context, worker.get("max_model_len"))
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "render-serve",
            "max_model_len": min(filter(None, limits), default=None),
        }

    @routes.get("/v1/models")
    async def models() -> Response:
        cards = [card(name) for served in service.models for name in served.names]
        return json_response({"object": "list", "data": cards})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """One served model. Its name may hold slashes."""
        return json_response(card(name)) if name else await models()

    @routes.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(exposition(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return routes
