"""Each parameter of the SDKs and of vLLM is honoured, refused, warned about or without effect.

A new one fails here until it has a place in one of the four tables.
"""

import ast
import functools
import typing

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from render_serve import RenderError
from render_serve.pipeline.body import Body
from render_serve.pipeline.prepare import PrepareOptions, read_request
from tests.support.data import ROOT
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SCHEMA,
    SIMPLE,
    TOOL,
    agent_renderer,
)

SDK_TYPES = {
    CHAT: [chat.CompletionCreateParamsStreaming],
    COMPLETIONS: [completions.CompletionCreateParamsStreaming],
    RESPONSES: [responses.ResponseCreateParamsStreaming],
    MESSAGES: [messages.MessageCreateParamsStreaming, beta_messages.MessageCreateParamsStreaming],
}
VLLM_MODELS = {
    CHAT: ("openai/chat_completion", "ChatCompletionRequest"),
    COMPLETIONS: ("openai/completion", "CompletionRequest"),
    RESPONSES: ("openai/responses", "ResponsesRequest"),
    MESSAGES: ("anthropic", "AnthropicMessagesRequest"),
}
# Objects whose fields differ in kind, and are listed one by one. Of `tools`, the client's own.
OPENED = ("reasoning", "text", "thinking", "output_config", "stream_options", "tools")
OPENED += ("resumption", "prompt_cache_options")
CLIENT_TOOLS = {"function", "custom", "namespace", "tool_search"}
TOOLS = {CHAT: TOOL, RESPONSES: RESPONSES_TOOL, MESSAGES: ANTHROPIC_TOOL}
OTHER = [{"role": "user", "content": "Other"}]
FORMAT = {"type": "json_schema", "schema": SCHEMA}


class With(typing.NamedTuple):
    """A sample that needs other fields beside it."""

    value: object
    others: dict


def each(names, sample):
    return dict.fromkeys(names.split(), sample)


def tool(**fields):
    return {"tools": [fields]}


# Each has a sample for each name. A key of a path and a name holds for that API alone.
HONOURED = {
    **each("temperature top_p min_p repetition_penalty", 0.5),
    **each("frequency_penalty presence_penalty", 0.5),
    **each("max_tokens max_completion_tokens max_output_tokens min_tokens", 3),
    **each("n seed top_k priority prompt_logprobs", 2),
    **each("stream echo logprobs ignore_eos add_special_tokens", True),
    **each("include_stop_str_in_output continue_final_message", True),
    **each("return_token_ids return_tokens_as_token_ids return_prompt_text", True),
    **each("parallel_tool_calls include_reasoning skip_special_tokens", False),
    **each("model input instructions system chat_template", "other"),
    **each("request_id cache_salt tools.name tools.description", "other"),
    **each("reasoning_effort reasoning.effort output_config.effort", "low"),
    **each("stop stop_sequences", ["."]),
    **each("text.format output_config.format", FORMAT),
    **each("tools.parameters tools.input_schema", {"type": "object"}),
    "messages": OTHER,
    "prefix_token_ids": [5],
    "return_assistant_tokens_mask": True,
    (COMPLETIONS, "prompt"): "other",
    (COMPLETIONS, "logprobs"): 2,
    (COMPLETIONS, "add_special_tokens"): False,
    "top_logprobs": With(2, {"logprobs": True}),
    "logit_bias": {"5": 1},
    "stop_token_ids": [5],
    "response_format": {"type": "json_object"},
    "structured_outputs": {"regex": "a"},
    "stream_options.include_usage": True,
    "include": ["message.output_text.logprobs"],
    "truncation": "auto",
    "truncate_prompt_tokens": 2,
    "truncation_side": With("right", {"truncate_prompt_tokens": 2}),
    "add_generation_prompt": False,
    "documents": [{"text": "A hinge."}],
    "chat_template_kwargs": {"style": "short"},
    "thinking.type": "disabled",
    "tool_choice": "none",
    (MESSAGES, "tool_choice"): {"type": "none"},
    "tools.type": "custom",
    "tools.function": {"name": "other"},
    "tools.strict": True,
    "tools.execution": With("client", tool(type="tool_search")),
    "tools.tools": With([RESPONSES_TOOL], tool(type="namespace", name="shop")),
    (MESSAGES, "tools.defer_loading"): True,
    (RESPONSES, "tools.defer_loading"): With(
        True, {"tools": [RESPONSES_TOOL, {"type": "tool_search", "execution": "client"}]}
    ),
}
REFUSED = {
    **each("use_beam_search watermarking background", True),
    **each("suffix prompt_embeds previous_response_id conversation", "x"),
    **each("audio moderation web_search_options repetition_detection", {"a": 1}),
    **each("prompt container compaction thread", {"id": "x"}),
    **each("functions mcp_servers previous_input_messages", [{"name": "x"}]),
    **each("allowed_token_ids logprob_token_ids", [5]),
    **each("best_of thinking_token_budget", 2),
    "bad_words": ["x"],
    "function_call": "auto",
    "modalities": ["audio"],
    "prompt_cache_options.prewarm": True,
    "resumption.token": "x",
    (CHAT, "tools.type"): "custom",
    (COMPLETIONS, "prefix_token_ids"): [5],
    (COMPLETIONS, "return_assistant_tokens_mask"): True,
    "tools.custom": With({"name": "x"}, tool(type="custom")),
}
WARNED = {
    **each("verbosity text.verbosity", "low"),
    **each("reasoning.summary reasoning.generate_summary", "concise"),
    **each("return_token_offsets return_weight_versions tools.async", True),
    **each("vllm_xargs reasoning.experimental tools.output_schema", {"a": 1}),
    **each("kv_transfer_params ec_transfer_params", {"remote_port": 1}),
    "enable_response_messages": True,
    "routed_experts_prompt_start": 2,
    "reasoning.context": "current_turn",
    "reasoning.mode": "pro",
    "thinking.budget_tokens": With(1024, {"thinking": {"type": "enabled"}}),
    "thinking.display": With("omitted", {"thinking": {"type": "enabled"}}),
    "output_config.task_budget": {"type": "tokens", "total": 9},
    "resumption.type": "enabled",
    (RESPONSES, "store"): True,
    (RESPONSES, "context_management"): [{"type": "compaction"}],
    (MESSAGES, "context_management"): {"edits": [{"type": "clear_thinking_20251015"}]},
    (MESSAGES, "tools.type"): With("bash_20250124", tool(name="bash")),
    "tools.allowed_callers": ["programmatic"],
    "tools.input_examples": [{"item": "nut"}],
    "tools.format": With({"definition": "a"}, tool(type="custom", name="x")),
}
NO_EFFECT = {
    "accounts and logs": "user metadata safety_identifier user_profile_id workspace_id store "
    "billing_policy session_id diagnostics access_programs storage_routing betas",
    "where and how fast it runs": "service_tier speed inference_geo prediction "
    "server_timeout_minutes",
    "caching": "cache_control tools.cache_control prompt_cache_key prompt_cache_retention "
    "prompt_cache_options.mode prompt_cache_options.ttl "
    "prompt_cache_options.comparison_response_id",
    "how a stream is cut and padded": "stream_interval stream_options.include_obfuscation "
    "tools.eager_input_streaming",
    "only media, which has its own warning": "image media_io_kwargs mm_processor_kwargs "
    "mm_payload return_mm_kwargs",
    "only what is refused or left out": "length_penalty background_options max_tool_calls",
    "only a refusal or a bad signature, and we give neither": "fallbacks fallback_credit_token "
    "thinking.block_binding",
    "only tokenizers that are written in Python": "spaces_between_special_tokens",
}
INERT = {name for names in NO_EFFECT.values() for name in names.split()}


def objects_in(hint):
    nested = [found for arg in typing.get_args(hint) for found in objects_in(arg)]
    return [get_type_hints(hint)] if is_typeddict(hint) else nested


def words_in(hint):
    return {hint} if isinstance(hint, str) else set().union(*map(words_in, typing.get_args(hint)))


def sdk_parameters(path):
    names = set()
    for key, hint in (pair for sdk in SDK_TYPES[path] for pair in get_type_hints(sdk).items()):
        if key not in OPENED:
            names.add(key)
            continue
        for fields in objects_in(hint):
            if key != "tools" or words_in(fields["type"]) & CLIENT_TOOLS:
                names |= {f"{key}.{inner}" for inner in fields}
    return names


def vllm_parameters(path):
    """From its source, since it has an environment of its own."""
    folder, model = VLLM_MODELS[path]
    pattern = f".venv-vllm/lib/*/site-packages/vllm/entrypoints/{folder}/protocol.py"
    source = next(ROOT.glob(pattern), None) or pytest.skip("make test-all installs vLLM")
    (found,) = (n for n in ast.parse(source.read_text()).body if getattr(n, "name", "") == model)
    names = {field.target.id for field in found.body if isinstance(field, ast.AnnAssign)}
    return {name for name in names if name[0] != "_" and name not in OPENED}


@functools.cache
def model():
    return agent_renderer().served_as()


def read(path, body):
    return read_request(model(), path, Body(b"", body), PrepareOptions("generate"))


def with_and_without(path, name, sample):
    value, others = sample if isinstance(sample, With) else (sample, {})
    without = SIMPLE[path] | ({"tools": [TOOLS[path]]} if path in TOOLS else {}) | others
    key, _, inner = name.partition(".")
    if key == "tools":
        value = [without[key][0] | {inner: value}, *without[key][1:]]
    elif inner:
        value = without.get(key, {}) | {inner: value}
    return without | {key: value}, without


def is_as_listed(path, name):
    tables = (HONOURED, REFUSED, WARNED)
    listed = [
        (table, table[key]) for key in ((path, name), name) for table in tables if key in table
    ]
    if not listed:
        return name in INERT
    table, sample = listed[0]
    body, without = with_and_without(path, name, sample)
    try:
        call = read(path, body)
    except RenderError as error:
        return table is REFUSED and error.param.startswith(name.partition(".")[0])
    if table is REFUSED:
        return False
    plain = read(path, without)
    is_warned = bool(set(call.warnings) - set(plain.warnings))
    return is_warned if table is WARNED else call != plain and not is_warned


@pytest.mark.parametrize("parameters", [sdk_parameters, vllm_parameters])
@pytest.mark.parametrize("path", SIMPLE)
def test_no_parameter_is_ignored(path, parameters):
    names = parameters(path)
    assert len(names) > 15
    assert sorted(name for name in names if not is_as_listed(path, name)) == []


@pytest.mark.parametrize("path", SIMPLE)
def test_our_own_parameters_are_not_ignored_either(path):
    names = ("prefix_token_ids", "return_assistant_tokens_mask", "return_token_ids")
    assert [name for name in names if not is_as_listed(path, name)] == []


def test_asking_for_what_happens_anyway_earns_no_warning():
    reasoning = {"summary": "auto", "context": "auto", "mode": "standard"}
    tools = [RESPONSES_TOOL | {"allowed_callers": ["direct"], "async": False}]
    assert (
        read(RESPONSES, SIMPLE[RESPONSES] | {"reasoning": reasoning, "tools": tools}).warnings == []
    )
