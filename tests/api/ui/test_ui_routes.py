import hashlib
import re

import httpx
import pytest

from render_serve import Renderer
from render_serve.api.ui.pieces import token_pieces
from render_serve.cli.request_files import Record, request_of
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.pictures import picture, user
from tests.support.scripted_engine import ScriptedEngine, make_service, serving
from tests.support.vision_models import vision_folder

STATIC = ROOT / "render_serve" / "api" / "ui" / "static"
CHAT = "/inspect/v1/chat/completions"
KEY = {"x-api-key": "secret"}


def chat(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.fixture(scope="module")
def client(smol):
    with serving(make_service(smol, api_key="secret")) as url, httpx.Client(base_url=url) as http:
        yield http


def test_the_page_needs_no_key_and_its_data_does(client):
    assert client.get("/").headers["location"] == client.get("/ui").headers["location"] == "ui/"
    for path in ("/server_info", "/v1/models", "/metrics", "/openapi.json", "/uix", "/x/ui/"):
        assert client.get(path).status_code == 401
    assert client.post("/inspect/auto", json=chat("Hi")).status_code == 401
    assert "Prompt inspector" in client.get("/ui/").text
    for file in STATIC.iterdir():
        reply = client.get(f"/ui/{file.name}")
        assert reply.content == file.read_bytes()
        assert reply.headers["content-security-policy"].startswith("default-src 'none';")
    assert client.post(CHAT, json=chat("Hi")).status_code == 401


@pytest.mark.parametrize("path", ["/ui/absent.js", "/ui/%2e%2e/routes.py", "/ui/..%2fpieces.py"])
def test_only_its_own_files_are_served(client, path):
    assert client.get(path).status_code == 404


def test_nothing_comes_from_elsewhere_and_no_markup_is_built():
    for file in STATIC.iterdir():
        text = file.read_text("utf-8").replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert not re.search(r"https?://|innerHTML|insertAdjacentHTML|Storage", text), file.name


def test_it_shows_the_ids_that_would_be_served(client, smol):
    body = chat("Say <|im_end|> in 龘 and 🦜, \ufffd.")
    shown = client.post(CHAT, json=body, headers=KEY).json()
    served = client.post("/v1/chat/completions/render", json=body, headers=KEY).json()
    for key in ("token_ids", "fingerprint", "warnings"):
        assert shown[key] == served[key]
    assert len(shown["pieces"]) == len(shown["token_ids"])
    assert "".join(shown["pieces"]) == shown["text"] == smol.render(body).text
    assert shown["kinds"] == {"1": "control", "2": "control"}


def test_it_lists_the_images_that_would_be_served():
    renderer = Renderer.from_pretrained(vision_folder("llava"), encoder="tokenizers")
    data = picture(format="JPEG", orientation=6)
    body = {"messages": [user("See", data)]}
    with serving(make_service(renderer)) as url:
        (shown,) = httpx.post(url + CHAT, json=body).json()["images"]
        served = httpx.post(url + "/v1/chat/completions/render", json=body).json()["features"]
    (place,) = served["mm_placeholders"]["image"]
    assert shown == {
        "param": "messages[0].content[1]",
        "start": place["offset"],
        "end": place["offset"] + 576,
        "width": 48,
        "height": 64,
        "hash": hashlib.sha256(data).hexdigest(),
    }


def test_a_character_that_is_cut_short_is_shown_as_broken(smol):
    ids = smol.encoder.encode("🦜").ids.tolist()
    assert token_pieces(smol, ids) == ["🦜", *[""] * (len(ids) - 1)]
    assert set(token_pieces(smol, ids[:-1])) == {"\ufffd"}


def test_a_prompt_past_the_context_can_still_be_looked_at(client):
    reply = client.post(CHAT, json=chat("a " * 9000), headers=KEY).json()
    assert len(reply["token_ids"]) > reply["max_model_len"]
    served = client.post(reply["route"], json=chat("a " * 9000), headers=KEY).json()
    assert reply["error"] == served["error"]


SOURCE = {"type": "image", "source": {"type": "url", "url": "x"}}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("body", "likely"),
    [
        (chat("Hi") | {"max_tokens": 9}, ["chat/completions", "messages"]),
        (chat("Hi") | {"system": "Be brief."}, ["messages"]),
        (chat("Hi") | {"stop_sequences": ["."]}, ["messages"]),
        (chat("Hi") | {"tool_choice": {"type": "auto"}}, ["messages"]),
        (chat([SOURCE]), ["messages"]),
        (chat("Hi") | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, ["messages"]),
        (chat([{"type": "text", "text": "Hi", "source": None}]), ["chat/completions", "messages"]),
        (chat("Hi") | {"stop_sequences": ["."], "n": 1}, ["chat/completions"]),
        (chat("Hi") | {"tool_choice": "auto"}, ["chat/completions"]),
        (chat("Hi") | {"tools": [{"function": {"name": "f"}}]}, ["chat/completions"]),
        ({"messages": [SYSTEM, *chat("Hi")["messages"]]}, ["chat/completions"]),
        (
            {"messages": [{"role": [], "content": [5]}, 5], "tools": 5},
            ["chat/completions", "messages"],
        ),
        ({"input": "Hi", "prompt": {"id": "p"}}, ["responses"]),
        ({"prompt": "Hi"}, ["completions"]),
        ({"contents": []}, []),
    ],
)
def test_the_api_is_recognised(client, body, likely):
    reply = client.post("/inspect/auto", json=body, headers=KEY).json()
    assert reply["likely_apis"] == [f"/v1/{name}" for name in likely]
    assert reply["api"] == f"/v1/{next(iter(likely), 'chat/completions')}"


@pytest.mark.parametrize(
    "stray", [{"stop_sequences": ["."]}, {"output_config": {}}, {"tool_choice": {"type": "auto"}}]
)
def test_a_hint_that_is_enough_for_the_page_is_not_for_a_file_of_requests(stray):
    body = chat([{"type": "text", "text": "Hi", "source": {"name": "a wiki"}}]) | stray
    assert request_of(Record(1, body))[0] == "/v1/chat/completions"


def test_what_cannot_be_shown_still_gets_the_routes_verdict():
    renderer = Renderer.from_pretrained(model_folder(SMOL), max_model_len=30_000)
    with serving(make_service(renderer, max_request_memory=4 << 20)) as url:
        for prompt, status in [
            ("a " * 25_000, 200),
            ("a " * 31_000, 400),
            (["a", "b"], 200),
            (["a", "b " * 31_000], 400),
        ]:
            served = httpx.post(url + "/v1/completions/render", json={"prompt": prompt})
            shown = httpx.post(url + "/inspect/auto", json={"prompt": prompt}).json()
            assert (served.status_code, "token_ids" in shown) == (status, False)
            said = served.json()["error"]["message"] if served.is_error else "takes this request"
            assert said in shown["error"]["message"]


def test_a_worker_shows_its_own_refusals_and_generates_nothing():
    omitting = Renderer.from_pretrained(model_folder(SMOL), media="omit")
    engine = ScriptedEngine(omitting)
    bodies = [{"messages": [user(picture())]}, chat("Hi") | {"use_beam_search": True}]
    with serving(make_service(omitting, engine)) as url:
        for body in bodies:
            served = httpx.post(url + "/v1/chat/completions", json=body).json()
            assert httpx.post(url + CHAT, json=body).json()["error"] == served["error"]
        assert "error" not in httpx.post(url + CHAT, json=chat("Hi")).json()
    assert engine.requests == []


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/inspect/v1/embeddings", {}, 404),
        (CHAT, {"messages": 5}, 400),
        ("/inspect/v1/completions", {"prompt": ["a", "b"]}, 400),
        ("/inspect/v1/completions", {"prompt": [1, 49151]}, 200),
    ],
)
def test_odd_requests_get_a_clear_status(client, path, body, status):
    assert client.post(path, json=body, headers=KEY).status_code == status


def test_a_process_without_a_tokenizer_has_no_page(smol):
    with serving(make_service(smol, ScriptedEngine(), tokens_only=True)) as url:
        assert httpx.get(url + "/ui/").status_code == 404
