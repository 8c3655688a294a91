"""The render service, a router and two workers as real processes, on real weights."""

import contextlib
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.support.data import SMOL, model_folder
from tests.support.processes import Server, wait_until

ODD_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GENERATE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def fleet():
    model = [model_folder(SMOL, weights=True), "--served-model-name", "smol"]
    worker = ["worker", *model, "--access-log", "--threads", 1]
    with contextlib.ExitStack() as stack:

        def start(*args):
            server = Server(*args)
            stack.callback(server.stop)
            return server

        good, odd = start(*worker), start(*worker, "--chat-template", ODD_TEMPLATE)
        service = start(*model)
        router = start("router", *model, "--worker", odd.url, "--worker", good.url)
        strict = start("router", *model, "--worker", odd.url, "--on-mismatch", "refuse")
        for server in (good, odd, service, router, strict):
            server.wait()
        for server in (router, strict):
            wait_until(lambda url=server.url: set(states(url).values()) == {"up"})
        with openai.OpenAI(base_url=router.url + "/v1", api_key="none", max_retries=0) as client:
            yield SimpleNamespace(
                good=good, odd=odd, service=service, router=router, strict=strict, client=client
            )


def states(router_url):
    workers = httpx.get(router_url + "/workers").json()["workers"]
    return {worker["url"]: worker["state"] for worker in workers}


def chat(fleet, messages, **options):
    create = fleet.client.chat.completions.with_raw_response.create
    return create(model="smol", messages=messages, temperature=0, max_tokens=12, **options)


def render(fleet):
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    return httpx.post(fleet.service.url + "/v1/chat/completions/render", json=body).json()


def test_the_sdk_streams_an_answer_from_the_matching_worker(fleet):
    reply = chat(fleet, QUESTION, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in reply.parse()]
    assert "".join(pieces).startswith("The capital of France is Paris.")
    assert len(pieces) > 2
    assert reply.headers["x-render-mode"] == "tokens"
    assert reply.headers["x-render-worker"] == fleet.good.url


def test_a_second_turn_finds_its_prefix(fleet):
    opening = [{"role": "user", "content": "Name one tool that a carpenter uses every day."}]
    first = chat(fleet, opening)
    answer = {"role": "assistant", "content": first.parse().choices[0].message.content}
    second = chat(fleet, [*opening, answer, {"role": "user", "content": "And another?"}])
    assert second.headers["x-render-worker"] == first.headers["x-render-worker"]
    whole_blocks = first.parse().usage.prompt_tokens // 16 * 16
    assert second.parse().usage.prompt_tokens_details.cached_tokens >= whole_blocks > 0


def test_a_render_reply_generates_on_the_router(fleet, smol):
    reply = httpx.post(fleet.router.url + GENERATE, json=render(fleet), timeout=100)
    assert "Paris" in smol.tokenizer.decode(reply.json()["choices"][0]["token_ids"])


def test_the_request_id_reaches_the_worker(fleet):
    chat(fleet, QUESTION, extra_headers={"x-request-id": "job-4711"})
    wait_until(lambda: "job-4711" in fleet.good.log())
    assert "France" not in fleet.good.log() + fleet.router.log()


def test_the_odd_worker_gets_text_or_nothing(fleet):
    """Runs last: it ends the matching worker."""
    refused = httpx.post(fleet.strict.url + "/v1/chat/completions", json={"messages": QUESTION})
    assert refused.status_code == 503
    assert '"/v1/chat/completions"' not in fleet.odd.log()
    assert GENERATE in fleet.good.log()

    fleet.good.stop()
    reply = chat(fleet, QUESTION)
    assert "Paris" in reply.parse().choices[0].message.content
    assert reply.headers["x-render-mode"] == "text"
    assert reply.headers["x-render-worker"] == fleet.odd.url
    assert reply.headers["x-render-reason"]
    assert (
        httpx.post(fleet.router.url + GENERATE, json=render(fleet), timeout=60).status_code == 503
    )
    assert GENERATE not in fleet.odd.log()
    assert httpx.post(fleet.odd.url + GENERATE, json=render(fleet)).status_code == 409
