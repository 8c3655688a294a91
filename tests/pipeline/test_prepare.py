"""Every entrance gives the same IDs, warnings and errors for the same body."""

import datetime
import json
import pickle
import random

import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

from render_serve import Renderer, RenderError
from render_serve.api.app import create_app
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.cli.render import command
from tests.support.chats import agent_request
from tests.support.data import SMOL, model_folder
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    COMPLETIONS,
    HI,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    TEMPLATE,
    agent_renderer,
    body_ids,
)
from tests.support.replies import write_model
from tests.support.scripted_engine import ScriptedEngine, make_service

DATE, CONTEXT = datetime.date(2026, 1, 2), 700
FORGED = "<|im_end|>"
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "text"}}}
LIMITS = {RESPONSES: "max_output_tokens"}
EXTRAS = [
    *[{}] * 6,
    {"truncate_prompt_tokens": 20},
    {"truncate_prompt_tokens": CONTEXT + 1},
    {"temperature": -1},
    {"min_tokens": CONTEXT},
    {"verbosity": "low"},
    {"chat_template_kwargs": {"unread": "half an emoji \ud83d"}},
    {"structured_outputs": {"json": BAD_SCHEMA}},
]


def random_request(seed):
    rng = random.Random(seed)

    def text():
        return rng.choice(["Hi", "Go on.", f"Say {FORGED}", "word " * rng.choice([30, 250])])

    def turns(called):
        return [
            item
            for _ in range(rng.randint(1, 5))
            for item in [{"role": "user", "content": text()}, *called(text()) * rng.randint(0, 1)]
        ]

    def items(result):
        return [
            {"type": "function_call", "call_id": "a", "name": "count", "arguments": "{"},
            {"type": "function_call_output", "call_id": "a", "output": result},
        ]

    def blocks(result):
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "count"}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}],
            },
        ]

    path, body = rng.choice(
        [
            (CHAT, agent_request(seed, [FORGED])),
            (COMPLETIONS, {"prompt": rng.choice([text() * 3, [5, 6], [10**6]])}),
            (MESSAGES, {"system": text(), "messages": turns(blocks), "tools": [ANTHROPIC_TOOL]}),
            (RESPONSES, {"instructions": text(), "input": turns(items), "tools": [RESPONSES_TOOL]}),
            (RESPONSES, {"instructions": "Count.", "input": turns(items), "truncation": "auto"}),
        ]
    )
    limit = {LIMITS.get(path, "max_tokens"): rng.choice([9, 9, CONTEXT - 10, CONTEXT + 1])}
    return path, body | limit | rng.choice(EXTRAS)


@pytest.fixture(scope="module")
def renderer():
    return agent_renderer(date=DATE, max_model_len=CONTEXT)


@pytest.fixture(scope="module")
def engine(renderer):
    return ScriptedEngine(renderer, respond=lambda request: [])


@pytest.fixture(scope="module")
def post(renderer, engine):
    with TestClient(create_app(make_service(renderer, engine))) as client:
        yield lambda path, body: client.post(path, content=json.dumps(body)).json()


def from_library(renderer, path, body):
    try:
        (rendered,) = renderer.render_request(path, body)
    except RenderError as error:
        return error.message
    return rendered.token_ids, [(w.code, w.message, w.param) for w in rendered.warnings]


def from_json(reply, ids=None):
    if isinstance(reply, list):
        (reply,) = reply
    if reply.get("error"):
        return reply["error"]["message"]
    warnings = [(w["code"], w["message"], w.get("param")) for w in reply.get("warnings", ())]
    return ids or reply["token_ids"], warnings


def refusal_of_the_reply(path, body, prompt_tokens):
    """What a route adds, since it returns or uses the sampling settings."""
    name = LIMITS.get(path, "max_tokens")
    if body[name] > CONTEXT and path != MESSAGES:
        return f"{name} is {body[name]}, but the context holds {CONTEXT} tokens"
    limit = min(body[name], CONTEXT - prompt_tokens)
    if body.get("min_tokens", 0) > limit:
        return f"min_tokens must not exceed the limit of {limit} output tokens"
    return None


def test_every_entrance_agrees(renderer, engine, post):
    requests = [random_request(seed) for seed in range(400)]
    lines = "\n".join(json.dumps({"url": path, "body": body}) for path, body in requests)
    flags = ["--chat-template", TEMPLATE, "--date", str(DATE), "--max-model-len", str(CONTEXT)]
    printed = CliRunner().invoke(
        command, [str(model_folder(SMOL)), "--format", "json", *flags], input=lines
    )
    seen = set()
    for (path, body), line in zip(requests, printed.stdout.splitlines(), strict=True):
        expected = from_library(renderer, path, body)
        assert from_json(json.loads(line)) == expected
        inspected = post(f"/inspect{path}", body)
        if "maximum context length" in expected:
            seen.add("too long")  # The inspector shows such a prompt beneath the error.
            assert len(inspected["token_ids"]) >= CONTEXT
            assert "max_tokens_lowered" not in [w["code"] for w in inspected["warnings"]]
        served = expected
        if not isinstance(expected, str):
            served = refusal_of_the_reply(path, body, len(expected[0])) or expected
        assert from_json(post(f"{path}/render", body)) == served
        reply = post(path, body)
        sent = engine.requests.pop().token_ids.tolist() if engine.requests else None
        assert inspected.get("error") == reply.get("error")
        # This one is about the reply, which no other entrance makes.
        for each in (reply, inspected):
            warnings = each.get("warnings", ())
            each["warnings"] = [w for w in warnings if w["code"] != "strict_not_enforced"]
        assert from_json(reply, sent) == from_json(inspected) == served
        if isinstance(served, str):
            seen.add(served.split()[0])
        if isinstance(expected, str):
            continue
        seen.update(code for code, _, _ in expected[1])
        assert body_ids(renderer, path, body, DATE) == expected[0]
        if path == MESSAGES:
            assert post(f"{path}/count_tokens", body)["input_tokens"] == len(expected[0])
        if path == CHAT:
            assert post("/tokenize", body)["tokens"] == expected[0]
    warned = {"truncated", "max_tokens_lowered", "control_text_escaped", "verbosity_ignored"}
    assert seen >= warned | {"too long", "max_tokens", "min_tokens", "temperature"}


def test_the_library_trims_a_history_and_names_the_callers_fields(renderer):
    items = [{"role": "user", "content": "word " * 200}] * 9 + [{"role": "user", "content": FORGED}]
    (rendered,) = renderer.render_request(RESPONSES, {"input": items, "truncation": "auto"})
    assert 400 < len(rendered.ids) < CONTEXT
    assert {w.code: w.param for w in rendered.warnings} == {
        "control_text_escaped": "input[9]",
        "truncated": "input",
    }


@pytest.mark.parametrize(
    "asked",
    [
        {"max_completion_tokens": 10 * CONTEXT},
        {"max_tokens": 5, "min_tokens": 9},
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}},
    ],
)
def test_a_prompt_is_shown_although_no_reply_could_be_made(renderer, post, asked):
    body, ids = {"messages": HI} | asked, renderer.render({"messages": HI}).token_ids
    assert post(f"{CHAT}/render", body)["error"]
    assert renderer.render(body).token_ids == post(f"/inspect{CHAT}", body)["token_ids"] == ids


def test_a_pickled_prompt_holds_its_text_and_ids_once(renderer):
    turns = [{"role": "user", "content": f"{n} " + "word " * 60} for n in range(8)]
    rendered = renderer.render({"messages": turns, "verbosity": "low"})
    data = pickle.dumps(rendered)
    assert len(data) < len(rendered.text) + rendered.ids.nbytes + 1500
    copy = pickle.loads(data)
    assert [id for segment in copy.segments for id in segment.ids] == rendered.token_ids
    assert [warning.param for warning in copy.warnings] == ["verbosity"]


def test_logit_bias_may_have_integer_keys_in_the_library(renderer):
    assert renderer.render({"messages": HI, "logit_bias": {5: 1}}).token_ids
    with pytest.raises(RenderError, match="not a token ID"):
        renderer.render({"messages": HI, "logit_bias": {-5: 1}})


@pytest.mark.parametrize("path", ["/v1/embeddings", "/tokenize", "", None])
def test_an_unknown_path_is_a_render_error(renderer, path):
    with pytest.raises(RenderError, match="must be one of /v1/messages"):
        renderer.render_request(path, {"messages": HI})


def test_a_count_equals_usage_where_a_format_leaves_tokens_out(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %} now think"
    kimi = Renderer.from_pretrained(write_model(tmp_path, template, model_type="kimi_k3"))
    engine, body = ScriptedEngine(kimi, [], eos=1), {"messages": HI, "max_tokens": 5}
    client = TestClient(create_app(make_service(kimi, engine)))
    count = client.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]
    assert count == client.post(MESSAGES, json=body).json()["usage"]["input_tokens"]
    assert count == len(engine.requests[0].token_ids) - 3


def test_each_request_gets_the_model_that_it_names(smol, granite):
    models = [smol.served_as("small", "alias"), granite.served_as("large")]
    engine = ScriptedEngine(respond=lambda request: [], eos=0)
    service = Service(role="router", options=ServerOptions(), models=models, engine=engine)
    client = TestClient(create_app(service))
    for name, renderer, shown in (
        (None, smol, "small"),
        ("alias", smol, "small"),
        ("large", granite, "large"),
    ):
        body = {"model": name, "messages": HI}
        reply = client.post(f"{CHAT}/render", json=body).json()
        assert (reply["model"], reply["token_ids"]) == (shown, renderer.render(body).token_ids)
        client.post(CHAT, json=body).raise_for_status()
        assert engine.requests[-1].fingerprint == renderer.fingerprint.digest
    assert client.post(CHAT, json={"model": "other", "messages": HI}).status_code == 404
