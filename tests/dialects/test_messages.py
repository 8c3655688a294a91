import pytest

from render_serve.dialects.fields import Rules
from render_serve.dialects.messages.reader import read_anthropic
from render_serve.protocol.conversation import Media, Message, ToolCall, ToolChoice
from render_serve.protocol.errors import RenderError
from tests.support.dialects import ANTHROPIC_TOOL, HI, SCHEMA, TOOL

BILLING = "x-anthropic-billing-header: cc_version=1; cch=abc;"


def text(value):
    return {"type": "text", "text": value, "cache_control": {"type": "ephemeral"}}


def read(**fields):
    call = read_anthropic({"messages": HI, **fields})
    return call, call.prompts[0], [warning.code for warning in call.warnings]


def test_a_coding_agents_request():
    use = {"type": "tool_use", "id": "t1", "name": "count", "input": {"item": "bolt"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    picture = {"type": "image", "source": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("41"), picture]}
    call, conversation, warnings = read(
        system=[text(BILLING), text("Keep stock."), text("Be brief.")],
        messages=[
            {"role": "user", "content": [text("Count.")]},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking"}, use]},
            {"role": "user", "content": [text("And nuts?"), result | {"is_error": True}]},
            {"role": "system", "content": "A tool is offline."},
        ],
        tools=[ANTHROPIC_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"effort": "high"},
        stop_sequences=["END"],
        metadata={"user_id": "u"},
        context_management={"edits": []},
    )
    media = Media("image", "messages[2].content[1].content[1]")
    assert conversation.messages == [
        Message("system", ("Keep stock.", "Be brief.")),
        Message("user", "Count."),
        Message("assistant", None, (ToolCall("t1", "count", {"item": "bolt"}),), "Hm."),
        Message("tool", ("Error: 41", media), tool_call_id="t1"),
        Message("user", "And nuts?"),
        Message("system", "A tool is offline."),
    ]
    assert conversation.tools == [TOOL]
    assert conversation.tool_choice == ToolChoice("required")
    assert (conversation.thinking, conversation.reasoning_effort) == (True, "high")
    assert (call.stop, call.reply.parallel_tool_calls) == (("END",), False)
    assert warnings == [
        "billing_header_dropped",
        "is_error_as_text",
        "blocks_skipped",
        "tools_skipped",
        "thinking_budget_ignored",
    ]


def test_text_after_the_billing_line_is_kept():
    assert read(system=f"{BILLING}\nKeep stock.")[1].messages[0] == Message("system", "Keep stock.")
    assert read(system=BILLING)[1].messages == [Message("user", "Hi")]


def test_text_documents_are_text_and_others_are_media():
    plain = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Ten."}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    (message,) = read(messages=[{"role": "user", "content": [plain, pdf]}])[1].messages
    assert message.content == ("Notes", "Ten.", Media("file", "messages[0].content[1]"))


def test_a_final_assistant_turn_is_continued():
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    assert read(messages=messages)[1].continue_final_message
    assert not read(messages=messages, add_generation_prompt=True)[1].continue_final_message


def test_matching_vllm_joins_system_blocks_as_it_does():
    body = {
        "system": [text("a"), text("b")],
        "messages": [*HI, {"role": "assistant", "content": "W"}],
    }
    (conversation,) = read_anthropic(body, Rules(match_vllm=True)).prompts
    assert conversation.messages[0].content == "ab"
    assert not conversation.continue_final_message


def test_an_output_format_takes_the_chat_form():
    conversation = read(output_config={"format": {"type": "json_schema", "schema": SCHEMA}})[1]
    assert conversation.response_format["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            "messages[0].content[0].tool_use_id",
        ),
        ({"system": 3}, "system"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_field_is_refused_by_its_path(fields, param):
    with pytest.raises(RenderError) as caught:
        read(**fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (None, "Error"),
        ("No such shelf.", "Error: No such shelf."),
        ("KeyError('bolt')", "KeyError('bolt')"),
        ("<tool_use_error>No.</tool_use_error>", "<tool_use_error>No.</tool_use_error>"),
    ],
)
def test_the_model_is_told_that_a_tool_failed(content, shown):
    result = {"type": "tool_result", "tool_use_id": "t", "content": content, "is_error": True}
    body = {"messages": [{"role": "user", "content": [result]}]}
    assert read_anthropic(body).prompts[0].messages[0].content == shown
    matched = read_anthropic(body, Rules(match_vllm=True))
    assert matched.prompts[0].messages[0].content == (content or "")
    assert [warning.code for warning in matched.warnings] == ["is_error_ignored"]


def test_a_tools_examples_are_not_lost_in_silence():
    _, _, warnings = read(tools=[ANTHROPIC_TOOL | {"input_examples": [{"item": "bolt"}]}])
    assert warnings == ["tool_examples_skipped"]


def test_blocks_add_and_remove_tools():
    def change(kind, name, **schema):
        defined = {"type": "tool_definition", "definition": {"name": name, **schema}}
        tool = defined if schema else {"type": "tool_reference", "name": name}
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [
        change("removal", "gone"),
        change("removal", "back"),
        change("addition", "back"),
        change("addition", "new", description="New."),
        change("addition", "changed", description="Changed."),
    ]
    _, conversation, warnings = read(
        messages=[*HI, {"role": "system", "content": changes}],
        tools=[{"name": name} for name in ("gone", "back", "changed")],
    )
    assert [tool["function"] for tool in conversation.tools] == [
        {"name": "back"},
        {"name": "new", "description": "New."},
        {"name": "changed", "description": "Changed."},
    ]
    assert (len(conversation.messages), warnings) == (1, [])


def test_a_summary_is_shown_and_edits_of_the_history_are_not_made():
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    _, conversation, warnings = read(messages=[summary, *HI], context_management=edits)
    assert conversation.messages[0] == Message("assistant", "So far.")
    assert warnings == ["context_management_ignored"]


def test_a_system_message_can_expire_and_set_the_effort():
    def reminder(words):
        return {"role": "system", "content": words, "clear_at": "next_user_message"}

    effort = {"role": "system", "output_config": {"effort": "low"}}
    _, conversation, _ = read(
        messages=[*HI, reminder("Old."), effort, *HI, reminder("New.")],
        output_config={"effort": "high"},
    )
    assert [message.content for message in conversation.messages] == ["Hi", "Hi", "New."]
    assert conversation.reasoning_effort == "low"
