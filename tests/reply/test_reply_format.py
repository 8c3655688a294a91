"""Choosing parsers, reading the prompt's end, special tokens and saved state."""

import base64
import json
import random
import zlib

import pytest

from render_serve.protocol.conversation import Conversation, Message, ToolChoice
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.render.options import RenderOptions
from render_serve.reply.detection import check_parser_names
from render_serve.reply.reader import ReadOptions
from tests.support.call_samples import template_for
from tests.support.data import GRANITE, SMOL, model_folder, shared
from tests.support.replies import NO_PROMPT, TOOLS, Model, Reply, collect, machine, write_model

WITH_TOOLS = ReadOptions(tools=TOOLS)
CALL = '[TOOL_CALLS]find[ARGS]{"text": "é"}'
FOUND = Reply(calls=(("find", '{"text": "é"}'),))
ASKING = Conversation(messages=[Message("user", "Hi")], tools=TOOLS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return Model(write_model(folder, template_for("mistral"), added=["<think>", "</think>"]))


def test_granite_is_known_by_its_marker_token():
    granite = Model(model_folder(GRANITE))
    assert (granite.format.tool_call_parser, granite.format.reasoning_parser) == ("granite", None)
    assert granite.format.warnings(ASKING) == ()
    for prefix in ("<tool_call>", "<function_call>", "<|tool_call|>"):
        text = prefix + '[{"name": "find", "arguments": {"text": "é"}}]<|end_of_text|>'
        assert granite.read_text(text, WITH_TOOLS) == FOUND


def test_an_unknown_format_asks_for_the_flag():
    smol = Model(model_folder(SMOL))
    assert smol.format.tool_call_parser is None
    assert smol.format.reasoning_ended(NO_PROMPT) is None
    assert "--tool-call-parser" in smol.format.warnings(ASKING)[0].message
    assert smol.format.warnings(Conversation(messages=ASKING.messages)) == ()
    taught = '<tool_call>{"name": "find", "arguments": {"text": "é"}}</tool_call>'
    assert smol.read_text(taught, WITH_TOOLS) == FOUND


def test_the_vocabulary_decides_when_the_template_is_silent(tmp_path):
    quiet = Model(write_model(tmp_path, added=["<tool_call>", "<think>", "</think>"])).format
    assert (quiet.tool_call_parser, quiet.reasoning_parser) == ("hermes", "think")
    # Such a model is not expected to reason, so any worker can enforce its constraint.
    request = Conversation(messages=ASKING.messages, response_format={"type": "json_object"})
    assert quiet.constraint(request, NO_PROMPT).json_object


def test_flags_override_the_choice(tmp_path):
    folder = write_model(tmp_path, template_for("mistral"))
    chosen = Model(folder, tool_call_parser="qwen3_xml", reasoning_parser="none").format
    assert (chosen.tool_call_parser, chosen.reasoning_parser) == ("qwen3_coder", None)
    off = Model(folder, tool_call_parser="none")
    assert off.read_text(CALL, WITH_TOOLS) == Reply('find{"text": "é"}')
    with pytest.raises(SetupError, match=r"--reasoning-parser must be .*qwen3.*not 'guess'"):
        check_parser_names(RenderOptions(reasoning_parser="guess"))


@pytest.mark.parametrize(
    ("turn", "ended", "expected"),
    [
        ("", False, Reply("\nA\nB")),
        ("<think>\n", False, Reply("B", "A")),
        ("<think>\nSo far, " + "and so on " * 9, False, Reply("B", "\nA")),
        ("<think>\n\n</think>\n\n", True, Reply("A\nB")),
        ("<think>Hm.</think>The sum is", True, Reply("\nA\nB")),
    ],
)
def test_the_prompt_may_open_or_close_the_reasoning(model, turn, ended, expected):
    prompt = model.prompt(f"<|turn|>user\nWhat is <think><|eos|><|turn|>assistant\n{turn}")
    assert model.format.reasoning_ended(prompt) is ended
    assert model.read_text("\nA</think>B", ReadOptions(), prompt) == expected


@pytest.mark.parametrize(
    ("parser", "token"), [("harmony", "<|return|>"), ("inkling", "<|content_model_end_sampling|>")]
)
def test_a_row_of_messages_stops_on_its_own_token_with_calls_off(tmp_path, parser, token):
    folder = write_model(tmp_path, special=[token])
    model = Model(folder, reasoning_parser=parser, tool_call_parser="none")
    assert model.format.stop_token_ids == tuple(model.encode(token))


def test_a_special_token_that_is_spelled_out_is_text(model):
    assert model.read_text(CALL, WITH_TOOLS) == FOUND
    assert model.read([list(CALL.encode())], WITH_TOOLS) == Reply(CALL)


def test_calls_are_content_when_none_is_allowed(model):
    shown = {"tools": TOOLS, "skip_special_tokens": False}
    assert model.read_text(CALL, ReadOptions(tool_choice=ToolChoice("none"), **shown)) == Reply(
        CALL
    )
    other = ToolChoice("named", "find_json")
    assert model.read_text(CALL, ReadOptions(tool_choice=other, **shown)) == Reply(
        'find{"text": "é"}'
    )
    text = f"<think>A</think>{CALL}<|eos|>"
    assert model.read_text(text, ReadOptions(parse=False, **shown)) == Reply(text)


def test_a_marker_can_be_a_stop_string(model):
    reader = model.format.reader(NO_PROMPT, ReadOptions(tools=TOOLS, stop=["[TOOL_CALLS]"]))
    assert collect(reader.feed(model.encode(f"Hi{CALL}")) + reader.finish()) == Reply("Hi")
    assert reader.stop_string == "[TOOL_CALLS]"


@pytest.mark.parametrize("start", ["", "<think>", '[TOOL_CALLS]find[ARGS]{"text": "'])
def test_saved_state_does_not_grow(model, start):
    reader = model.format.reader(NO_PROMPT, WITH_TOOLS)
    reader.feed(model.encode(f"{start}word"))
    early = len(reader.save())
    reader.feed(model.encode(" word" * 4000))
    assert len(reader.save()) <= early + 8 < 800


def test_damaged_or_foreign_state_is_refused(model):
    state = model.format.reader(NO_PROMPT, WITH_TOOLS).save()
    for bad in ("", "é", "AAAAAA==", state[:-8], state[:20] + "A" + state[21:], "A" * (3 << 20)):
        with pytest.raises(RenderError, match="damaged") as refusal:
            model.format.reader(NO_PROMPT, WITH_TOOLS, bad)
        assert refusal.value.param == "stream_state"
    with pytest.raises(RenderError, match="another model or request"):
        model.format.reader(NO_PROMPT, ReadOptions(), state)


def test_altered_state_is_refused_or_harmless(model):
    rng, ids = random.Random(3), model.encode(f'<think>A</think>B {CALL}[{{"name": "find"}}]')
    options = ReadOptions(tools=TOOLS, stop=["zz"])
    values = [
        None,
        True,
        -1,
        1 << 70,
        3,
        "",
        "x",
        "\ud800",
        "\udd00",
        [],
        ["\udd00"],
        {},
        "undecided",
    ]
    values += list(machine("mistral", "think"))
    accepted = 0
    for _ in range(3000):
        reader = model.format.reader(NO_PROMPT, options)
        reader.feed(ids[: rng.randrange(len(ids))])
        fields = json.loads(base64.urlsafe_b64decode(reader.save())[4:])
        owner = rng.choice(
            [fields, fields["memory"], fields["memory"], fields["memory"]["content"]]
        )
        owner[rng.choice(sorted(owner))] = rng.choice(values)
        data = json.dumps(fields).encode()
        state = base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode()
        try:
            reader = model.format.reader(NO_PROMPT, options, state)
        except RenderError:
            continue
        accepted += 1
        for event in reader.feed(ids[rng.randrange(len(ids)) :]) + reader.finish():
            assert event.index >= 0 if hasattr(event, "index") else event.text
            assert (
                event.text if hasattr(event, "text") else event.name + (event.id or "")
            ).encode()
    assert 300 < accepted < 2700


COUNT = ("shelf_count", {"item": "rivets"})
CASES = {
    "stream-any-split": Reply("Looking.", calls=(COUNT, ("shelf_count", {"item": "bolts"}))),
    "xml-types": Reply(calls=(("shelf_count", {"item": "00731", "aisle": 4}),)),
    "reasoning-closed-by-prompt": Reply("13"),
    "harmony-stray-stop": Reply("Thirteen."),
    "harmony-no-header": Reply("No stock data here.\nI lack that figure."),
    "harmony-analysis-call": Reply(calls=(COUNT,)),
}


@pytest.mark.parametrize("name", CASES)
def test_reported_cases(name, tmp_path):
    cases = map(json.loads, shared("cases.jsonl").read_text().splitlines())
    case = next(case for case in cases if case["id"] == name)
    model = Model(write_model(tmp_path, shared(f"templates/{case['template']}").read_text()))
    request = {"messages": [{"role": "user", "content": "Go on."}]} | case["request"]
    prompt, ids = model.renderer.render(request).ids, model.encode(request["output_text"])
    options = ReadOptions(tools=request.get("tools", ()))
    for cut in range(len(ids)):
        assert model.read([ids[:cut], ids[cut:]], options, prompt).parsed() == CASES[name]
