"""The router's own route: what it knows of each worker."""

from collections.abc import Callable

from fastapi import APIRouter, Response

from render_serve.api.bodies import json_response
from render_serve.protocol.conversation import Json
from render_serve.router.pool.worker import Worker


def router_routes(report: Callable[[], Json]) -> APIRouter:
    routes = APIRouter(tags=["status"])

    @routes.get("/workers")
    async def workers() -> Response:
        """Each worker's state, grade, load and hit rate, and why it does not match."""
        return json_response(report())

    return routes


def describe_worker(worker: Worker, own_digest: str) -> Json:
    profile, hits = worker.known.profile if worker.known else None, worker.hits
    digests = profile.digests if profile and not profile.features else ()
    return {
        "url": worker.url,
        "engine": worker.known and worker.known.backend.name,
        "adapters": sorted(profile.adapters) if profile else [],
        "role": worker.target.role,
        "state": worker.state.value,
        "detail": worker.detail,
        "grade": profile and profile.grade.value,
        "digest": own_digest if own_digest in digests else next(iter(digests), None),
        "features": {f.value: good for f, good in profile.features.items()} if profile else {},
        "habits": {f.value: habit for f, habit in profile.habits.items()} if profile else {},
        "explanation": profile.explanation if profile else "",
        "max_model_len": profile and profile.max_model_len,
        "load": {
            "requests": worker.requests,
            "prefill_tokens": worker.prefill_tokens,
            "other_requests": worker.other_requests,
        },
        "cache": {
            "source": "events" if worker.cache.from_events else "predicted",
            "blocks": len(worker.cache.hashes),
            "hit_rate": hits.cached / hits.reported if hits.reported else None,
            "predicted_hit_rate": hits.predicted / hits.routed if hits.routed else None,
        },
        "forwards": {mode: worker.forwards[mode] for mode in ("tokens", "text")},
    }
