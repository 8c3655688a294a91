"""Templates, grammars and the parser agree, in every call syntax."""

import json
import random
import re

import jsonschema
import pytest

from render_serve.reply.parsing.syntax import Tags
from tests.support.call_samples import CALL_WRITERS, template_for
from tests.support.code_formats import stand_in
from tests.support.data import shared
from tests.support.grammars import ANSWER_SCHEMA, REQUESTS, SCHEMAS, Bound, model_of, random_call
from tests.support.invented_formats import INVENTED

# Real vocabularies have these as added tokens that are not special.
ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>")
QUICK = ("hermes", "glm45", "deepseek_v32", "gemma4", "lfm2")
REAL = (
    *("CohereForAI-c4ai-command-r-plus-tool_use", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"),
    *("GLM-4.6", "GLM-5.2", "Kimi-K2-Thinking", "Kimi-K2.5", "MiniMax-M2", "Qwen-QwQ-32B"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407", "trl-qwen3"),
    *("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen3-Coder", "trl-qwen3_5_think", "trl-deepseekv3"),
    *("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it"),
    *("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0", "vllm-minimax_m1"),
    *("meetkai-functionary-medium-v3.2", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"),
)
ONE_CALL_A_TURN = ("meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b")
# Unlike the real template, this sample writes lists in Python's spelling.
SAMPLES = [name for name in CALL_WRITERS if name != "qwen3_coder"]
MODELS = [
    pytest.param(name, added, marks=() if name in QUICK and added else pytest.mark.slow)
    for name in (*SAMPLES, *REAL, *INVENTED, "inkling")
    for added in (True, False)
]


def model_named(name, added):
    if name == "inkling":
        return stand_in(name)
    if name in REAL:
        template = shared(f"templates/{name}.jinja").read_text()
    else:
        template = INVENTED[name].template if name in INVENTED else template_for(name)
    return model_of(template, ADDED if added else ())


def turn_with(bound, calls):
    return bound.turn_with(calls).replace(", )", ")")  # Only the sample has a last comma.


@pytest.mark.parametrize(("name", "added"), MODELS)
def test_what_a_template_writes_is_allowed_and_read_back(name, added):
    model, rng = model_named(name, added), random.Random(name)
    for fields in REQUESTS.values():
        bound = Bound(model, **fields)
        for count in (1, 1, 1) if name in ONE_CALL_A_TURN else (1, 2, 3):
            calls = [random_call(rng) for _ in range(count)]
            text = turn_with(bound, calls)
            assert list(bound.read(bound.taken(text)).calls) == calls, text


@pytest.mark.parametrize(("name", "added"), MODELS)
def test_a_call_that_does_not_fit_is_not_allowed(name, added):
    model = model_named(name, added)
    for fields in REQUESTS.values():
        bound = Bound(model, **fields)
        for wrong in ({"count": 10}, {"mode": "slow"}, {"place": {"y": "a"}}, {"zone": 1}):
            text = turn_with(
                bound, [("find", dict(sorted(({"count": 1, "text": "a"} | wrong).items())))]
            )
            assert not bound.read(bound.taken(text)).calls, text
        assert not bound.read(bound.taken(turn_with(bound, [("find", {"count": 1})]))).calls


@pytest.mark.parametrize(("name", "added"), MODELS)
@pytest.mark.parametrize("kind", ["required", "format"])
def test_whatever_a_grammar_allows_is_read_as_calls_that_fit(name, added, kind):
    bound, rng = Bound(model_named(name, added), **REQUESTS[kind]), random.Random(name)
    calls = [("find", {"count": 1, "place": {"x": 1}, "tags": ["a"], "text": "a"})]
    sample = turn_with(bound, calls) + '{"name": "Oslo"}'
    for _ in range(4):
        while has_stray_tag(bound.model, ids := bound.walk(rng, sample)):
            pass
        reply = bound.read(ids)
        for tool, arguments in reply.calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[tool]).is_valid(arguments), bytes_of(ids)
        if reply.calls or kind == "required":
            assert reply.calls, bytes_of(ids)
            assert not reply.content.strip(), bytes_of(ids)
        else:
            jsonschema.validate(json.loads(reply.content), ANSWER_SCHEMA)


def has_stray_tag(model, ids):
    """Whether a value holds an argument's own tag, which may read as a missing closer."""
    tags = model.format._choice.call_format.syntax.arguments
    if not isinstance(tags, Tags):
        return False
    text = model.renderer.tokenizer.backend.decode(ids, skip_special_tokens=False)
    key, end = tags.key.strip(), tags.end.strip()
    found = re.findall(f"{re.escape(key)}|{re.escape(end)}", text)
    return found != [key, end] * (len(found) // 2)


def bytes_of(ids):
    return b"".join(bytes([token]) if token < 256 else b"<%d>" % token for token in ids)


def test_a_string_in_a_json_value_may_hold_a_key_tag():
    arguments = {"count": 1, "tags": ["a<arg_key>flag</arg_key><arg_value>b"], "text": "a"}
    bound = Bound(model_named("glm45", added=False), **REQUESTS["required"])
    ids = bound.taken(turn_with(bound, [("find", arguments)]))
    assert bound.read(ids).calls == (("find", arguments),)
