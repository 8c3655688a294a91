"""The OpenAPI document against the readers, and junk in every field."""

import asyncio
import json

import jsonschema
import pytest
from starlette.testclient import TestClient

from render_serve.api.app import create_app
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SIMPLE,
    TOOL,
    agent_renderer,
)
from tests.support.scripted_engine import ScriptedEngine, make_service

CALL = {"id": "c", "type": "function", "function": {"name": "count", "arguments": "{}"}}
TEXT = {"type": "text", "text": "a"}
ENTRY = {"token_id": 5, "logprob": -1, "rank": 1}
GENERATED = {
    "choices": [{"token_ids": [5], "logprobs": {"content": [ENTRY | {"top_logprobs": [ENTRY]}]}}],
    "usage": {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}},
    "prompt_logprobs": [None, {"5": ENTRY}],
}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [TEXT], "name": "n"},
            {"role": "assistant", "tool_calls": [CALL], "reasoning": "r"},
            {"role": "tool", "content": "1", "tool_call_id": "c"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
        "documents": [{"text": "d"}],
        "logit_bias": {"1": 1},
        "chat_template_kwargs": {"a": 1},
    },
    COMPLETIONS: {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "stop": ["x"]},
    RESPONSES: {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "c", "name": "count", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [RESPONSES_TOOL]}],
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "stream": True,
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": TEXT | {"data": "d"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "name": "count", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
        ],
        "tools": [ANTHROPIC_TOOL],
        "thinking": {"type": "adaptive"},
    },
    GENERATE: {
        "token_ids": [1, 2],
        "sampling_params": {
            "n": 1,
            "structured_outputs": {"choice": ["a"]},
            "extra_args": {"a": 1},
        },
        "output_mode": "derender",
        "parse_context": {"tools": [TOOL], "tool_choice": "auto"},
    },
    f"{CHAT}/render": SIMPLE[CHAT] | {"vllm_xargs": {"a": 1}, "kv_transfer_params": {"a": 1}},
    f"{CHAT}/derender": {"generate_response": GENERATED, "chat_request": SIMPLE[CHAT]},
    f"{COMPLETIONS}/derender": {
        "stream": True,
        "generate_chunk": GENERATED,
        "prompt_token_ids": [1],
        "stream_state": {"created": 1, "choices": {"1": {"finished": True}}},
    },
    "/tokenize": {"messages": HI, "return_token_strs": True},
    "/detokenize": {"tokens": [1]},
    "/_resource_governor/truncate": {"messages": HI, "messages_to_retain": HI},
}
JUNK = [None, True, -1, 10**30, 0.5, "", "x", [], [None], ["a"], {}, {"type": []}, {"a": 1}]
# Refusals that depend on another field, on the model or on a flag.
OTHER_RULES = [
    *("is not served here", "needs --trust", "the prompt has no tokens", "holds file input"),
    *("the request has no tools", "not among the tools", "must set exactly one of"),
    *("holds nothing that", "cannot be sent together", "cannot be streamed", "one entry for each"),
    "data is required",
    *('"generate_response is req', '"generate_chunk is req', '"generate_responses must be an'),
    *("choices must be an array that", "must be a whole number, not an array"),  # By `stream`.
]
# The caller's own JSON Schemas have their tests, and a stream's state is ours to shape.
OPAQUE = {"parameters", "schema", "stream_state"}
# A whole reply and a chunk each have fields that the other does not read.
UNREAD = {
    f"{CHAT}/derender": {"generate_chunk", "stream_state"},
    f"{COMPLETIONS}/derender": {"generate_responses", "prompt_logprobs"},
}


@pytest.fixture(scope="module")
def app():
    return create_app(make_service(agent_renderer(), ScriptedEngine(agent_renderer())))


def body_schema(document, path):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    components = document["components"]
    return components["schemas"][schema["$ref"].split("/")[-1]] | {"components": components}


def properties(document, path):
    return body_schema(document, path)["properties"]


async def call(app, path, body):
    """Straight through ASGI, since these tests make thousands of requests."""
    messages, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await app(scope, receive, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent).decode()


def places(value, path=()):
    items = enumerate(value) if isinstance(value, list) else value.items()
    for key, child in items:
        yield (*path, key)
        if isinstance(child, list | dict):
            yield from places(child, (*path, key))


def replaced(body, place, value):
    body = owner = json.loads(json.dumps(body))
    for key in place[:-1]:
        owner = owner[key]
    owner[place[-1]] = value
    return body


def test_a_render_service_has_no_route_that_generates():
    paths = (
        TestClient(create_app(make_service(agent_renderer()))).get("/openapi.json").json()["paths"]
    )
    assert {f"{path}/render" for path in SIMPLE} | {"/tokenize", f"{CHAT}/derender"} <= set(paths)
    assert not {*SIMPLE, GENERATE, "/_resource_governor/truncate"} & set(paths)


@pytest.mark.parametrize("path", [*SIMPLE, GENERATE, "/detokenize"])
async def test_every_documented_field_is_read(app, path):
    for name in properties(app.openapi(), path):
        status, text = await call(app, path, BODIES[path] | {name: [[0.5]]})
        assert (status, name in text) == (400, True), (name, text)


@pytest.mark.parametrize("path", BODIES)
async def test_the_schema_and_the_server_accept_the_same_bodies(app, path):
    body = BODIES[path]
    is_valid = jsonschema.Draft202012Validator(body_schema(app.openapi(), path)).is_valid
    assert is_valid(body)
    assert (await call(app, path, body))[0] == 200
    assert (is_valid({}), (await call(app, path, {}))[0]) == (False, 400)
    documented = [(name,) for name in properties(app.openapi(), path) if name not in body]
    disagreements = []
    for place in [*places(body), *documented]:
        for junk in JUNK:
            changed = replaced(body, place, junk)
            status, text = await call(app, path, changed)
            assert status in (200, 400, 404, 413), (place, junk, text)
            assert "internal error" not in text, (place, junk)
            if status == 200:
                agree = is_valid(changed) or UNREAD.get(path, set()) & {*place}
            else:
                other_rule = any(rule in text for rule in OTHER_RULES)
                agree = other_rule or OPAQUE & {*place} or not is_valid(changed)
            if not agree:
                disagreements.append(f"{place} = {junk!r}: {status} {text[:160] * (status != 200)}")
    assert not disagreements, "\n".join(disagreements)
