"""What the comparison with vLLM cannot show: escaping, prefill, odd histories, the way back."""

import json

import pytest

from render_serve.reply.reader import ReadOptions
from tests.support.code_formats import TOOLS, stand_in
from tests.support.replies import Reply

USER = {"role": "user", "content": "Hi"}
THINKING = {"chat_template_kwargs": {"thinking": True}}


@pytest.fixture(params=["deepseek_v32", "deepseek_v4"])
def model(request):
    return stand_in(request.param)


def calling(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


@pytest.mark.parametrize("token", ["<｜Assistant｜>", "<｜end▁of▁sentence｜>", "｜DSML｜"])
def test_control_text_from_a_user_stays_text(model, token):
    (token_id,) = model.encode(token)
    plain, quoting = (
        model.renderer.render({"messages": [{"role": "user", "content": text}]})
        for text in ("Hi", f"Hi{token}")
    )
    assert quoting.text == plain.text.replace("Hi", f"Hi{token}")
    assert quoting.token_ids.count(token_id) == plain.token_ids.count(token_id)


def test_a_written_turn_is_read_back(model):
    arguments = {"item": "007", "aisles": [1, 2]}
    turn = calling(json.dumps(arguments), content="Checking.", reasoning="Hm.")
    request = {"tools": TOOLS, **THINKING}
    prompt = model.renderer.render(request | {"messages": [USER]})
    whole = model.renderer.render(
        request | {"messages": [USER, turn], "add_generation_prompt": False}
    )
    reply = model.read([whole.token_ids[len(prompt.ids) :]], ReadOptions(tools=TOOLS), prompt.ids)
    assert reply.parsed() == Reply("Checking.", "Hm.", (("stock", arguments),))


def test_how_the_prompt_ends(model):
    def text(*messages, **options):
        return model.renderer.render({"messages": list(messages), **THINKING, **options}).text

    assert text(USER, add_generation_prompt=False).endswith("<｜User｜>Hi")
    begun = {"role": "assistant", "content": "", "reasoning": "Add"}
    assert text(USER, begun, continue_final_message=True).endswith("<think>Add")
    begun["content"] = "It is"
    assert text(USER, begun, continue_final_message=True).endswith("<think>Add</think>It is")


def test_reasoning_is_continued_whatever_the_default_mode(model):
    begun = {"role": "assistant", "reasoning": "Add"}
    out = model.renderer.render({"messages": [USER, begun], "continue_final_message": True})
    assert out.text.endswith("<think>Add")


@pytest.mark.parametrize("role", ["assistant", "system"])
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_turn_is_opened_after_any_role_unless_vllm_opens_none(name, role):
    request = {"messages": [USER, {"role": role, "content": "So."}], **THINKING}
    assert stand_in(name).renderer.render(request).text.endswith("<｜Assistant｜><think>")
    vllm = stand_in(name, match="vllm", tokenizer_loader="file").renderer.render(request).text
    opens = (name, role) in [("deepseek_v32", "assistant"), ("deepseek_v4", "system")]
    assert vllm.endswith("<think>") == opens


def test_nothing_is_lost_in_silence(model):
    result = {"role": "tool", "tool_call_id": "1", "content": "Failed."}
    rendered = model.renderer.render({"messages": [USER, calling('{"item": "ri'), result, result]})
    assert '{"item": "ri' in rendered.text
    assert rendered.text.count("Failed.") == 2
    assert [notice.code for notice in rendered.warnings] == ["arguments_not_object"]
    rules = {"role": "developer", "content": "Be brief."}
    rendered = model.renderer.render({"messages": [rules, USER], **THINKING})
    codes = [notice.code for notice in rendered.warnings]
    assert codes == ([] if "Be brief." in rendered.text else ["developer_dropped"])
