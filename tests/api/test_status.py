import anthropic
import httpx
import openai
import pytest

from tests.support.scripted_engine import make_service, serving

NAMES = ["org/model-1.5", "short"]


@pytest.fixture(scope="module")
def url(smol):
    with serving(make_service(smol, served_model_name=tuple(NAMES))) as url:
        yield url


@pytest.mark.parametrize(
    ("sdk", "client", "prefix"),
    [(openai, openai.OpenAI, "/v1"), (anthropic, anthropic.Anthropic, "")],
    ids=["openai", "anthropic"],
)
def test_the_sdks_list_and_retrieve_models(url, sdk, client, prefix):
    with client(base_url=url + prefix, api_key="none", max_retries=0) as api:
        listed = list(api.models.list())
        assert [model.id for model in listed] == NAMES
        assert [api.models.retrieve(name) for name in NAMES] == listed
        with pytest.raises(sdk.NotFoundError, match=r"org/other.* use org/model-1\.5, short"):
            api.models.retrieve("org/other")


def test_a_trailing_slash_still_lists_the_models(url):
    reply = httpx.get(url + "/v1/models/", follow_redirects=True)
    assert [model["id"] for model in reply.json()["data"]] == NAMES


def test_the_bare_address_opens_the_inspector(url):
    reply = httpx.get(url, follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/ui/")


def test_metrics_name_the_route_as_openapi_does(url):
    route = "/v1/models/{name}"
    assert httpx.get(url + "/v1/models/short").status_code == 200
    assert route in httpx.get(url + "/openapi.json").json()["paths"]
    assert f'_count{{route="{route}",status="200"}}' in httpx.get(url + "/metrics").text
