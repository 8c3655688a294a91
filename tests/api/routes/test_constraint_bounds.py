"""No route passes on a constraint that is past the limits, and a worker takes all that they do."""

import json
import re

import pytest
from starlette.testclient import TestClient

from render_serve.api.app import create_app
from render_serve.dialects.fields import Fields
from render_serve.dialects.sampling import read_sampling_params, write_sampling_params
from render_serve.protocol.engine import SamplingParams, StructuredOutputs
from render_serve.protocol.errors import LimitError
from render_serve.reply.constraints import after_reasoning
from render_serve.reply.parsing.families import ReasoningFormat
from tests.support.costly_constraints import DEEP, LARGE, chain, gbnf, nulls, record, rules, words
from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    RESPONSES,
    SIMPLE,
    TOOL,
    agent_renderer,
    codes,
)
from tests.support.scripted_engine import make_service

CHAIN = chain(250)
FORMAT = {"type": "json_schema", "schema": CHAIN}
CHAT_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": CHAIN}}}
ANY_OBJECT = {"response_format": {"type": "json_object"}}
OWN = [
    ("json", CHAIN, DEEP),
    ("json", json.dumps(CHAIN), DEEP),
    ("json", "[" + "[]," * 200_000, "is too long: .* 300000 JSON values"),
    ("regex", "a?" * 5000, DEEP),
    ("choice", words(20_000), LARGE),
    ("grammar", rules(800), DEEP),
    ("grammar", gbnf(800), DEEP),
]


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def assert_refused(reply, param, words):
    assert re.match(f"{re.escape(param)} {words}", reply["error"]["message"])
    assert reply["error"].get("param", param) == param


@pytest.fixture(scope="module")
def roomy():
    """A render service whose context holds many tools."""
    return TestClient(create_app(make_service(agent_renderer(max_model_len=10**6))))


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, CHAT_FORMAT, "response_format.json_schema.schema"),
        (CHAT, CHAT_FORMAT | {"tools": [TOOL]}, "response_format.json_schema.schema"),
        (f"{CHAT}/render", CHAT_FORMAT, "response_format.json_schema.schema"),
        (COMPLETIONS, CHAT_FORMAT, "response_format.json_schema.schema"),
        (RESPONSES, {"text": {"format": FORMAT}}, "text.format.schema"),
        (MESSAGES, {"output_config": {"format": FORMAT}}, "output_config.format.schema"),
        (MESSAGES, {"output_format": FORMAT}, "output_format.schema"),
    ],
)
def test_a_format_is_bounded(post, engine, path, fields, param):
    assert_refused(post(path, SIMPLE[path.removesuffix("/render")] | fields, 413), param, DEEP)
    assert not engine.requests


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [tool(CHAIN)], "tool_choice": "required"}),
        (CHAT, {"tools": [tool(CHAIN)], "tool_choice": {"function": {"name": "f"}}}),
        (CHAT, {"tools": [tool(CHAIN)]} | ANY_OBJECT),
        (
            RESPONSES,
            {"tools": [tool(CHAIN)["function"] | {"type": "function"}], "tool_choice": "required"},
        ),
        (
            MESSAGES,
            {"tools": [{"name": "f", "input_schema": CHAIN}], "tool_choice": {"type": "any"}},
        ),
    ],
)
def test_tools_that_are_compiled_are_bounded(roomy, path, fields):
    response = roomy.post(f"{path}/render", json=SIMPLE[path] | fields)
    assert response.status_code == 413
    assert_refused(response.json(), "tools", DEEP)


def test_tools_are_bounded_together_and_only_if_they_are_compiled(roomy):
    tools = [tool(record(a={"minItems": 250_000}), name) for name in "fg"]
    for choice, status in [("required", 413), ({"function": {"name": "f"}}, 200), ("auto", 200)]:
        body = SIMPLE[CHAT] | {"tools": tools, "tool_choice": choice}
        assert roomy.post(f"{CHAT}/render", json=body).status_code == status


def test_a_call_can_be_forced_among_hundreds_of_tools(roomy):
    tree = {"$defs": {"Node": record(children={"items": {"$ref": "#/$defs/Node"}})}}
    parameters = nulls(10) | tree
    parameters["properties"] |= {"tree": {"$ref": "#/$defs/Node"}, "ids": {"maxItems": 2**16}}
    tools = [tool(parameters, f"f{i}") for i in range(600)]
    body = SIMPLE[CHAT] | {"tools": tools, "tool_choice": "required"}
    reply = roomy.post(f"{CHAT}/render", json=body).json()
    assert codes(reply) == ["tool_schema_loosened"]
    assert read_sampling_params(Fields(reply["sampling_params"])).structured_outputs


@pytest.mark.parametrize(("key", "value", "words"), OWN, ids=[key for key, _, _ in OWN])
def test_structured_outputs_are_bounded_on_every_route(post, engine, key, value, words):
    fields, param = {"structured_outputs": {key: value}}, f"structured_outputs.{key}"
    for path, body in SIMPLE.items():
        assert_refused(post(path, body | fields, 413), param, words)
    reply = post(GENERATE, {"token_ids": [1], "sampling_params": fields}, 413)
    assert_refused(reply, f"sampling_params.{param}", words)
    assert not engine.requests


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": CHAIN, "disable_any_whitespace": True},
        {"json": json.dumps(CHAIN), "disable_additional_properties": True},
        {"json_object": True, "whitespace_pattern": " ?" * 5000},
        {"structural_tag": json.dumps({"structures": [{"schema": CHAIN}]})},
        {"structural_tag": json.dumps({"format": {"elements": [{"json_schema": CHAIN}]}})},
        {"structural_tag": json.dumps({"format": {"content": {"grammar": gbnf(800)}}})},
    ],
)
def test_forms_that_only_vllm_reads_are_bounded_too(post, constraint):
    reply = post(f"{CHAT}/render", SIMPLE[CHAT] | {"structured_outputs": constraint}, 413)
    assert_refused(reply, "structured_outputs", DEEP)


def test_a_worker_accepts_every_grammar_that_is_wrapped_for_it():
    reasoning, outcomes = ReasoningFormat("<think>", "</think>"), set()
    for size in range(490, 499):
        own = read_sampling_params(Fields({"structured_outputs": {"grammar": rules(size)}}))
        try:
            wrapped = after_reasoning(own.structured_outputs, reasoning, "start", {})
        except LimitError:
            outcomes.add("refused")
            continue
        sent = write_sampling_params(SamplingParams(structured_outputs=wrapped))
        received = read_sampling_params(Fields(sent)).structured_outputs
        assert received == StructuredOutputs(grammar=wrapped.grammar)
        outcomes.add("accepted")
    assert outcomes == {"accepted", "refused"}
