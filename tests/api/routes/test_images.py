"""A vision model's routes: `features` in a render reply, and images beside token IDs."""

import copy
import dataclasses
import functools
import hashlib
import json

import pytest
from starlette.testclient import TestClient

from render_serve import Renderer
from render_serve.api.app import create_app
from render_serve.backends.ours import write_generate
from render_serve.protocol.rendered import Feature
from render_serve.router.render_services import RenderServices
from render_serve.router.rollouts.memory import SampledTokens
from tests.support.dialects import CHAT, GENERATE, MESSAGES, agent_renderer, codes
from tests.support.pictures import data_url, picture, user
from tests.support.scripted_engine import ScriptedEngine, make_service
from tests.support.vision_models import vision_folder

RED, BLUE, WIDE = picture("red", (28, 56)), picture("blue", (28, 56)), picture(size=(56, 28))
BODY = {"messages": [user("Two:", RED, WIDE)]}
PARTS = [{"type": "image_url", "url": data_url(data)} for data in (RED, WIDE)]
REMOTE = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}


@functools.cache
def pixtral():
    return Renderer.from_pretrained(vision_folder("mistral3"), limit_mm_per_prompt=3)


def front(renderer=None, parts=(), **options):
    engine = ScriptedEngine(renderer := renderer or pixtral())
    service = dataclasses.replace(make_service(renderer, engine, **options), **dict(parts))
    return TestClient(create_app(service)), engine


def rendered():
    return front()[0].post(f"{CHAT}/render", json=BODY).json()


def test_a_render_reply_has_each_images_range_and_hash():
    reply = rendered()
    first = reply["token_ids"].index(pixtral().tokenizer.token_to_id("[IMG]"))
    assert reply["features"] == {
        "mm_hashes": {"image": [hashlib.sha256(data).hexdigest() for data in (RED, WIDE)]},
        "mm_placeholders": {
            "image": [
                {"offset": first, "length": 4, "is_embed": [True, False, True, False]},
                {"offset": first + 4, "length": 3, "is_embed": [True, True, False]},
            ]
        },
        "kwargs_data": None,
    }
    assert reply["fingerprint"] == pixtral().digest
    assert not reply["render_info"]["approximate"]
    assert "features" not in front()[0].post(f"{CHAT}/render", json={"messages": [user("")]}).json()


def test_counts_and_usage_include_the_images():
    (client, engine), count = front(), len(rendered()["token_ids"])
    blocks = [{"type": "image", "source": {"type": "url", "url": p["url"]}} for p in PARTS]
    said = [{"role": "user", "content": [{"type": "text", "text": "Two:"}, *blocks]}]
    counted = client.post(f"{MESSAGES}/count_tokens", json={"messages": said})
    assert counted.json() == {"input_tokens": count}
    assert client.post("/tokenize", json=BODY).json()["count"] == count
    assert client.post(CHAT, json=BODY).json()["usage"]["prompt_tokens"] == count
    (request,) = engine.requests
    assert [image.file.url for image in request.images] == [part["url"] for part in PARTS]
    assert request.origin.exact


def test_a_remote_url_leaves_the_request_to_a_stock_worker_and_the_rest_is_counted():
    (client, engine), body = front(role="router"), copy.deepcopy(BODY)
    body["messages"][0]["content"].append(REMOTE)
    assert "media_omitted" in codes(client.post(CHAT, json=body).json())
    (request,) = engine.requests
    assert request.token_ids.tolist() == rendered()["token_ids"]
    assert Feature.MEDIA in request.origin.features
    assert (request.fingerprint, request.origin.exact) == (None, False)
    assert json.loads(request.origin.body) == body


@pytest.mark.parametrize("tokens_only", [False, True])
def test_a_worker_gets_the_spans_that_the_router_had(tokens_only):
    (router, sent), (worker, engine) = front(role="router"), front(tokens_only=tokens_only)
    router.post(CHAT, json=BODY).raise_for_status()
    worker.post(GENERATE, content=write_generate(sent.requests[0])).raise_for_status()
    worker.post(GENERATE, json=rendered() | {"content_parts": PARTS}).raise_for_status()
    known = 4 if tokens_only else 5  # Only a renderer knows the unexpanded IDs.
    for request in engine.requests:
        assert [i[:known] for i in request.images] == [i[:known] for i in sent.requests[0].images]
        assert request.images[1].param == "content_parts[1]"


def places(body):
    return body["features"]["mm_placeholders"]["image"]


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        (lambda b: b.pop("content_parts"), "content_parts", "the 2 images of features"),
        (lambda b: b.pop("features"), "content_parts", "features of a render reply"),
        (lambda b: b["content_parts"][0].update(url=data_url(BLUE)), "content_parts[0]", "SHA-256"),
        (lambda b: b["content_parts"][1].update(REMOTE), "content_parts[1].image_url.url", "fetch"),
        (
            lambda b: b["features"].update(kwargs_data={"image": ["x"]}),
            "features.kwargs_data",
            "URL",
        ),
        (
            lambda b: places(b)[1].update(offset=10**6),
            "features.mm_placeholders.image[1]",
            "inside",
        ),
        (lambda b: places(b)[1].update(places(b)[0]), "features.mm_placeholders.image[1]", "after"),
        (lambda b: places(b)[1].update(length=2, is_embed=None), "content_parts[1]", "length 3"),
        (lambda b: b["token_ids"].append(b["token_ids"][places(b)[0]["offset"]]), "token_ids", "4"),
    ],
)
def test_ids_that_do_not_fit_their_images_are_refused(change, param, words):
    (client, engine), body = front(), rendered() | {"content_parts": copy.deepcopy(PARTS)}
    change(body)
    response = client.post(GENERATE, json=body)
    assert (response.status_code, engine.requests) == (400, [])
    assert response.json()["error"]["param"] == param
    assert words in response.json()["error"]["message"]


def test_a_model_that_sees_nothing_refuses_images_beside_ids():
    body = rendered() | {"content_parts": PARTS, "fingerprint": None}
    error = front(agent_renderer())[0].post(GENERATE, json=body).json()["error"]
    assert error["message"] == "content_parts holds an image, and the model reads only text"


def test_too_many_images_are_a_413():
    response = front()[0].post(CHAT, json={"messages": [user(RED, RED), user(RED, RED)]})
    assert (response.status_code, response.json()["error"]["param"]) == (
        413,
        "messages[1].content[1]",
    )


def test_a_router_reads_images_itself():
    """A render service's reply holds no files, so a worker would get the tokens alone."""
    pool = RenderServices(["http://127.0.0.1:1"], transport=None)
    client, engine = front(role="router", parts={"render_pool": pool})
    client.post(CHAT, json=BODY).raise_for_status()
    assert len(engine.requests[0].images) == 2


def test_sampled_tokens_are_kept_only_after_the_same_image():
    client, engine = front(role="router", parts={"memory": SampledTokens(1 << 20)})
    newline = engine.encode("\n")
    engine.respond = lambda _: [*engine.encode("a"), *newline, *newline, *engine.encode("b")]
    reply = client.post(CHAT, json={"messages": [user(RED)]}).json()["choices"][0]["message"]
    for data in (RED, BLUE):
        client.post(CHAT, json={"messages": [user(data), reply, user(WIDE)]}).raise_for_status()
    _, same, other = engine.requests
    assert (
        len(same.token_ids) == len(other.token_ids) + 1
    )  # The two newlines, as they were sampled.
    assert [image.start for image in same.images] == [
        other.images[0].start,
        other.images[1].start + 1,
    ]
