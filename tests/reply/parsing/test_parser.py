"""The parser alone, on what models write when they do not write what the template does."""

import json
import random

import pytest

from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta
from render_serve.reply.parsing.events import MAX_HELD
from render_serve.reply.parsing.families import CALL_FORMATS, REASONING_FORMATS
from render_serve.reply.parsing.lookahead import CUT, END, ENDINGS
from render_serve.reply.parsing.parameters import parameter_types, typed_json
from tests.support.replies import (
    Reply,
    collect,
    every_way,
    machine,
    new_parser,
    parse,
    random_split,
    slips_in,
)

CALL = '{"name": "find", "arguments": {"count": 1}}'
FOUND = (("find", {"count": 1}),)
QWEN = "<tool_call>\n<function=find>\n<parameter=count>\n1"
HARMONY_FINAL = "<|start|>assistant<|channel|>final<|message|>"

CALLS = [
    ("granite", f"<tool_call>[{CALL}]"),
    ("granite", f"<function_call> [\n  {CALL}\n]"),
    ("granite", f"<|tool_call|>{CALL}"),
    ("granite", f" [{CALL}]"),
    (None, f"[{CALL}]"),
    ("pythonic", f"[ {CALL}]"),
    ("hermes", '<tool_call>{"arguments": {"count": 1}, "name": "find"}</tool_call>'),
    ("hermes", '<tool_call>{"name":"find","arguments":"{\\"count\\": 1}"}</tool_call>'),
    ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>"),
    ("hermes", f"<tool_call>\n{CALL}"),
    (
        "llama3_json",
        '<|python_tag|>{"type": "function", "name": "find", "parameters": {"count":1}}',
    ),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}]'),
    ("mistral", '[TOOL_CALLS]find{"count": 1}'),
    ("pythonic", "<|python_start|>[find( count = 1, )]<|python_end|>"),
    ("pythonic", "[find(count='1')]"),
    ("gemma4", "<|tool_call>find{count:1}<tool_call|>"),
    ("qwen3_coder", f"{QWEN}\n</function>\n</tool_call>"),
    ("qwen3_coder", f"{QWEN}\n</parameter>\n</tool_call>"),
    ("qwen3_coder", "<function=find><parameter=count>1</parameter></function>"),
    ("openai", '<|channel|>analysis to=functions.find<|message|>{"count":1}<|call|>'),
    ("openai", '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count":1}'),
    ("openai", ' to=functions.find<|channel|>commentary json<|message|>{"count":1}<|call|>'),
]
NOT_CALLS = [
    ("hermes", "  Use the <tool_call> tag, and then </tool_call>.\n"),
    ("hermes", "[]"),
    ("hermes", '[{"name": "find"}]'),
    ("hermes", '{"name": "lose", "arguments": {}}'),
    ("hermes", '<tools>{"name": "find", "description": "Acts.", "parameters": {}}</tools>'),
    ("hermes", '{"answer": "Done.<tool_call> and\\n<tool_call>"}'),
    ("hermes", "```json\n[1]\n```"),
    ("hermes", "It ends in <tool_ca"),
    ("llama3_json", '{"name": "find", "description": "Acts."}'),
    ("llama3_json", '{"parameters": {"a": 1}}'),
    ("llama3_json", f"It would be {CALL}"),
    ("pythonic", "[find] or [1, 2] or [find('x')]"),
    ("pythonic", "Write rows[find(count=1)]"),
    ("phi4_mini_json", "functools has `reduce`."),
    ("phi4_mini_json", "functools['a'] is a KeyError."),
]
# A marked call that cannot be read, and what is left of it without its markup.
BROKEN = [
    ("granite", "<tool_call>[]", "[]"),
    ("hermes", '<tool_call>{"name": "fin', '{"name": "fin'),
    ("hermes", f"<tool_call>{CALL[:29]} [1]}}</tool_call>", f"{CALL[:29]} [1]}}"),
    ("hermes", "<tool_call>{'name': 'find'}</tool_call> Sorry.", "{'name': 'find'}\nSorry."),
    ("glm45", "<tool_call>find it</tool_call>", "find it"),
]


@pytest.mark.parametrize(("family", "text"), CALLS)
def test_variations_on_a_call_are_read(family, text):
    assert every_way(text, family).parsed() == Reply(calls=FOUND)


@pytest.mark.parametrize(("family", "text"), NOT_CALLS)
def test_what_is_no_call_comes_back_unchanged(family, text):
    assert every_way(text, family) == Reply(text)


@pytest.mark.parametrize(("family", "text", "left"), BROKEN)
def test_a_call_that_cannot_be_read_comes_back_without_its_markup(family, text, left):
    assert every_way(text, family) == Reply(left)
    assert slips_in(text, family) == ["malformed_tool_call"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("a\r\n\tb", "a\r\n\tb"),
        ("ls \\\n -l", "ls \\\n -l"),
        (r"it\'s \\'", r"it's \'"),
        (r"a\n\\n\"", 'a\n\\n"'),
    ],
)
def test_line_breaks_that_a_model_leaves_unescaped_make_valid_json(written, meant):
    text = f'<tool_call>{{"name": "find", "arguments": {{\n"text": "{written}"}}}}</tool_call>'
    assert every_way(text, "hermes").parsed() == Reply(calls=(("find", {"text": meant}),))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": True, "b": [False, None]}', {"a": True, "b": [False, None]}),
        ('{"a": "True, isn\'t it"}', {"a": "True, isn't it"}),
        (r"""{'a': 'say "}" or it\'s', "b": 'x\n'}""", {"a": 'say "}" or it\'s', "b": "x\n"}),
    ],
)
def test_pythons_spelling_in_json_arguments_makes_valid_json(written, meant):
    text = f'<tool_call>{{"name": "find", "arguments": {written}}}</tool_call>'
    assert every_way(text, "hermes").parsed() == Reply(calls=(("find", meant),))


def test_text_around_calls_and_a_bad_call_among_good_ones():
    bad = '<tool_call>{"nom": "lose"}</tool_call>'
    reply = every_way(f"One. <tool_call>{CALL}</tool_call>{bad}<tool_call>{CALL}\nTwo.", "hermes")
    assert reply.parsed() == Reply('One. {"nom": "lose"}\nTwo.', calls=FOUND * 2)


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "find", "arguments": {"text": "ab', '{"text": "ab'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"a": [1</tool_call>', '{"a": [1'),
        ("qwen3_coder", QWEN, '{"count": 1'),
        ("pythonic", "[find(text='ab", '{"text": "ab'),
    ],
)
def test_a_call_that_is_cut_off_does_not_look_complete(family, text, arguments):
    for ending in ENDINGS:
        assert every_way(text, family, None, "any", ending) == Reply(calls=(("find", arguments),))


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("hermes", '<tool_call>{"name": "find", "arguments": {"text": "'),
        ("qwen3_coder", "<tool_call>\n<function=find>\n<parameter=text>\n"),
        ("pythonic", "[find(text='a"),
        ("gemma4", '<|tool_call>call:find{text:<|"|>'),
    ],
)
def test_arguments_stream_as_they_arrive(family, start):
    parser = new_parser(family)
    assert isinstance(parser.feed(start)[0], CallStart)
    assert parser.feed("some") == [ArgumentsDelta(0, "some")]


def test_prose_after_a_possible_opener_is_not_held_up():
    assert new_parser("pythonic").feed("See [the") == [ContentDelta("See [the")]


def test_an_id_that_the_model_wrote_is_kept():
    text = "<|tool_call_begin|>functions.find:3<|tool_call_argument_begin|>{"
    assert new_parser("kimi_k2").feed(text)[0] == CallStart(0, "find", "functions.find:3")


def test_an_id_that_the_model_made_up_is_not():
    text = '<tool_call>{"id": "1", "name": "find", "arguments": {'
    assert new_parser("hermes").feed(text)[0] == CallStart(0, "find", None)


def test_a_named_tool_may_be_called_with_its_arguments_alone():
    assert every_way('{"count": 1}', "hermes", None, "named").parsed() == Reply(calls=FOUND)


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("think", "\n<think>\nHm.\n</think>\n\n  code\n", Reply("  code\n", "Hm.")),
        ("think", "<think>Cut off </thi", Reply("", "Cut off </thi")),
        ("think", "<think>\n\n</think> Yes.", Reply("Yes.")),
        ("think", "Write <think> and </think>.", Reply("Write <think> and </think>.")),
        ("think", f"<think>Try <tool_call>{CALL}</think>No", Reply("No", f"Try <tool_call>{CALL}")),
        ("think_response", "<think>Hm.</think><response>Yes.</response>", Reply("Yes.", "Hm.")),
        ("mistral", "[THINK]Hm.[/THINK]Yes.", Reply("Yes.", "Hm.")),
        ("granite", "Here is my thought process: Hm. Here is my response: A", Reply("A", "Hm.")),
        ("openai_gptoss", "<|channel|>final<|message|>13.<|end|><|return|>", Reply("13.")),
        ("openai_gptoss", f"No data.<|end|>{HARMONY_FINAL}Sorry.", Reply("No data.\nSorry.")),
        ("openai_gptoss", "<|channel|>analysis<|message|>Hm<|end|><|start|>", Reply("", "Hm")),
        ("openai_gptoss", "<|channel|>final Yes.<|return|>", Reply("Yes.")),
    ],
)
def test_reasoning(reasoning, text, expected):
    assert every_way(text, "hermes", reasoning) == expected


def test_a_model_that_calls_from_within_its_reasoning():
    text = f"<think>Hm.\n{QWEN}\n</parameter>\n</function>\n</tool_call>"
    assert every_way(text, "qwen3_coder", "think").parsed() == Reply("", "Hm.", FOUND)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "00731", "00731"),
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, " 4\n", 4),
        ({"type": "integer"}, "four", "four"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e803", "1e803"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/properties/key"}, "12", 12),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({}, '"quoted"', '"quoted"'),
        (None, "[1]", [1]),
    ],
)
def test_bare_values_take_the_schemas_type(schema, text, value):
    parameters = {"properties": {"key": schema}, "$defs": {"Code": {"type": "string"}}}
    result = json.loads(typed_json(text, parameter_types(parameters, "key")))
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize("value", [list(range(3000)), 'x"' * 5000])
def test_long_values_stream_in_bounded_memory(value):
    parser = new_parser("glm45")
    events = parser.feed("<tool_call>find<arg_key>tags</arg_key><arg_value>")
    for char in str(value):
        events += parser.feed(char)
        assert len(parser.memory.word) <= 2048
    events += parser.feed("</arg_value></tool_call>") + parser.finish(CUT)
    assert collect(events).parsed().calls == (("find", {"tags": value}),)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>" + " " * (MAX_HELD * 2) + CALL,
        '<tool_call>{"arguments": {"text": "' + "x" * (MAX_HELD * 2),
        '<tool_call>{"arguments": {"tags": ' + "[" * 5000,
        "\n" * (MAX_HELD * 2),
    ],
    ids=["spaces", "no name", "deep", "blank"],
)
def test_what_is_held_back_is_bounded(text):
    parser, events = new_parser("hermes"), []
    for start in range(0, len(text), 700):
        events += parser.feed(text[start : start + 700])
        assert len(parser.memory.held) <= MAX_HELD
    reply = collect(events + parser.finish(END))
    assert reply == parse(text, "hermes") == Reply(text.removeprefix("<tool_call>"))


def random_output(rng, table):
    """Mostly follows the table, so as to get deep into it, and puts in words that must survive."""
    state, pieces, words = "start", [], 0
    everything = [marker for name in table.table for marker in table[name].markers]
    everything = sorted(marker for marker in everything if marker not in ENDINGS)
    for _ in range(rng.randint(1, 40)):
        node, roll = table[state], rng.random()
        edges = [pair for pairs in node.edges.values() for pair in pairs if pair[0] not in ENDINGS]
        edges.sort(key=lambda pair: pair[0])  # Some come from sets, whose order varies by process.
        if node.sink.__name__ in ("name", "id") and roll < 0.9:
            pieces.append("find")
        if state == "call" and roll < 0.4:  # Chance alone seldom gives a call's keys in order.
            pieces.append('"name": "find", "arguments": {')
            state = "call.json"
        elif roll < 0.8 and edges:
            marker, edge = rng.choice(edges)
            pieces.append(marker)
            state = (edge.closed or edge).to.replace("thinking", "reasoning")
        elif roll < 0.88:
            pieces.append("¤")
            words += 1
        else:
            marker = rng.choice(everything)
            pieces.append(rng.choice([marker, marker[: len(marker) // 2], " ", "\n", "1", "\\"]))
    return "".join(pieces), words


@pytest.mark.parametrize("family", CALL_FORMATS)
@pytest.mark.parametrize("rounds", [200, pytest.param(400, marks=pytest.mark.slow)])
def test_random_output_loses_no_text_and_does_not_depend_on_the_split(family, rounds):
    rng, with_calls = random.Random(family), 0
    for _ in range(rounds):
        formats = (
            family,
            rng.choice([None, "think", *REASONING_FORMATS]),
            rng.choice(["any", "named"]),
        )
        text, words = random_output(rng, machine(*formats))
        whole = parse(text, *formats)
        if "markup_dropped" not in slips_in(text, *formats):
            assert repr(whole).count("¤") == words, text
        assert parse(list(text), *formats) == whole, text
        assert parse(random_split(text, rng), *formats) == whole, text
        with_calls += bool(whole.calls)
    assert with_calls >= rounds // 20
