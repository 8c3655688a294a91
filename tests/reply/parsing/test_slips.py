"""Each kind of slip that a model makes: what the reply then holds, and which warning it has."""

import pytest

from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta, ReasoningDelta
from render_serve.reply.parsing.events import MAX_HELD
from render_serve.reply.parsing.lookahead import CUT, END, MAX_AHEAD, STOPPED
from tests.support.replies import Reply, collect, every_way, new_parser, parse, slips_in

CALL = '{"name": "find", "arguments": {"text": "a"}}'
FOUND = (("find", {"text": "a"}),)
Q = '<|"|>'
QWEN = "<tool_call>\n<function=find>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
DSML = '<｜DSML｜invoke name="find">\n<｜DSML｜parameter name="{}</｜DSML｜parameter>\n'
DSML += "</｜DSML｜invoke>"
DSML_TEXT = DSML.format('text" string="true">a')
KIMI = '<|tool_call_begin|>{}<|tool_call_argument_begin|>{{"text": "a"}}<|tool_call_end|>'
INKLING = '<|content_invoke_tool_json|>{"name":"find","args":{"text":"a"}}<|end_message|>'

NEAR_MISSES = [
    ("hermes", CALL),
    ("hermes", f"{CALL}\n</tool_call>"),
    ("hermes", f"<tool_call>\n{CALL}"),
    ("hermes", f"<tool_call>{CALL[:-2]}</tool_call>"),
    ("hermes", f"<tool_call>{CALL[:-2]}"),
    ("hermes", f"<tool_call>{CALL[:-2]},}}}}</tool_call>"),
    ("hermes", f"<function_call>{CALL}</function_call>"),
    ("hermes", f"<tools>\n{CALL}\n</tools>"),
    ("hermes", f"```json\n{CALL}\n```"),
    ("hermes", f"```xml\n<tool_call>\n{CALL}\n</tool_call>\n```"),
    ("hermes", f"<tool_call>{CALL.replace('find', 'functions.find')}</tool_call>"),
    ("hermes", '<tool_call>{"name": "find", "arguments": {"input": {"text": "a"}}}</tool_call>'),
    ("qwen3_coder", f"<tool_call>\n{CALL}\n</tool_call>"),
    ("qwen3_coder", '<tool_call><function=find>{"text": "a"}</function></tool_call>'),
    ("qwen3_coder", "<tool_call>\n<function=find>\n<parameter=text>\na\n</parameter>"),
    ("glm45", "<tool_call>find<arg_key>text</arg_key>a</arg_value></tool_call>"),
    ("deepseek_v4", f"<｜DSML｜function_calls>\n{DSML_TEXT}\n</｜DSML｜function_calls>"),
    ("deepseek_v4", DSML_TEXT),
    ("deepseek_v4", DSML.format('text">a')),
    ("deepseek_v4", DSML.format('arguments" string="false">{"text": "a"}')),
    ("deepseek_v4", DSML.format('arguments" string="true">{"text": "a"}')),
    ("gemma4", f"<|tool_call>call:find(text:{Q}a{Q})<tool_call|>"),
    ("gemma4", f"<|tool_call>:find{{text:{Q}a{Q}}}<tool_call|>"),
    ("gemma4", f"<|tool_call>call:find{{text:a{Q}}}<tool_call|>"),
    ("gemma4", f"<|tool_call>call:find{{text:{Q}a{Q}<tool_call|>"),
    ("gemma4", f"call:find{{text:{Q}a{Q}}}"),
    ("kimi_k2", KIMI.format("functions_find_1")),
    ("kimi_k2", KIMI.format("find:0")),
    ("mistral", 'find[ARGS]{"text": "a"}'),
    ("deepseek_v3", '<｜tool▁calls▁begin｜>function<｜tool▁sep｜>find\n```json\n{"text": "a"\n```'),
    ("pythonic", "find(text='a')"),
    ("lfm2", "[find(text='a')]<|tool_call_end|>"),
    ("openai", '<|channel|>commentary to=functions.find<|message|>{"text": "a"'),
]


@pytest.mark.parametrize(("family", "text"), NEAR_MISSES)
def test_a_near_miss_is_a_call_with_a_warning(family, text):
    assert every_way(text, family).parsed() == Reply(calls=FOUND)
    assert slips_in(text, family) == ["tool_call_mended"]


def hermes(arguments):
    return f'<tool_call>{{"name": "find", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("hermes", hermes(r'{"text": "\d+ \users \u00e9"}'), {"text": r"\d+ \users é"}),
        ("hermes", hermes('{"text": "say "hi", then go"}'), {"text": 'say "hi", then go'}),
        ("hermes", hermes('{"text": "f("a", "b")", "b": 1}'), {"text": 'f("a", "b")', "b": 1}),
        ("hermes", hermes('{"text": "{"a": "b", "c": 1}"}'), {"text": '{"a": "b", "c": 1}'}),
        ("hermes", hermes('{"text": "use "</tool_call>" so"}'), {"text": 'use "</tool_call>" so'}),
        ("hermes", hermes('{"text": "5" nails", "count": 1}'), {"text": '5" nails', "count": 1}),
        ("hermes", hermes('{"text": "a" "count": 1}'), {"text": "a", "count": 1}),
        ("hermes", hermes('{"input": {"a": 1}, "b": 2}'), {"input": {"a": 1}, "b": 2}),
        ("pythonic", "[find(text='it's (so)', count=1)]", {"text": "it's (so)", "count": 1}),
        ("pythonic", "[find(text=40417, count=None)]", {"text": "40417", "count": None}),
        ("gemma4", f"<|tool_call>call:find{{text:{Q}f({Q}a{Q}){Q}}}", {"text": 'f("a")'}),
        ("gemma4", f"<|tool_call>call:find{{text:a, b (c){Q}}}", {"text": "a, b (c)"}),
        ("gemma4", "<|tool_call>call:find{text:http://a/b}", {"text": "http://a/b"}),
        ("gemma4", f"<|tool_call>call:find{{a:{Q}b{Q},c++:{Q}d{Q}}}", {"a": "b", "c++": "d"}),
        ("pythonic", r"[find(text=r'\d\n\'', r=red)]", {"text": r"\d\n\'", "r": "red"}),
        ("deepseek_v4", DSML.format('count" string="true">4'), {"count": 4}),
        ("deepseek_v4", DSML.format('text" string="false">4'), {"text": "4"}),
        (
            "deepseek_v4",
            DSML.format('text" string="true">a<｜DSML｜parameter name="count" string="false">4'),
            {"text": "a", "count": 4},
        ),
    ],
)
def test_values_are_read_as_they_were_meant(family, text, arguments):
    assert every_way(text, family).parsed() == Reply(calls=(("find", arguments),))


@pytest.mark.parametrize(
    "value",
    [
        "End it with </parameter> and go on.",
        "Settings:\n<parameter=depth>\nis how it looks.",
        "Set <parameter=count> or `<parameter=flag>`.",
        "It ends so:\n</parameter>\n</function>\n</tool_call>\nThen the turn does.",
        "<parameter=count>\n1\n</parameter>\n<parameter=flag>\ntrue\n</parameter>",
        QWEN.format("x") * 2 + "word " * MAX_AHEAD,
        "It ends so:\n</parameter>\n</function>\n</tool_call>\n" + "word " * MAX_AHEAD,
        "<parameter=ratio>1</parameter><parameter=count>1</parameter>" + " word" * MAX_AHEAD,
    ],
    ids=range(8),
)
def test_a_file_about_tool_calls_is_not_cut(value):
    text = QWEN.format(value)
    for pieces in (text, list(text)):
        assert parse(pieces, "qwen3_coder").parsed() == Reply(calls=(("find", {"text": value}),))
    assert slips_in(text, "qwen3_coder") == []


def test_text_may_follow_a_call():
    reply = every_way(QWEN.format("a") + "\nThat is all.", "qwen3_coder")
    assert reply.parsed() == Reply("That is all.", "", FOUND)
    reply = every_way(hermes('{"text": "a"}') + "\n```py\nx\n```", "hermes")
    assert reply.parsed() == Reply("```py\nx\n```", "", FOUND)
    assert slips_in(hermes('{"text": "a"}') + '\n{"a": 1}', "hermes") == []


LONG = "word " * (MAX_AHEAD // 4)


@pytest.mark.parametrize(
    ("text", "ending", "values"),
    [
        (QWEN.format("a") + "\n" + LONG, END, ["a"]),
        (QWEN.format("a") + "\nResult", STOPPED, ["a"]),
        (QWEN.format("a") + "\nNext.\n" + QWEN.format(LONG), END, ["a", LONG]),
        (QWEN.format("<parameter=x>") + QWEN.format(LONG), END, ["<parameter=x>", LONG]),
        (QWEN.format(QWEN[:45]) + QWEN.format(LONG), END, [QWEN[:45], LONG]),
        ((QWEN.format("a") + "\nNext.\n") * 20, END, ["a"] * 20),
    ],
    ids=range(6),
)
def test_a_value_does_not_swallow_what_follows_its_call(text, ending, values):
    for pieces in (text, list(text)):
        calls = parse(pieces, "qwen3_coder", ending=ending).parsed().calls
        assert calls == tuple(("find", {"text": value}) for value in values)


def test_long_text_may_follow_a_call_whose_quote_is_a_token():
    text = f"<|tool_call>call:find{{text:{Q}a{Q}}}<tool_call|>{LONG}"
    assert parse(list(text), "gemma4").parsed() == Reply(LONG, "", FOUND)


def test_valid_json_may_have_any_amount_of_whitespace():
    text = hermes('{"text": "a"' + " " * (MAX_AHEAD + 1) + "}")
    assert parse(text, "hermes").parsed() == Reply(calls=FOUND)


MARKED = f"<tool_call>{CALL}</tool_call>"
MENTION = "<function=find><parameter=text>"


@pytest.mark.parametrize(
    "text",
    [
        f"So:\n\n    {MARKED}\n\nSee?",
        f"So:\n~~~\n{MARKED}\n~~~\nSee?",
        f"So:\n```md\nOpen with ``` or ```py.\n{MARKED}\n```\nSee?",
        f"Steps:\n1. {MARKED}\n2. Wait.",
        f"Send e.g. {MARKED} then.",
        f"Send <code>{MARKED}</code> then.",
        f'["first",\n{CALL}]',
        "The form:\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\nSee?",
        f"It begins with `{MENTION}`.\n" + QWEN.format("a"),
        "Two tags.\n<tool_call> opens a call, and\n</tool_call> closes it.",
        "Two tags.\n<think> opens a thought, and\n</think> closes it.",
        "|<think>|</think>|",
    ],
)
def test_an_answer_that_shows_markup_is_unchanged(text):
    assert every_way(text, "qwen3_coder", "think") == Reply(text)


@pytest.mark.parametrize(
    "before",
    ["[1] says so.", '```py\nx = "```"\n```', "```\nx\n````", "```\nx```", "Use ```x``` or ~y."],
)
def test_a_call_after_code_that_has_closed_is_one(before):
    reply = every_way(f"{before}\n{MARKED}\nDone.", "hermes")
    assert reply.parsed() == Reply(f"{before}\nDone.", "", FOUND)


def test_neither_its_length_nor_a_stop_string_makes_a_quotation_a_call():
    words = "word " * (MAX_HELD // 4)
    text = f"So:\n```\n{QWEN.format(words)}\n```"
    assert parse(text, "qwen3_coder") == Reply(text)
    thought = f"I use {MENTION} {words}".strip()
    assert parse(f"<think>{thought}</think>No.", "qwen3_coder", "think") == Reply("No.", thought)
    text = f"So:\n```\n{MARKED}\n"
    assert parse(text, "hermes", ending=STOPPED) == Reply(text)


def test_a_call_from_open_reasoning_may_quote_the_end_of_reasoning():
    reply = every_way("<think>Hm." + QWEN.format("`</think>`"), "qwen3_coder", "think")
    assert reply.parsed() == Reply("", "Hm.", (("find", {"text": "`</think>`"}),))


def test_a_call_after_an_echo_is_no_part_of_it():
    assert every_way(f"{MARKED}\n{CALL}\n{MARKED}", "hermes").parsed() == Reply(CALL, "", FOUND * 2)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"name": "lose", "arguments": {}}</tool_call>'),
        ("mistral", "[TOOL_CALLS]lose[ARGS]{}"),
        ("qwen3_coder", "<tool_call>\n<function=lose>\n</function>\n</tool_call>"),
        ("openai", "<|channel|>commentary to=functions.lose<|message|>{}<|call|>"),
    ],
)
def test_a_marked_call_to_an_unknown_tool_goes_to_the_client(family, text):
    assert every_way(text, family) == Reply(calls=(("lose", "{}"),))
    assert slips_in(text, family) == ["unknown_tool"]


def test_a_sanitised_id_gets_its_own_form_back():
    events = new_parser("kimi_k2").feed(KIMI.format("functions_find_json_7"))
    assert events[0] == CallStart(0, "find_json", "functions.find_json:7")


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SECTION = "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>"
ECHO = "<|tool_call_start|>[find(text='a')]<|tool_call_end|>[find(text='a')]<|tool_call_end|>"
DROPPED, IGNORED = ["markup_dropped"], ["tool_call_ignored"]


@pytest.mark.parametrize(
    ("family", "reasoning", "text", "expected", "slips"),
    [
        ("hermes", "think", "</think>Yes.", Reply("Yes."), DROPPED),
        ("hermes", "think", "Yes.<think>Hm.</think>", Reply("Yes.", "Hm."), []),
        ("hermes", "think", "Write <think>x</think>.", Reply("Write <think>x</think>."), []),
        ("hermes", "think", "```\n</think>\n```", Reply("```\n</think>\n```"), []),
        ("hermes", "think", "<think>Hm.", Reply("", "Hm."), ["reasoning_not_closed"]),
        ("hermes", "think", "<think>`</think>`</think>Yes.", Reply("Yes.", "`</think>`"), []),
        ("hermes", "think", "<think>`a`</think>`b`", Reply("`b`", "`a`"), []),
        (
            "hermes",
            "think_response",
            '<response>{"a": "</response>"}</response>',
            Reply('{"a": "</response>"}'),
            [],
        ),
        ("gemma4", "gemma4", "<|channel><|channel>thought\n<channel|>Yes.", Reply("Yes."), []),
        ("gemma4", "gemma4", "Yes.<|channel><|channel>thought\n<channel|>", Reply("Yes."), []),
        ("gemma4", "gemma4", "<|channel>Hm.<channel|>Yes.", Reply("Yes.", "Hm."), []),
        ("gemma4", "gemma4", "Yes.<|channel>thought\n<channel|>", Reply("Yes."), []),
        ("lfm2", None, ECHO, Reply("[find(text='a')]", "", FOUND), IGNORED),
        (
            "kimi_k2",
            None,
            SECTION.format(" um " + KIMI.format("functions.find:0")),
            Reply(calls=FOUND),
            DROPPED,
        ),
        (
            "hermes",
            None,
            f"<tool_call>{CALL}</tool_call>Done.</tool_call>",
            Reply("Done.", "", FOUND),
            DROPPED,
        ),
        (
            "openai",
            None,
            ANALYSIS + "<|channel|>commentary to=assistant<|channel|>final<|message|>Yes.",
            Reply("Yes.", "Hm."),
            [],
        ),
        (
            "openai",
            None,
            "<|channel|>analysis to=python code<|message|>print(1)<|call|>",
            Reply("", "print(1)"),
            IGNORED,
        ),
        ("inkling", None, "<|content_text|>Yes.<|end_message|>", Reply("Yes."), []),
        ("inkling", None, "No header at all.", Reply("No header at all."), []),
        (
            "inkling",
            None,
            f"<|content_thinking|>Hm.<|end_message|><|message_model|>find{INKLING}"
            f"<|message_model|>{INKLING}",
            Reply("", "Hm.", FOUND * 2),
            [],
        ),
        ("inkling", None, f"<|content_thinking|>Hm.{INKLING}", Reply("", "Hm.", FOUND), []),
    ],
)
def test_markup_and_headers_stay_out_of_the_content(family, reasoning, text, expected, slips):
    assert every_way(text, family, reasoning).parsed() == expected
    assert slips_in(text, family, reasoning) == slips


@pytest.mark.parametrize("text", [hermes('{"text": word}'), hermes('{"tags": [1}'), QWEN[:46]])
def test_arguments_that_are_no_json_give_a_warning_unless_a_limit_cut_them(text):
    family = "qwen3_coder" if "<function=" in text else "hermes"
    assert "malformed_tool_call" in slips_in(text, family)
    assert slips_in(text[:42], family, None, "any", CUT) == []


def test_reasoning_streams_on_once_a_draft_is_known_to_be_one():
    parser = new_parser("hermes", "think")
    assert parser.feed(f"<think>Try <tool_call>{CALL}</tool_call>") == [ReasoningDelta("Try")]
    assert parser.feed(" or") == [ReasoningDelta(f" <tool_call>{CALL}</tool_call> or")]


def test_a_call_after_a_sentence_streams_at_once():
    events = new_parser("qwen3_coder").feed("I will look. " + QWEN[:45] + "some")
    assert events[:2] == [ContentDelta("I will look."), CallStart(0, "find")]
    assert events[2:] == [ArgumentsDelta(0, '{"text": "some')]


def test_a_call_too_long_to_be_a_draft_streams_from_open_reasoning():
    parser, value = new_parser("qwen3_coder", "think"), "word " * (MAX_HELD // 4)
    events = parser.feed("<think>Hm." + QWEN[:45] + value)
    assert collect(events).calls
    events += parser.feed(QWEN[47:]) + parser.finish(END)
    assert collect(events).parsed() == Reply("", "Hm.", (("find", {"text": value}),))
