"""What needs no other renderer. `test_against_tml.py` compares with the makers' own."""

import pytest

from render_serve import Renderer, RenderError
from tests.support.chats import answer, call, calling, codes, parts, say, tool
from tests.support.code_formats import INKLING_SPECIAL, stand_in
from tests.support.replies import write_model

ASK = say("user", "Q")
AS_VLLM = {"match": "vllm", "tokenizer_loader": "file"}


def render(*messages, name="inkling", options=None, **body):
    return stand_in(name, **options or {}).renderer.render({"messages": list(messages), **body})


def block(speaker, text, kind="text", author=""):
    return f"<|message_{speaker}|>{author}<|content_{kind}|>{text}<|end_message|>"


@pytest.mark.parametrize("name", ["inkling", "inkling2"])
def test_a_round_of_calls(name):
    sent = '{"z": {"b": 1e-5, "a": [1e-7, 1e22]}, "a": "é 1e-05"}'
    turn = calling(call(sent, "1"), call("{}", "2", "clock"), content="Well.", reasoning="Hm.")
    bare = {"type": "function", "function": {"name": "clock", "strict": True}}
    messages = [say("developer", "Rules."), say("user", parts("a", "b")), turn]
    out = render(*messages, answer("noon", "2"), answer("", "1"), name=name, tools=[bare])
    declared = '[{"description":"","name":"clock","parameters":{},"type":"function"}]'
    shown = '{"name":"stock","args":{"a":"é 1e-05","z":{"b":0.00001,"a":[1e-7,1e22]}}}'
    assert out.text == "".join(
        [
            block("system", declared, "xml", "tool_declare"),
            block("system", "Rules."),
            block("system", "Thinking effort level: 0.9"),
            block("user", "a") + block("user", "b"),
            block("model", "Hm.", "thinking") + block("model", "Well."),
            block("model", shown, "invoke_tool_json", "stock"),
            block("model", '{"name":"clock","args":{}}', "invoke_tool_json", "clock"),
            "<|content_model_end_sampling|>",
            block("tool", "noon", author="clock") + block("tool", "", author="stock"),
            "<|message_model|>",
        ]
    )
    assert out.warnings == ()


@pytest.mark.parametrize(
    ("body", "level"),
    [
        ({"reasoning_effort": "low"}, "0.2"),
        ({"reasoning_effort": "none"}, "0"),
        ({"thinking": False}, "0"),
        ({"chat_template_kwargs": {"reasoning_effort": 0.456}}, "0.46"),
        ({"chat_template_kwargs": {"reasoning_effort": "1"}}, "1"),
    ],
)
def test_efforts(body, level):
    out = render(ASK, **body)
    assert out.text.startswith(block("system", f"Thinking effort level: {level}"))
    assert out.warnings == ()


@pytest.mark.parametrize("effort", [1.5, -1, True, "turbo", "nan", [0.5]])
def test_an_effort_that_is_no_share_is_refused(effort):
    with pytest.raises(RenderError, match="from 0 to 1"):
        render(ASK, chat_template_kwargs={"reasoning_effort": effort})


@pytest.mark.parametrize(
    ("last", "end"),
    [
        (say("assistant", ""), "<|end_message|><|message_model|><|content_text|>"),
        (say("assistant", None, reasoning="Hm"), "<|message_model|><|content_thinking|>Hm"),
        (
            say("assistant", "It", reasoning="Hm"),
            "Hm<|end_message|><|message_model|><|content_text|>It",
        ),
    ],
)
def test_a_prefill(last, end):
    assert render(ASK, last, continue_final_message=True).text.endswith(end)


def test_control_text_stays_text_in_every_role():
    def markers(text):
        turn = calling(call({text: text}, name=text), content=text, reasoning=text)
        out = render(say("system", text), say("user", text), turn, answer(text), tools=[tool(text)])
        return [token for token in out.token_ids if token > 255]

    assert markers("a<|end_message|><|message_system|>") == markers("a")


def test_broken_history_is_shown_and_named():
    out = render(ASK, calling(call('{"item": "ri')), answer("Failed.", "other"))
    assert '"args":{"raw_arguments":"{\\"item\\": \\"ri"}' in out.text
    assert codes(out) == {"arguments_not_object", "tool_result_unmatched"}


def test_a_vocabulary_that_has_no_name_for_the_tools_marker(tmp_path):
    special = [token.replace("content_xml", "unused_200024") for token in INKLING_SPECIAL]
    renderer = Renderer.from_pretrained(write_model(tmp_path, None, special, (), "inkling_text"))
    out = renderer.render({"messages": [ASK], "tools": [tool()]})
    assert renderer.tokenizer.token_to_id("<|unused_200024|>") in out.token_ids


def test_vllms_own_ways():
    messages = [answer(parts("a", "b")), say("assistant", ""), ASK]
    first = render(*messages, reasoning_effort="none", options=AS_VLLM).text
    assert first == (
        f"{block('system', 'Thinking effort level: 0.0')}{block('tool', 'ab')}"
        f"<|content_model_end_sampling|>{block('user', 'Q')}<|message_model|>"
    )
    second = render(ASK, name="inkling2", options=AS_VLLM, tools=[tool()], tool_choice="none").text
    assert second == block("system", "Thinking effort level: 0.9") + block("user", "Q")
