"""Constraints as llguidance enforces them, and what the reader then makes of the output."""

import json
import random

import llguidance
import pytest

from render_serve.protocol.conversation import Conversation, Message, ToolChoice
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from render_serve.reply.parsing.arguments import parameter_types
from render_serve.reply.reader import ReadOptions
from render_serve.reply.schemas import checked
from tests.support.call_samples import template_for
from tests.support.replies import NO_PROMPT, Model, write_model

SIZE = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/Size"}},
    "required": ["size"],
    "additionalProperties": False,
    "$defs": {"Size": {"enum": ["S", "L"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SIZE}},
    {"type": "function", "function": {"name": "wait"}},
]
VALID = [("order", {"size": "S"}), ("order", {"size": "L"}), ("wait", {})]
FORMAT = {"type": "json_schema", "json_schema": {"name": "size", "schema": SIZE}}
ANSWER, CALLS = '{"size": "S"}', '[{"name": "wait", "arguments": {}}]'
THINK = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
MODELS = {
    "no reasoning": ({}, {"reasoning_parser": "none"}),
    "added tokens": ({"added": THINK}, {}),
    "special tokens": ({"special": THINK}, {}),
    "plain text": ({}, {}),
    "harmony": ({"special": HARMONY}, {"reasoning_parser": "harmony"}),
}
# For each kind of model and end of prompt: what may come before the answer.
OPENINGS = [
    ("no reasoning", "", ""),
    *[
        (kind, turn, before)
        for kind in ("added tokens", "special tokens", "plain text")
        for turn, before in [
            ("", ""),
            ("", "<think>\nA < b.\n</think>\n\n"),
            ("<think>\n", "A < b.\n</think>"),
            ("<think></think>", ""),
            ("<think></think>Begun: ", ""),
        ]
    ],
    ("harmony", "", "<|channel|>final<|message|>"),
    (
        "harmony",
        "",
        "<|channel|>analysis<|message|>A < b.<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        kind: Model(
            write_model(tmp_path_factory.mktemp("model"), template_for("hermes"), **tokens), **flags
        )
        for kind, (tokens, flags) in MODELS.items()
    }


def conversation(**fields):
    return Conversation(messages=[Message("user", "Hi")], **fields)


def matcher_after(model, constraint, before):
    """Enforces `constraint` as an engine does, from after the text `before`."""
    (eos,) = model.encode("<|eos|>")
    tokenizer = llguidance.LLTokenizer(model.renderer.tokenizer.backend.to_str(), eos_token=eos)
    grammar = constraint.grammar
    if constraint.regex or constraint.choice:
        grammar = llguidance.LLMatcher.grammar_from_regex(
            constraint.regex or "|".join(constraint.choice)
        )
    grammar = grammar or llguidance.LLMatcher.grammar_from_json_schema(
        json.dumps(constraint.json or {"type": "object"}), defaults={"whitespace_pattern": " ?"}
    )
    matcher, ids = llguidance.LLMatcher(tokenizer, grammar, log_level=0), model.encode(before)
    if constraint.after_token_ids:
        assert tuple(ids[-1:]) == constraint.after_token_ids
    else:
        assert matcher.consume_tokens(ids), matcher.get_error()
    return matcher


def allows(model, constraint, before, text):
    matcher = matcher_after(model, constraint, before)
    return matcher.consume_tokens(model.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize(("kind", "turn", "before"), OPENINGS)
@pytest.mark.parametrize("choice", [ToolChoice("required"), ToolChoice("named", "order")])
def test_whatever_a_forced_model_picks_is_read_as_calls(models, kind, turn, before, choice):
    model, rng = models[kind], random.Random(1)
    prompt = model.prompt(f"<|turn|>assistant\n{turn}")
    constraint = model.format.constraint(conversation(tools=TOOLS, tool_choice=choice), prompt)
    for _ in range(4):
        matcher, ids = matcher_after(model, constraint, before), model.encode(before)
        while not matcher.is_accepting():
            mask = matcher.compute_logit_bias()
            first = len(ids) == 0  # Thinking is the case with a `before`.
            ids.append(ord("[") if first else rng.choice([i for i in range(256) if mask[i]]))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        reply = model.read([ids], ReadOptions(tools=TOOLS, tool_choice=choice), prompt).parsed()
        assert (reply.content, reply.reasoning) == ("", "A < b." if "A" in before else "")
        assert reply.calls
        assert all(call in VALID for call in reply.calls)
        assert choice.mode == "required" or [name for name, _ in reply.calls] == ["order"]


@pytest.mark.parametrize(("kind", "turn", "before"), OPENINGS)
def test_a_response_format_binds_the_answer_alone(models, kind, turn, before):
    model = models[kind]
    prompt = model.prompt(f"<|turn|>assistant\n{turn}")
    constraint = model.format.constraint(conversation(response_format=FORMAT), prompt)
    assert allows(model, constraint, before, ANSWER)
    assert not allows(model, constraint, before, '{"size": "M"}')
    assert not allows(model, constraint, before, ANSWER.replace(" ", " " * 99))
    assert not allows(model, constraint, before, f"Here: {ANSWER}")
    assert model.read_text(before + ANSWER, ReadOptions(), prompt).content == ANSWER


@pytest.mark.parametrize(("kind", "turn", "before"), OPENINGS)
def test_a_callers_own_constraint_binds_the_answer_alone(models, kind, turn, before):
    model = models[kind]
    prompt = model.prompt(f"<|turn|>assistant\n{turn}")
    for fields, good in [
        ({"regex": r"^\d/\d\/a\\/$"}, "1/2/a\\/"),
        ({"regex": "a\nb|c"}, "a\nb"),
        ({"choice": ('"é"', "🧰")}, "🧰"),
        ({"grammar": 'start: thought+ // Its names are its own.\nthought: "a"'}, "aa"),
        ({"json": SIZE}, ANSWER),
        ({"json_object": True}, ANSWER),
    ]:
        constraint = model.format.after_reasoning(StructuredOutputs(**fields), prompt)
        assert allows(model, constraint, before, good), fields
        assert not allows(model, constraint, before, f"{good}!"), fields
        assert model.read_text(before + good, ReadOptions(), prompt).content == good


def test_a_response_format_leaves_room_for_calls(models):
    model = models["no reasoning"]
    constraint = model.format.constraint(
        conversation(response_format=FORMAT, tools=TOOLS), NO_PROMPT
    )
    assert allows(model, constraint, "", ANSWER)
    assert allows(model, constraint, "", CALLS)
    assert model.read_text(CALLS, ReadOptions(tools=TOOLS)).calls == (("wait", "{}"),)


def test_parallel_calls_can_be_ruled_out(models):
    model, two = models["no reasoning"], f"{CALLS[:-1]}, {CALLS[1:]}"
    request = conversation(tools=TOOLS, tool_choice=ToolChoice("required"))
    assert allows(model, model.format.constraint(request, NO_PROMPT), "", two)
    assert not allows(model, model.format.constraint(request, NO_PROMPT, False), "", two)


def test_plain_requests_get_the_plainest_constraint(models):
    constrain = models["no reasoning"].format.constraint
    assert constrain(conversation(tools=TOOLS, response_format={"type": "text"}), NO_PROMPT) is None
    any_object = conversation(response_format={"type": "json_object"})
    assert constrain(any_object, NO_PROMPT) == StructuredOutputs(json_object=True)
    assert constrain(conversation(response_format=FORMAT), NO_PROMPT) == StructuredOutputs(
        json=SIZE
    )


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ("object", ""),
        ({"type": "objekt"}, ".type"),
        ({"type": [{}]}, ".type"),
        ({"properties": []}, ".properties"),
        ({"properties": {"a": "string"}}, ".properties.a"),
        ({"required": "a"}, ".required"),
        ({"anyOf": [{"minLength": -1}]}, ".anyOf[0].minLength"),
        ({"items": {"enum": []}}, ".items.enum"),
        ({"$ref": "#/$defs/Missing"}, ".$ref"),
        ({"anyOf": [{"$ref": "#/anyOf/0"}, {"$ref": "#/anyOf/2"}]}, ".anyOf[1].$ref"),
        ({"$ref": "other.json"}, ".$ref"),
        ({"$ref": "%23"}, ".$ref"),
    ],
)
def test_an_invalid_schema_is_refused_by_its_path(models, schema, path):
    constrain = models["no reasoning"].format.constraint
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(RenderError) as refusal:
        constrain(conversation(response_format=response_format), NO_PROMPT)
    assert refusal.value.param == f"response_format.json_schema.schema{path}"
    tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(RenderError) as refusal:
        constrain(conversation(tools=tools, tool_choice=ToolChoice("required")), NO_PROMPT)
    assert refusal.value.param == f"tools[1].function.parameters{path}"


def test_a_choice_without_its_tool_is_refused(models):
    request = conversation(tools=TOOLS, tool_choice=ToolChoice("named", "cancel"))
    with pytest.raises(RenderError, match="'cancel'"):
        models["no reasoning"].format.constraint(request, NO_PROMPT)


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1], 1),
        ({"type": "object", "propertyNames": {"type": "string"}}, "propertyNames", {"a": 1}, 1),
        ({"type": "array", "maxItems": 20_000}, "maxItems", [1], 1),
        ({"type": "string", "format": "path"}, "format", "/a", 1),
        ({"type": "string", "pattern": r"^(?!\.)\w+$"}, "pattern", "a", 1),
        ({"type": "string", "pattern": r"\ba"}, "pattern", "a", 1),
        ({"type": "integer", "not": {"const": 0}}, "not", 1, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5, "a"),
        ({"type": "string", "format": "date"}, None, "2026-01-31", "soon"),
        ({"type": "integer", "format": "int32"}, None, 1, "a"),
        ({"type": "object", "properties": {"not": {"const": 1}}}, None, {"not": 1}, {"not": 2}),
    ],
)
def test_a_tool_can_be_forced_whatever_its_schema_holds(models, schema, keyword, good, bad):
    model, notices = models["no reasoning"], []
    function = {"name": "f", "parameters": {"properties": {"x": schema}}}
    request = conversation(tools=[{"function": function}], tool_choice=ToolChoice("required"))
    constraint = model.format.constraint(request, NO_PROMPT, notices=notices)
    for value, fits in ((good, True), (bad, False)):
        text = json.dumps([{"name": "f", "arguments": {"x": value}}])
        assert allows(model, constraint, "", text) == fits
    assert [n.message.split()[-1] for n in notices] == ([f"{keyword}."] if keyword else [])
    function["strict"] = True
    strict = model.format.constraint(request, NO_PROMPT)
    assert strict.json["$defs"]["tool0"]["properties"]["x"] == schema


def test_long_keys_are_shortened_in_an_error():
    schema = {"type": "objekt"}
    for _ in range(40):
        schema = {"properties": {"k" * 10_000: schema}}
    with pytest.raises(RenderError, match=r"\.type must be one or more of") as refusal:
        checked(schema, "schema")
    assert refusal.value.param.startswith("schema.properties.kkk")
    assert len(refusal.value.param) < 300


def test_a_schema_is_checked_without_spelling_out_its_paths():
    class Key(str):
        def __format__(self, spec):
            raise AssertionError("a path was built, which costs its length for each schema")

    schema = {"properties": {Key("a"): {"type": "null"}}}
    assert checked(schema, "schema") == schema


def test_an_arguments_type_is_found_in_the_ends_of_long_lists():
    class Unread(dict):
        def get(self, key):
            raise AssertionError("the whole list was read")

    enum = {"enum": ["a"] * 5000 + [1] + ["a"] * 5000 + [None]}
    parameters = {"properties": {"key": {"anyOf": [Unread()] * 5000 + [enum] * 100}}}
    assert parameter_types(parameters, "key") == ["null", "string"]
