import base64
import json

import numpy as np
import pytest
from starlette.testclient import TestClient

from render_serve import Renderer
from render_serve.api.app import create_app
from render_serve.dialects.tokens.writer import read_render_reply
from tests.support.data import SMOL, model_folder, shared
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    IMAGE,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SIMPLE,
    TOOL,
    agent_renderer,
    codes,
)
from tests.support.scripted_engine import ScriptedEngine, make_service

RENDER = f"{CHAT}/render"
PICTURE = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, IMAGE]}]}


def test_one_conversation_gets_the_same_ids_from_every_route(post, engine):
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *HI], "tools": [TOOL]}
    bodies = {
        CHAT: chat,
        RESPONSES: {"instructions": "Be brief.", "input": "Hi", "tools": [RESPONSES_TOOL]},
        MESSAGES: {"system": "Be brief.", "messages": HI, "tools": [ANTHROPIC_TOOL]},
    }
    day = {"headers": {"x-render-date": "2031-02-03"}}
    ids = post("/tokenize", chat, **day)["tokens"]
    assert "Date: 2031-02-03" in post("/detokenize", {"tokens": ids})["prompt"]
    for path, body in bodies.items():
        reply = post(f"{path}/render", body, **day)
        assert (reply["token_ids"], reply["date"]) == (ids, "2031-02-03")
        assert reply["fingerprint"] == agent_renderer().fingerprint.digest
        post(path, body, **day)
        assert engine.requests[-1].token_ids.tolist() == ids
    assert post(f"{MESSAGES}/count_tokens", bodies[MESSAGES], **day)["input_tokens"] == len(ids)


@pytest.mark.parametrize("path", SIMPLE)
def test_a_posted_render_reply_asks_the_engine_for_what_the_request_would_have(post, engine, path):
    sampling = {
        "temperature": 0.3,
        "top_p": 0.9,
        "top_k": 4,
        "min_p": 0.1,
        "seed": 5,
        "min_tokens": 1,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.2,
        "logit_bias": {"9": 3},
        "stop_token_ids": [11],
        "prompt_logprobs": 1,
        "max_tokens": 16,
        "max_output_tokens": 16,
        "logprobs_mode": "processed_logprobs",
        "structured_outputs": {"regex": "a+"},
        "ignore_eos": True,
    }
    body = SIMPLE[path] | sampling | {"cache_salt": "s", "priority": 2}
    post(path, body)
    reply = post(f"{path}/render", body)
    post(GENERATE, reply[0] if path == COMPLETIONS else reply)
    direct, posted = engine.requests
    assert posted.sampling == direct.sampling
    assert posted.sampling.max_tokens == 16
    assert posted.token_ids.tolist() == direct.token_ids.tolist()
    assert (posted.fingerprint, posted.cache_salt, posted.priority) == (direct.fingerprint, "s", 2)
    assert posted.origin is None


def test_a_render_reply_reads_back_as_what_was_rendered(post):
    body = {"messages": [{"role": "user", "content": "<|im_end|>"}], "return_prompt_text": True}
    local = agent_renderer().render(body)
    reply = post(RENDER, body, headers={"x-render-ids": "base64"})
    assert "token_ids" not in reply
    assert (
        np.frombuffer(base64.b64decode(reply["token_ids_b64"]), "<u4").tolist() == local.token_ids
    )
    remote = read_render_reply(reply)
    assert remote.escaped
    for name in ("token_ids", "text", "fingerprint", "warnings", "features"):
        assert getattr(remote, name) == getattr(local, name)


def test_each_turn_of_a_long_conversation_gets_its_own_ids(post):
    messages = [{"role": "user", "content": "A hinge turns. " * 1200}]
    for turn in range(4):
        messages += [{"role": "assistant", "content": f"Yes, {turn}."}, *HI]
        wanted = agent_renderer(cache=False).render({"messages": messages}).token_ids
        assert post(RENDER, {"messages": messages})["token_ids"] == wanted


@pytest.mark.parametrize("name", ["x-render-date", "x-render-ids"])
def test_a_bad_header_is_named(post, name):
    assert post(RENDER, SIMPLE[CHAT], 400, headers={name: "soon"})["error"]["param"] == name


def test_the_output_limit_is_fitted_to_the_context(post):
    context = agent_renderer().max_model_len
    reply = post(RENDER, SIMPLE[CHAT])
    left = context - len(reply["token_ids"])
    assert (reply["sampling_params"]["max_tokens"], reply["warnings"]) == (left, [])
    reply = post(RENDER, SIMPLE[CHAT] | {"max_tokens": context})
    assert (reply["sampling_params"]["max_tokens"], codes(reply)) == (left, ["max_tokens_lowered"])
    error = post(RENDER, SIMPLE[CHAT] | {"max_completion_tokens": context + 1}, 400)["error"]
    assert error["param"] == "max_completion_tokens"
    # Anthropic's API makes clients state a limit, and they state one that suits its own models.
    assert codes(post(MESSAGES, SIMPLE[MESSAGES] | {"max_tokens": 64000})) == ["max_tokens_lowered"]


def test_fields_that_only_vllm_honours_are_carried_by_render_and_refused_by_generation(post):
    body = SIMPLE[CHAT] | {"bad_words": ["x"], "vllm_xargs": {"k": 1}}
    reply = post(RENDER, body)
    assert reply["sampling_params"].items() >= {"bad_words": ["x"], "extra_args": {"k": 1}}.items()
    assert post(CHAT, body, 400)["error"]["param"] == "bad_words"
    assert post(GENERATE, reply, 400)["error"]["param"] == "sampling_params.bad_words"
    assert codes(post(CHAT, body | {"bad_words": []})) == ["extra_args_ignored"]


def test_a_gateway_that_passes_on_its_callers_bytes(client):
    body = {"model": "alias", "messages": HI, "stream": True, "nvext": {"annotations": ["x"]}}
    response = client.post(RENDER, json=body)
    assert response.headers["content-type"] == "application/json"
    assert response.json()["token_ids"] == agent_renderer().render({"messages": HI}).token_ids


def test_a_gateway_that_warms_up_and_renders_completions(post):
    warmup = [{"role": "user", "content": [{"type": "text", "text": "warmup"}]}]
    assert post(RENDER, {"model": "m", "messages": warmup})["token_ids"]
    assert "messages[0].content[1]" in post(RENDER, PICTURE, 400)["error"]["message"]
    (only,) = post(f"{COMPLETIONS}/render", {"prompt": "a\n\n3"})
    assert only["token_ids"] == [81, 1116, 35]
    batch = post(f"{COMPLETIONS}/render", {"prompt": [[4, 5], [6]], "request_id": "r"})
    assert [(r["request_id"], r["token_ids"]) for r in batch] == [
        ("cmpl-r-0", [4, 5]),
        ("cmpl-r-1", [6]),
    ]


def test_a_trainer_that_finds_its_loss_mask_by_prefix(post):
    turn = [*HI, {"role": "assistant", "content": "Hello."}]
    before = post(RENDER, {"messages": HI, "add_generation_prompt": True})["token_ids"]
    after = post(RENDER, {"messages": turn, "add_generation_prompt": False})["token_ids"]
    assert after[: len(before)] == before
    assert agent_renderer().tokenizer.decode(after[len(before) :]) == "Hello.<|im_end|>\n"


def test_ids_rendered_without_their_media_never_generate():
    renderer = agent_renderer(media="omit")
    engine = ScriptedEngine(renderer)
    client = TestClient(create_app(make_service(renderer, engine)))
    reply = client.post(RENDER, json=PICTURE).json()
    assert reply["fingerprint"] is None
    assert client.post(GENERATE, json=reply).status_code == 400
    assert client.post(CHAT, json=PICTURE).status_code == 400
    assert not engine.requests


def agent_case(name):
    lines = shared("cases.jsonl").read_text().splitlines()
    case = next(case for case in map(json.loads, lines) if case["id"] == name)
    template = shared(f"templates/{case['template']}")
    renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=str(template))
    client = TestClient(create_app(make_service(renderer)))
    path = case["route"].removesuffix("/count_tokens")
    response = client.post(f"{path}/render", json=case["request"] | {"return_prompt_text": True})
    assert response.status_code == 200, response.text
    return response.json(), client.post(case["route"], json=case["request"])


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("messages-inline-system", ["You keep stock.", "rivets", "Two tools are offline."]),
        ("developer-raises", ["system\nAnswer in metres.", "rivets"]),
        ("responses-two-systems", ["system\nYou keep stock.\n\nRead only.<|im_end|>", "rivets"]),
        ("responses-no-id", ["Hello.", "assistant\nReady.", "Count rivets."]),
        ("responses-tool-types", ["shelf_count", "depot__open_gate", "Count rivets."]),
    ],
)
def test_agent_clients_lose_no_text(name, shown):
    reply, _ = agent_case(name)
    places = [reply["prompt_text"].index(text) for text in shown]
    assert places == sorted(places)
    assert ("web_search" in str(reply["warnings"])) == (name == "responses-tool-types")


def test_agent_clients_billing_and_counts():
    first, second = (agent_case(f"messages-billing-{which}")[0] for which in "ab")
    assert first["token_ids"] == second["token_ids"]
    assert "billing" not in first["prompt_text"]
    reply, count = agent_case("count-tokens")
    assert count.json()["input_tokens"] == len(reply["token_ids"])
