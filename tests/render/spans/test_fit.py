"""Kept tokens that differ from what the template writes now, on small templates."""

import json
import re

import pytest

from render_serve import RenderError
from render_serve.protocol.conversation import Message, ToolCall
from render_serve.render.spans.words import missing_word
from tests.support.chats import answer, call, calling, codes, load, say, tool

CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]"
CALLS += "{% endfor %}"
HEADER = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"


def looping(turn, end=HEADER):
    return "{{ tools | tojson }}{% for m in messages %}" + turn + "{% endfor %}" + end


TURN = "<|open|>{{ m.role }}:{{ m.content }}" + CALLS + "</s>"
ONE_OR_THE_OTHER = looping(
    "<|open|>{{ m.role }}:{% if m.tool_calls %}"
    + CALLS
    + "{% else %}{{ m.content }}{% endif %}</s>"
)
ASK, AGAIN = say("user", "How many?"), say("user", "Why?")
TAGS = re.compile(r"<\|\w+\|>")
NEXT = "<|open|>user:Why?</s><|open|>assistant:"


def go_on(renderer, before, sampled, *after, **fields):
    """The render, and its text after the kept tokens."""
    body = {"tools": [tool()], **fields}
    prompt = renderer.render({"messages": before, **body})
    prefix = prompt.token_ids + renderer.encoder.encode(sampled).ids.tolist()
    out = renderer.render({"messages": [*before, *after], "prefix_token_ids": prefix, **body})
    assert out.token_ids[: len(prefix)] == prefix
    return out, renderer.tokenizer.decode(out.token_ids[len(prefix) :])


@pytest.mark.parametrize(
    ("value", "sampled", "missing"),
    [
        (3, "n: 3", None),
        (3.0, "n: 3", None),
        (1e-05, "n: 0.00001", None),
        (-20, "n: -2e1", None),
        (10**400, f"n: {10**400}", None),
        (493, "n: 0o755", None),
        (1000, "n: 1_000", None),
        ("café", r"n: 'caf\xe9'", None),
        (True, "n: True", None),
        (True, "n: yes", None),
        ("é\nto", r'n: "\u00e9\nto"', None),
        (3, "n: 13", "3"),
        ("3", "n: 13", "3"),
        (0.5, "n: 0.25", "0.5"),
        (True, "n: false", "true"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_value_may_be_respelled_but_not_changed(value, sampled, missing):
    message = Message("assistant", "", (ToolCall("a", "n", json.dumps({"n": value})),))
    assert missing_word(message, sampled, TAGS) == missing


def test_a_reply_that_the_template_does_not_show_is_closed(tiny_folder):
    renderer = load(
        tiny_folder, looping("{% if m.content or m.tool_calls %}" + TURN + "{% endif %}")
    )
    assert go_on(renderer, [ASK], '[{"it', say("assistant", ""), AGAIN)[1] == "</s>" + NEXT


def test_only_the_sampled_reply_is_taken_for_one_turn(tiny_folder):
    """The template makes two turns of each. One is history, and one was not sampled."""
    renderer = load(tiny_folder, ONE_OR_THE_OTHER)
    old, kept, new = (
        [calling(call(f'{{"n": {n}}}', f"c{n}"), content=f"Step {n}."), answer("ok", f"c{n}")]
        for n in (1, 2, 3)
    )
    _, text = go_on(renderer, [ASK, *old], 'Step 2.[stock{"n":2}]</s>', *kept, *new)
    result = "<|open|>tool:ok</s><|open|>assistant:"
    assert text == f'{result}Step 3.</s><|open|>assistant:[stock{{"n": 3}}]</s>{result}'
    with pytest.raises(RenderError, match=r"lacks '2' of messages\[3\]"):
        go_on(renderer, [ASK, *old], 'Step two.[stock{"n":5}]</s>', *kept)
    with pytest.raises(RenderError, match=r"lacks 'stock' of messages\[3\]"):
        go_on(renderer, [ASK, *old], 'Step 2.[order{"n":2}]</s>', *kept)


def test_words_that_only_a_last_question_has_are_reported_and_not_refused(tiny_folder):
    hint = "{% if loop.last and m.role == 'user' %} (be brief){% endif %}"
    renderer = load(tiny_folder, looping(TURN.replace("</s>", hint + "</s>")))
    before = [ASK, say("assistant", "Six."), say("user", "Sure?")]
    out, text = go_on(renderer, before, "Seven.</s>", say("assistant", "Seven."), AGAIN)
    assert text == NEXT.replace("?", "? (be brief)")
    assert "prefix_differs" in codes(out)


@pytest.mark.parametrize("sampled", ["Seven.", "Seven.\n", "Seven.\nuser:"])
def test_a_stop_string_that_was_sampled_is_not_written_again(tiny_folder, sampled):
    plain = looping(
        "{{ '\n' + m.role }}: {{ m.content }}" + CALLS, HEADER.replace("<|open|>", "{{ '\n' }}")
    )
    _, text = go_on(
        load(tiny_folder, plain), [ASK], f" {sampled}", say("assistant", "Seven."), AGAIN
    )
    assert sampled + text == "Seven.\nuser: Why?\nassistant:"


def test_a_turn_that_the_model_made_up_is_a_part_of_its_reply(tiny_folder):
    renderer = load(tiny_folder, looping(TURN))
    sampled = "Seven.<|open|>user:Sure?<|open|>assistant:Yes.</s>"
    reply = say("assistant", "Seven.user:Sure?assistant:Yes.")
    assert go_on(renderer, [ASK], sampled, reply, AGAIN)[1] == NEXT


def test_a_removed_result_is_refused_where_replies_have_no_header(tiny_folder):
    turn = "{% if m.role == 'assistant' %}{{ m.content }}" + CALLS + "</s>{% else %}"
    renderer = load(tiny_folder, looping(turn + "<|open|>{{ m.content }}<|close|>{% endif %}", ""))
    before = [ASK, calling(call("{}", "a"), call("{}", "b")), answer("6", "a"), answer("7", "b")]
    out, _ = go_on(renderer, before, "Done.</s>", done := say("assistant", "Done."), AGAIN)
    fewer = {"messages": [*before[:-1], done, AGAIN], "tools": [tool()]}
    with pytest.raises(RenderError, match=r"near messages\[3\] it has a turn that they lack"):
        renderer.render({**fewer, "prefix_token_ids": out.token_ids[: out.kept_tokens]})
