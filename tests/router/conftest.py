import httpx
import pytest

from render_serve import Renderer
from render_serve.api.app import create_app
from render_serve.router.report import worker_routes
from tests.support.data import SMOL, model_folder
from tests.support.fleet import Fleet
from tests.support.scripted_engine import make_service


@pytest.fixture
async def fleet(smol):
    fleet = Fleet(smol)
    async with fleet.cleanup:
        yield fleet


@pytest.fixture
def front(fleet, smol):
    async def front(*workers, max_requests=100, **options):
        router = await fleet.route(*workers, **options)
        service = make_service(
            smol, router, role="router", api_key="callers", max_requests=max_requests
        )
        transport = httpx.ASGITransport(create_app(service, [worker_routes(router.report)]))
        headers = {"authorization": "Bearer callers", "x-api-key": "callers"}
        client = httpx.AsyncClient(transport=transport, base_url="http://router", headers=headers)
        return await fleet.cleanup.enter_async_context(client)

    return front


@pytest.fixture(scope="session")
def odd():
    """SmolLM2 with another template."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return Renderer.from_pretrained(model_folder(SMOL), chat_template=template)


@pytest.fixture(scope="session")
def parsing():
    """SmolLM2 as stock engines render it: control-token text becomes control tokens."""
    return Renderer.from_pretrained(model_folder(SMOL), control_tokens="parse")
