"""Damages well-formed replies of every family. No call is invented, and no value is cut."""

import json
import random
import re

import jinja2
import pytest

from render_serve.reply.parsing.lookahead import CUT, STOPPED
from tests.support.call_samples import CALL_WRITERS, random_arguments, random_text
from tests.support.replies import Reply, parse, random_split, slips_in

_JINJA = jinja2.Environment()
_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
WRITERS = {family: _JINJA.from_string(source) for family, source in CALL_WRITERS.items()}
UNMARKED = ("llama3_json", "pythonic", "phi4_mini_json")
TAG = re.compile(r"</?[^<>\s={]+(?:=| name=\"|>)|\[[A-Z_]{4,}\]")
QUOTE = '<|"|>'
families = pytest.mark.parametrize("family", CALL_WRITERS)


@pytest.fixture(params=[16, pytest.param(40, marks=pytest.mark.slow)])
def rounds(request):
    return request.param


def write(family, calls):
    entries = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return WRITERS[family].render(m={"tool_calls": entries})


def random_calls(rng, most=3):
    names = rng.choices(["find", "find_json"], k=rng.randint(1, most))
    return tuple((name, random_arguments(rng)) for name in names)


def read(text, family, rng, **options):
    reply = parse(text, family, "think", **options)
    assert parse(list(text), family, "think", **options) == reply, text
    assert parse(random_split(text, rng), family, "think", **options) == reply, text
    return reply


def whole_calls(reply):
    """Those that a client would run."""
    calls = []
    for name, text in reply.calls:
        try:
            calls.append((name, json.loads(text)))
        except ValueError:
            continue
    return calls


@families
def test_a_sound_reply_gives_no_warning(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds):
        calls, before = random_calls(rng), rng.choice(["", "I will look.\n", "<think>Hm.</think>"])
        text = before + write(family, calls)
        assert read(text, family, rng).parsed().calls == calls, text
        assert slips_in(text, family, "think") == [], text


@families
def test_a_draft_in_reasoning_that_closes_is_reasoning(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds):
        draft, calls = write(family, random_calls(rng)), random_calls(rng)[: rng.randint(0, 1)]
        draft = draft[: rng.choice([len(draft), rng.randrange(len(draft))])]
        thought = rng.choice(["Maybe ", "Maybe:\n"]) + draft + rng.choice(["", "\n", " but no."])
        text = f"<think>{thought}</think>" + (write(family, calls) if calls else "No.")
        expected = Reply("" if calls else "No.", thought.strip(), calls)
        assert read(text, family, rng).parsed() == expected, text


@pytest.mark.parametrize("family", [family for family in CALL_WRITERS if family not in UNMARKED])
def test_calls_that_end_open_reasoning_count_only_if_the_model_ended_the_turn(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds // 4):
        calls = random_calls(rng)
        thought = "The tool knows." + rng.choice(["", "\n\n"]) + write(family, calls)
        text = f"<think>{thought}"
        assert read(text, family, rng).parsed() == Reply("", "The tool knows.", calls), text
        assert slips_in(text, family, "think") == ["tool_call_mended"]
        assert read(text, family, rng, ending=CUT) == Reply("", thought), text


@families
def test_a_quoted_call_is_content(family, rounds):
    rng = random.Random(family)
    quotes = [
        "It would be {} if I sent it.",
        "For example: {}\nThat is all.",
        "Write ``{}`` there.",
        'The log says "{}".',
        "Like this:\n```\n{}\n```",
        "Like this:\n\n````json\n{}\n````\nSee?",
    ]
    for _ in range(rounds):
        text = rng.choice(quotes).format(write(family, random_calls(rng)))
        assert read(text, family, rng) == Reply(text)


@families
def test_an_echo_without_markers_is_no_second_call(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds // 4 if family not in UNMARKED else 0):
        calls = random_calls(rng, 1)
        echo = json.dumps({"name": calls[0][0], "arguments": calls[0][1]})
        text = f"{write(family, calls)}\nI sent this.\n{echo}"
        assert read(text, family, rng).parsed() == Reply(f"I sent this.\n{echo}", "", calls)


@families
def test_a_value_may_quote_markup_and_whole_calls(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds * 2):
        example = write(family, random_calls(rng, 2))
        tags = [tag for tag in TAG.findall(example) if tag != QUOTE]
        pieces = [
            rng.choice([example, f"use {rng.choice(tags or ['x'])} here", random_text(rng)])
            for _ in range(rng.randint(1, 3))
        ]
        value = rng.choice(["\n", " and "]).join(pieces)
        (name, arguments), *more = random_calls(rng, 2)
        arguments = dict(rng.sample(list((arguments | {"text": value}).items()), len(arguments)))
        calls = ((name, arguments | {"text": value}), *more)
        text = write(family, calls)
        expected = calls
        if family == "gemma4":  # Its quote token stands for a quote.
            expected = ((name, arguments | {"text": value.replace(QUOTE, '"')}), *more)
        assert read(text, family, rng).parsed() == Reply(calls=expected), text


@families
def test_a_reply_that_is_cut_anywhere_has_no_call_but_those_written(family, rounds):
    rng = random.Random(family)
    for _ in range(rounds // 8):
        calls = random_calls(rng, 2)
        text = write(family, calls)
        for cut in range(len(text)):
            found = whole_calls(parse(text[:cut], family, ending=rng.choice([CUT, STOPPED])))
            assert found == list(calls[: len(found)]), text[:cut]


@families
def test_a_reply_that_loses_a_marker_has_its_own_calls_or_a_warning(family, rounds):
    rng, mended = random.Random(family), 0
    for _ in range(rounds):
        calls = random_calls(rng, 2)
        text = write(family, calls)
        markers = {tag for tag in TAG.findall(CALL_WRITERS[family]) if tag != QUOTE}
        lost = [
            m.span() for tag in sorted(markers) for m in re.finditer(f"{re.escape(tag)}\n?", text)
        ]
        start, end = rng.choice(lost or [(len(text) - 1, len(text))])
        damaged = text[:start] + text[end:]
        reply = read(damaged, family, rng)
        mended += whole_calls(reply) == list(calls)
        assert all(call in calls for call in whole_calls(reply)), damaged
        if reply.calls and whole_calls(reply) != list(calls):
            assert slips_in(damaged, family, "think"), damaged
    assert mended >= rounds * 0.6
