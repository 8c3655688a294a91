"""Prompts that go on from sampled tokens, on small templates with the seams that real ones have."""

import json

import numpy as np
import pytest

from render_serve import RenderError
from render_serve.dialects.chat.reader import read_chat
from render_serve.protocol.rendered import KeptPrefix, Segment
from tests.support.chats import answer, call, calling, codes, load, say, tool, write_model

CALLS = (
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
TOOLS = "{% if tools %}<|open|>{{ tools | tojson }}<|close|>{% endif %}"
# A newline follows each end token, the date is shown, and reasoning is dropped after a question.
CLOSING = (
    "{{ strftime_now('%d %B') }}" + TOOLS + "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}"
    "{% endfor %}{% for m in messages %}<|open|>{{ m.role + '\n' }}"
    "{% if m.reasoning_content and loop.index0 > ns.asked %}"
    "<think>{{ m.reasoning_content + '\n' }}</think>{{ '\n' }}{% endif %}"
    "{{ m.content }}" + CALLS + "<|close|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant{{ '\n' }}{% endif %}"
)
# No token closes a turn: the model stops by opening the next one.
OPENING = (
    TOOLS + "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ONE_CALL = CLOSING.replace(
    "{{ m.content }}",
    "{% if (m.tool_calls or [])[1:] %}{{ raise_exception('one') }}{% endif %}{{ m.content }}",
)
ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>")
ASK, CALLED = say("user", "How many hinges?"), calling(call('{"item": "hinge"}'))
RESPELLED = '[stock {"item":"hinge"}]'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    special = ("<s>", "</s>", "<|open|>", "<|close|>", *ROLES)
    folder = write_model(tmp_path_factory.mktemp("model"), special=special)
    ids = [256 + special.index(token) for token in ("</s>", "<|close|>", "<|user|>", "<|tool|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


@pytest.fixture(scope="module")
def closing(folder):
    return load(folder, CLOSING)


@pytest.fixture(scope="module")
def opening(folder):
    return load(folder, OPENING)


def encode(renderer, text):
    return renderer.encoder.encode(text).ids.tolist()


def after(renderer, sampled, before=(ASK,)):
    prompt = renderer.render({"messages": list(before), "tools": [tool()]})
    return prompt.token_ids + encode(renderer, sampled)


def go_on(renderer, prefix, *messages, **fields):
    body = {"messages": list(messages), "tools": [tool()], **fields}
    out = renderer.render({**body, "prefix_token_ids": prefix})
    assert out.token_ids[: len(prefix)] == prefix
    assert out.kept_tokens == len(prefix)
    assert out.text == renderer.tokenizer.decode(out.token_ids)
    return out, renderer.tokenizer.decode(out.token_ids[len(prefix) :])


def remembered(renderer, prompt, sampled, count, *messages, **fields):
    """As the router does it, which knows where the new messages begin."""
    (chat,) = read_chat({"messages": list(messages), "tools": [tool()], **fields}).prompts
    segments = [Segment(np.array(ids, np.uint32)) for ids in (prompt, sampled)]
    return renderer.render_prompt(chat, prefix=KeptPrefix(segments, count))


RESULT = "\n<|open|>tool\n7<|close|>\n<|open|>assistant\n"
AGAIN = "\n<|open|>user\nWhy?<|close|>\n<|open|>assistant\n"
SEAMS = {
    "the newline after an end token": ("closing", RESPELLED + "<|close|>", CALLED, RESULT),
    "another stop token": ("closing", RESPELLED + "</s>", CALLED, RESULT),
    "cut in the answer": ("closing", "Sev", say("assistant", "Sev"), "<|close|>" + AGAIN),
    "cut in the reasoning": (
        "closing",
        "<think>Let me",
        say("assistant", "", reasoning="Let me"),
        "\n</think>\n<|close|>" + AGAIN,
    ),
    "cut by a stop string": ("closing", "7 STOP", say("assistant", "7 "), "<|close|>" + AGAIN),
    "an empty answer": ("closing", "<|close|>", say("assistant", ""), AGAIN),
    "a stop that opens the turn": ("opening", RESPELLED + "<|tool|>", CALLED, "7<|assistant|>"),
    "the wrong one": ("opening", RESPELLED + "<|user|>", CALLED, "<|tool|>7<|assistant|>"),
    "none": ("opening", "Sev", say("assistant", "Sev"), "<|user|>Why?<|assistant|>"),
}


@pytest.mark.parametrize("name", SEAMS)
def test_seams(name, request):
    template, sampled, reply, wanted = SEAMS[name]
    renderer = request.getfixturevalue(template)
    messages = [ASK, reply, answer("7") if reply is CALLED else say("user", "Why?")]
    prefix = after(renderer, sampled)
    out, new = go_on(renderer, prefix, *messages)
    assert new == wanted
    assert "prefix_differs" not in codes(out)
    own = encode(renderer, sampled)
    assert remembered(renderer, prefix[: -len(own)], own, 2, *messages).token_ids == out.token_ids


def test_reasoning_that_the_template_would_drop_is_kept_with_a_warning(closing):
    reply = say("assistant", "Seven.", reasoning="Count them.")
    prefix = after(closing, "<think>Count them.\n</think>\nSeven.<|close|>")
    out, new = go_on(closing, prefix, ASK, reply, say("user", "Why?"))
    assert new == AGAIN
    assert "reasoning_kept" in codes(out)
    assert "reasoning_dropped" not in codes(out)


def test_a_rollout_of_several_turns_has_the_mask_of_what_was_sampled(closing):
    messages, prefix, wanted = [ASK], [], []
    for sampled, reply, new in (
        (RESPELLED + "<|close|>", CALLED, answer("")),
        ("Seven.</s>", say("assistant", "Seven."), say("user", "Seven.")),
        ("Ye", say("assistant", "Ye"), say("user", "<|close|>\n<|open|>assistant\nYe")),
    ):
        body = {"messages": messages, "tools": [tool()], "prefix_token_ids": prefix}
        prompt, own = closing.render(body).token_ids, encode(closing, sampled)
        wanted += [0] * (len(prompt) - len(prefix)) + [1] * len(own)
        messages, prefix = [*messages, reply, new], prompt + own
    out, _ = go_on(closing, prefix, *messages, return_assistant_tokens_mask=True)
    assert out.assistant_tokens_mask == wanted + [0] * (len(out.ids) - len(wanted))
    assert out.token_ids[len(prefix) :].count(closing.tokenizer.token_to_id("<|close|>")) == 2


def test_new_messages_may_hold_replies_that_were_not_sampled(closing):
    added = [answer("7"), say("assistant", "Seven."), say("user", "Why?")]
    _, new = go_on(closing, after(closing, RESPELLED + "<|close|>"), ASK, CALLED, *added)
    assert new == RESULT + "Seven.<|close|>" + AGAIN


def test_calls_that_the_template_would_split_are_not_repeated(folder):
    renderer = load(folder, ONE_CALL)
    both = calling(call('{"item": "hinge"}', "a"), call('{"item": "bolt"}', "b"))
    prefix = after(renderer, RESPELLED + '[stock {"item":"bolt"}]<|close|>')
    _, new = go_on(renderer, prefix, ASK, both, answer("6", "a"), answer("7", "b"))
    assert new == "\n<|open|>tool\n6<|close|>" + RESULT


def test_a_reply_that_was_cut_can_be_continued(closing):
    begun = [ASK, say("assistant", "There are")]
    _, new = go_on(closing, after(closing, "There are"), *begun, continue_final_message=True)
    assert new == ""
    with pytest.raises(RenderError, match="cannot be continued"):
        go_on(closing, after(closing, "There are<|close|>"), *begun, continue_final_message=True)


def test_a_rollout_goes_on_after_midnight_with_a_warning(closing, folder):
    prefix = after(closing, RESPELLED + "<|close|>")
    out, new = go_on(load(folder, CLOSING, date="2025-03-05"), prefix, ASK, CALLED, answer("7"))
    assert new == RESULT
    (notice,) = (notice for notice in out.warnings if notice.code == "prefix_differs")
    assert "04 March" in notice.message
    assert "05 March" in notice.message


MISFITS = {
    "another question": ([say("user", "How many bolts?"), CALLED], r"messages\[0\]"),
    "a shorter question": ([say("user", "How many"), CALLED], r"messages\[0\]"),
    "other arguments": ([ASK, calling(call('{"item": "bolt"}'))], r"'bolt' of messages\[1\]"),
    "another reply": ([ASK, say("assistant", "Nine.")], r"'Nine' of messages\[1\]"),
    "a new system turn": ([say("system", "Be brief."), ASK, CALLED], r"messages\[0\]"),
    "no reply": ([ASK], "does not fit"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_tokens_of_other_messages_are_refused(closing, name):
    messages, complaint = MISFITS[name]
    with pytest.raises(RenderError, match=complaint) as raised:
        go_on(closing, after(closing, RESPELLED + "<|close|>"), *messages, answer("7"))
    assert raised.value.param == "prefix_token_ids"


def test_a_tool_that_the_tokens_do_not_show_is_refused(closing):
    prefix, tools = after(closing, RESPELLED + "<|close|>"), [tool(), tool("reorder")]
    with pytest.raises(RenderError, match=r"tools\[1\]"):
        go_on(closing, prefix, ASK, CALLED, answer("7"), tools=tools)


def test_an_id_outside_the_vocabulary_is_refused_by_its_place(closing):
    with pytest.raises(RenderError, match=r"prefix_token_ids\[2\] is outside the vocabulary"):
        go_on(closing, [1, 2, closing.id_limit], ASK, CALLED, answer("7"))


def test_a_cut_refuses_the_callers_prefix_and_drops_a_remembered_one(closing):
    messages, prefix = [ASK, CALLED, answer("7")], after(closing, RESPELLED + "<|close|>")
    with pytest.raises(RenderError, match="truncate_prompt_tokens"):
        go_on(closing, prefix, *messages, truncate_prompt_tokens=20)
    out = remembered(closing, prefix[:-5], prefix[-5:], 2, *messages, truncate_prompt_tokens=20)
    assert (out.kept_tokens, len(out.ids)) == (0, 20)
