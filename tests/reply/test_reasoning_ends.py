"""What depends on where the reasoning ends: stop strings, and a turn that ends within it."""

from dataclasses import replace

import pytest

from render_serve.protocol.call import ReplyOptions
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.errors import RenderError
from render_serve.protocol.reply import Usage
from render_serve.reply.parsing.events import MAX_THOUGHT
from render_serve.reply.reader import ReadOptions, dump_state, load_state
from render_serve.reply.sequence import SequenceReader
from tests.support.call_samples import template_for
from tests.support.data import shared
from tests.support.replies import NO_PROMPT, TOOLS, Model, Reply, collect, write_model

OPENED = "<|turn|>assistant\n<think>\n"
HARMONY = "<|channel|>analysis<|message|>a stop<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.fixture(scope="module", params=[["<think>", "</think>"], []], ids=["tokens", "spelled"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Model(write_model(folder, template_for("hermes"), added=request.param))


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("stop", "<think>I stop.</think>Go stop on", Reply("Go ", "I stop.")),
        ("\n", "<think>\nA\nB\n</think>\n\nOne\nTwo", Reply("One", "A\nB")),
        ("think", "<think>I think.</think>We think", Reply("We ", "I think.")),
        ("stop", "No thought, stop here", Reply("No thought, ")),
        ("</think>", "<think>Only this</think>Not this", Reply("", "Only this")),
    ],
)
def test_stop_strings_apply_from_the_end_of_the_reasoning(model, stop, text, expected):
    options, ids = ReadOptions(tools=TOOLS, stop=[stop]), model.encode(text)
    assert model.read([ids], options) == expected
    assert model.read([[token] for token in ids], options, resume=True) == expected


def test_a_header_does_not_meet_a_stop_string(tmp_path):
    special = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
    model = Model(write_model(tmp_path, special=special), reasoning_parser="harmony")
    reply = model.read_text(HARMONY + "Yes, and", ReadOptions(stop=["a"]))
    assert reply == Reply("Yes, ", "a stop")


def test_a_header_is_no_content_in_a_request_without_tools(tmp_path):
    template = shared("templates/meetkai-functionary-medium-v3.2.jinja").read_text()
    model = Model(write_model(tmp_path, template))
    assert model.read_text("all\nYes.", ReadOptions()) == Reply("Yes.")


@pytest.mark.parametrize(
    "changes", [{"flowing": True}, {"doubt": "open"}, {"value": "undecided", "word": "\udd00"}]
)
def test_a_state_that_no_reply_leads_to_is_refused(tmp_path, changes):
    model = Model(write_model(tmp_path, special=["<|start|>"]), reasoning_parser="harmony")
    state = load_state(model.format.reader(NO_PROMPT, ReadOptions()).save(), {})
    state.memory = replace(state.memory, **changes)
    with pytest.raises(RenderError, match="stream_state"):
        model.format.reader(NO_PROMPT, ReadOptions(), dump_state(state))


def test_a_reply_that_an_engine_stopped_ends_there_too(model):
    options = ReadOptions(stop=["stop"], stops_in_reasoning=True)
    assert model.read_text("<think>I stop", options) == Reply("", "I ")


def last_step(model, text, finish, prompt):
    reader = model.format.reader(prompt, ReadOptions())
    ids = model.encode(text + "<|eos|>" * (finish == "stop"))
    return SequenceReader(0, reader, ReplyOptions(), Usage()).read(TokenDelta(ids, finish))


@pytest.mark.parametrize(
    ("text", "finish", "opened", "expected", "warns"),
    [
        ("It is 41.", "stop", True, Reply("It is 41.", "It is 41."), True),
        ("It is 41.", "length", True, Reply("", "It is 41."), False),
        ("Hm.</think>", "stop", True, Reply("", "Hm."), False),
        ("<think>Hm.", "stop", False, Reply("", "Hm."), True),
        ("x" * MAX_THOUGHT + "x", "stop", True, Reply("", "x" * MAX_THOUGHT + "x"), True),
    ],
    ids=["ended", "cut", "closed", "its own", "too long"],
)
def test_a_turn_that_ends_in_the_prompts_reasoning_is_the_answer(
    model, text, finish, opened, expected, warns
):
    step = last_step(model, text, finish, model.prompt(OPENED) if opened else NO_PROMPT)
    assert collect(step.events) == expected
    assert [notice.code for notice in step.warnings] == ["reasoning_not_closed"] * warns


@pytest.mark.parametrize(("words", "is_kept"), [(800, True), (900, False)])
def test_saved_state_carries_a_short_answer_of_that_kind(model, words, is_kept):
    text = ("word " * words).strip()
    chunks = [model.encode(text[:9]), model.encode(text[9:])]
    reply = model.read(chunks, ReadOptions(), model.prompt(OPENED), resume=True)
    assert reply == Reply(text * is_kept, text)
