import dataclasses

import httpx
import pytest

from render_serve.api.app import create_app
from render_serve.router.routes import router_routes
from tests.support.scripted_engine import make_service


@pytest.fixture
def front(fleet, smol):
    async def front(*workers, max_requests=100, **options):
        router = await fleet.route(*workers, **options)
        service = make_service(
            smol, router, role="router", api_key="callers", max_requests=max_requests
        )
        service = dataclasses.replace(
            service,
            models=router.models,
            refresh_models=router.refresh_models,
            memory=router.memory,
            recorder=router.recorder,
        )
        transport = httpx.ASGITransport(create_app(service, [router_routes(router.report)]))
        headers = {"authorization": "Bearer callers", "x-api-key": "callers"}
        client = httpx.AsyncClient(transport=transport, base_url="http://router", headers=headers)
        return await fleet.cleanup.enter_async_context(client)

    return front
