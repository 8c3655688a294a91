import httpx
import pytest

from tests.support.dialects import agent_renderer
from tests.support.scripted_engine import ScriptedEngine, make_service, serving


@pytest.fixture(scope="session")
def front():
    """A router's routes over a scripted engine, on a real socket."""
    engine = ScriptedEngine(agent_renderer())
    limits = {"max_messages": 50, "max_tools": 5, "max_n": 4}
    with (
        serving(make_service(agent_renderer(), engine, role="router", **limits)) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield engine, client, url


@pytest.fixture
def engine(front):
    front[0].__init__(agent_renderer())
    return front[0]


@pytest.fixture
def client(front, engine):
    return front[1]


@pytest.fixture
def url(front, engine):
    return front[2]


@pytest.fixture
def post(client):
    def post(path, body, status=200, **options):
        response = client.post(path, json=body, **options)
        assert response.status_code == status, response.text
        return response.json()

    return post
