import pytest

from render_serve.dialects.fields import Rules
from render_serve.dialects.responses.reader import read_responses
from render_serve.protocol.conversation import Message, ToolCall, ToolChoice, Truncation
from render_serve.protocol.errors import RenderError
from tests.support.dialects import RESPONSES_TOOL, SCHEMA, TOOL


def said(role, text, kind="input_text"):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def test_a_coding_agents_request():
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "definition": "s: /./"},
    }
    depot = {
        "type": "namespace",
        "name": "depot",
        "description": "Depot.",
        "tools": [RESPONSES_TOOL],
    }
    call = read_responses(
        {
            "instructions": "Keep stock.",
            "input": [
                said("developer", "Read only."),
                {"role": "user", "content": "Count."},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
                said("assistant", "Looking.", "output_text"),
                {"type": "function_call", "call_id": "a", "name": "count", "namespace": "depot"},
                {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
                {"type": "function_call_output", "call_id": "a", "output": "41"},
                {"type": "custom_tool_call_output", "call_id": "b", "output": []},
                {"type": "reasoning", "summary": [], "encrypted_content": "zzz"},
                {"type": "web_search_call"},
                said("assistant", "41.", "output_text"),
            ],
            "tools": [RESPONSES_TOOL, {"type": "web_search"}, depot, patch],
            "tool_choice": {"type": "custom", "name": "patch"},
            "reasoning": {"effort": "low", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "truncation": "auto",
            "prompt_cache_key": "k",
            "store": False,
        }
    )
    (conversation,) = call.prompts
    calls = (ToolCall("a", "depot__count", None), ToolCall("b", "patch", {"input": "+x"}))
    assert conversation.messages == [
        Message("system", "Keep stock."),
        Message("developer", "Read only."),
        Message("user", "Count."),
        Message("assistant", "Looking.", calls, "Hm."),
        Message("tool", "41", tool_call_id="a"),
        Message("tool", "", tool_call_id="b"),
        Message("assistant", "41."),
    ]
    plain, spaced, custom = conversation.tools
    assert plain == TOOL
    assert spaced["function"]["name"] == "depot__count"
    assert spaced["function"]["description"] == "Depot.\nCount stock."
    assert "s: /./" in custom["function"]["parameters"]["properties"]["input"]["description"]
    assert conversation.tool_choice == ToolChoice("named", "patch")
    assert (conversation.reasoning_effort, call.trims_history) == ("low", True)
    warnings = dict(call.warnings)
    assert list(warnings) == ["items_skipped", "tools_skipped", "tool_grammar_ignored"]
    assert "'encrypted reasoning', 'web_search_call'" in warnings["items_skipped"]
    assert "'web_search'" in warnings["tools_skipped"]


def test_text_after_a_call_does_not_part_it_from_its_result():
    items = [
        said("assistant", "One."),
        {"type": "function_call", "call_id": "a", "name": "count", "arguments": "{}"},
        said("assistant", "Two."),
        {"type": "function_call_output", "call_id": "a", "output": "41"},
    ]
    turn, result = read_responses({"input": items}).prompts[0].messages
    assert (turn.content, len(turn.tool_calls), result.role) == (("One.", "Two."), 1, "tool")


@pytest.mark.parametrize("status", ["incomplete", "completed"])
def test_only_an_answer_that_was_cut_short_is_continued(status):
    items = [said("user", "Count."), said("assistant", "One,") | {"status": status}]
    continued = read_responses({"input": items}).prompts[0].continue_final_message
    assert continued == (status == "incomplete")


def test_matching_vllm_keeps_one_part_of_an_answer_and_says_so():
    answer = said("assistant", "One.", "output_text")
    answer["content"] *= 2
    call = read_responses({"input": [answer]}, Rules(match_vllm=True))
    assert call.prompts[0].messages == [Message("assistant", "One.")]
    assert [warning.code for warning in call.warnings] == ["items_skipped"]


def test_matching_vllm_truncates_by_tokens():
    call = read_responses({"input": "Hi", "truncation": "auto"}, Rules(match_vllm=True))
    assert (call.prompts[0].truncation, call.trims_history) == (Truncation(-1, "left"), False)


def test_tools_may_be_declared_in_an_item():
    item = {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]}
    call = read_responses({"input": [item, said("user", "Count.")]})
    assert (call.prompts[0].tools, call.warnings) == ([TOOL], [])


def test_a_text_format_takes_the_chat_form():
    wanted = {"name": "n", "schema": SCHEMA}
    call = read_responses({"input": "a", "text": {"format": {"type": "json_schema", **wanted}}})
    assert call.prompts[0].response_format == {"type": "json_schema", "json_schema": wanted}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{}]}]}, "tools[0].tools[0].name"),
        ({"tools": [RESPONSES_TOOL, {"type": "custom", "name": "count"}]}, "tools[1].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
    ],
)
def test_a_bad_field_is_refused_by_its_path(fields, param):
    with pytest.raises(RenderError) as caught:
        read_responses({"input": "Hi", **fields})
    assert caught.value.param == param


def test_compaction_that_is_not_done_earns_a_warning():
    call = read_responses({"input": "Hi", "context_management": [{"type": "compaction"}]})
    assert [warning.code for warning in call.warnings] == ["context_management_ignored"]
