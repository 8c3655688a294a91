import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from render_serve.dialects.chat.reader import read_chat, read_message, read_messages
from render_serve.dialects.chat.schema import ChatRequest
from render_serve.dialects.completions.reader import read_completion
from render_serve.dialects.fields import Fields, Rules
from render_serve.protocol.conversation import (
    InlineImage,
    Message,
    ToolCall,
    ToolChoice,
    Truncation,
)
from render_serve.protocol.errors import LimitError, RenderError
from tests.support.dialects import HI, IMAGE, TOOL


def chat(**fields):
    return read_chat({"messages": HI, **fields})


def message(**fields):
    return {"messages": [*HI, {"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        (message(role=None), "messages[1].role"),
        (message(role="", content="x"), "messages[1].role"),
        (message(content=7), "messages[1].content"),
        (message(content=[{"type": "text"}]), "messages[1].content[0].text"),
        (message(content=[{"type": "smell"}]), "messages[1].content[0].type"),
        (message(tool_calls=[{"function": {}}]), "messages[1].tool_calls[0].function.name"),
        (message(tool_calls=[{"type": "custom"}]), "messages[1].tool_calls[0].type"),
        (message(content="x", tool_call_id=4), "messages[1].tool_call_id"),
        (message(reasoning="a", reasoning_content="b"), "messages[1].reasoning_content"),
        (message(tools=[{}]), "messages[1].tools[0].function"),
        ({"tools": [TOOL, {"function": {"name": ""}}]}, "tools[1].function.name"),
        (
            {"tools": [{"function": {"name": "a", "parameters": []}}]},
            "tools[0].function.parameters",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": float("inf")}, "max_tokens"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop_token_ids": [1, -1]}, "stop_token_ids[1]"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"logit_bias": {"7": 101}}, "logit_bias.7"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"thinking": {"type": "enabled"}, "enable_thinking": False}, "enable_thinking"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"documents": ["text"]}, "documents[0]"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"best_of": 3}, "best_of"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"kv_transfer_params": {"prompt_token_ids": [1]}}, "kv_transfer_params.prompt_token_ids"),
    ],
)
def test_a_bad_field_is_refused_by_its_path(fields, param):
    with pytest.raises(RenderError) as caught:
        chat(**fields)
    assert caught.value.param == param
    assert caught.value.message.startswith(param + " ")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [1, True]}, "prompt[1]"),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": [[1, 2**40]]}, "prompt[0][1]"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "end"}, "suffix"),
    ],
)
def test_a_bad_completion_field_is_refused_by_its_path(fields, param):
    with pytest.raises(RenderError) as caught:
        read_completion({"prompt": "a", **fields})
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"messages": HI * 3}, "--max-messages"),
        ({"tools": [TOOL] * 3}, "--max-tools"),
        ({"n": 3}, "--max-n"),
    ],
)
def test_limits_name_their_flag(fields, flag):
    body = {"messages": HI, **fields}
    read_chat(body, Rules(3, 3, 3))
    with pytest.raises(LimitError, match=flag):
        read_chat(body, Rules(2, 2, 2))


def test_nulls_and_unknown_fields_change_nothing():
    nulls = dict.fromkeys(ChatRequest.model_fields)
    noisy = dict.fromkeys(["name", "tool_calls", "refusal", "audio", "function_call", "reasoning"])
    body = {**nulls, "messages": [HI[0] | noisy], "nvext": {"a": 1}, "user": "u", "store": False}
    assert read_chat(body) == chat()


def test_a_history_is_read_as_sent_and_left_unchanged():
    calls = [{"id": "c", "type": "function", "function": {"name": "count", "arguments": '{"a'}}]
    parts = [{"type": "text", "text": ""}, IMAGE, "bare", {"text": "untyped"}]
    body = {
        "messages": [
            {"role": "user", "content": parts, "name": "ann", "task": "x", "cache_control": {}},
            {"role": "assistant", "tool_calls": calls, "reasoning_content": "Hm."},
            {"role": "tool", "tool_call_id": "c", "content": "41"},
            {"role": "assistant", "content": None, "refusal": "No."},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
        "truncate_prompt_tokens": 9,
    }
    before = copy.deepcopy(body)
    (conversation,) = read_chat(body).prompts
    image = InlineImage(IMAGE["image_url"]["url"], "messages[0].content[1]")
    content = ("", image, "bare", "untyped")
    assert conversation.messages == [
        Message("user", content, name="ann", extra={"task": "x"}),
        Message("assistant", None, (ToolCall("c", "count", '{"a'),), "Hm."),
        Message("tool", "41", tool_call_id="c"),
        Message("assistant", "No."),
    ]
    assert conversation.tools is body["tools"]
    assert conversation.tool_choice == ToolChoice("named", "count")
    assert conversation.truncation == Truncation(9)
    assert body == before


def test_only_the_fields_that_were_sent_override_the_models_defaults():
    call = chat(temperature=0, max_tokens=5, max_completion_tokens=7.0, seed=-1, logprobs=True)
    assert call.sampling == {"temperature": 0.0, "max_tokens": 7, "logprobs": 0}


_VALUES = st.sampled_from([None, "", "user", "text", 3, [], ["part"]])
_KEYS = st.sampled_from(["role", "content", "tool_call_id", "name", "other"])


@given(st.dictionaries(_KEYS, _VALUES), st.booleans())
def test_the_short_cuts_agree_with_the_general_reader(item, plain):
    item = {"role": "tool", "content": "x", **item} if plain else item

    def outcome(read):
        try:
            return read()
        except RenderError as error:
            return error.message

    quick = outcome(lambda: read_messages([item], "messages")[0])
    assert quick == outcome(lambda: read_message(Fields(item, "messages[0]")))
