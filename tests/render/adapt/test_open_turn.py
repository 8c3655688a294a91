import pytest

from tests.support.chat_templates import QUIRKS
from tests.support.chats import answer, call, calling, codes, say

INLINE, CUED = QUIRKS["inline_results"], QUIRKS["cued"]
ASK, ANSWER = say("user", "Q"), say("assistant", "A")
SPOKEN = [ASK, calling(call("{}"), content="Checking."), answer("41")]


@pytest.mark.parametrize(("thinking", "tags"), [(True, ""), (False, "<plan></plan>")])
def test_text_that_closes_the_turn_after_a_result_gets_a_new_header(render, thinking, tags):
    out = render(INLINE, *SPOKEN, thinking=thinking)
    assert out.text.endswith(f"(41)Checking.<|close|><|open|>assistant\n{tags}")
    assert codes(out) == {"turn_opened"}


def test_a_turn_that_is_still_open_after_a_result_is_left(render):
    out = render(INLINE, ASK, calling(call("{}")), answer("41"))
    assert out.text.endswith("(41)")
    assert out.warnings == ()


def test_a_turn_that_is_still_open_after_a_call_gets_a_result(render):
    template = INLINE + "{{ '<|result|>' if messages[-1].tool_calls }}"
    out = render(template, ASK, calling(call("{}")))
    assert out.text == render(template, ASK, calling(call("{}")), answer("")).text
    assert codes(out) == {"turn_added"}


@pytest.mark.parametrize("last", [ANSWER, say("system", "A")])
def test_a_last_turn_that_is_not_a_users(render, last):
    assert render(INLINE, ASK, last).text.endswith("A<|close|><|open|>assistant\n")
    out = render(CUED, ASK, last)
    assert out.text == "[ASK]Q[/ASK]A</s>[ASK][/ASK]"
    assert codes(out) == {"turn_added"}


def test_a_header_that_depends_on_the_messages_is_not_doubled(render):
    template = INLINE.replace(" and messages[-1].role == 'user'", "") + (
        "{{ 'again:' if add_generation_prompt and messages | length > 1 }}"
    )
    assert render(template, ASK, ANSWER).text.endswith("A<|close|><|open|>assistant\nagain:")


@pytest.mark.parametrize(
    "how",
    [{"add_generation_prompt": False}, {"options": {"match": "vllm", "tokenizer_loader": "file"}}],
)
def test_it_stays_closed_if_asked_and_as_vllm_leaves_it(render, how):
    assert render(INLINE, *SPOKEN, **how).text.endswith("Checking.<|close|>")
    assert render(CUED, ASK, ANSWER, **how).text.endswith("A</s>")
