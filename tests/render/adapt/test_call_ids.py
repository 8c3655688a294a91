import re

import pytest

from tests.support.chat_templates import QUIRKS
from tests.support.chats import answer, call, calling, codes, say

NAMING, ASK = QUIRKS["naming_ids"], say("user", "Q")


def history(one, two, three):
    """The first two results come in the other order."""
    return [
        ASK,
        calling(call("{}", one, "stock"), call("{}", two, "clock")),
        answer("noon", two),
        answer("many", one),
        calling(call("{}", three, "stock")),
        answer("few", three),
    ]


def shown(text):
    """The IDs of the calls, and the ID that each result is shown with."""
    results = re.findall(r"tool\n(.*?)=(\w+)", text)
    return re.findall(r"\[(\S+) ", text), {said: call_id for call_id, said in results}


@pytest.mark.parametrize(
    "ids", [("functions_stock_0", "functions_clock_1", "x"), ("toolu_1", "toolu_2", "toolu_1")]
)
@pytest.mark.parametrize(
    ("template", "own"),
    [
        ("naming_ids", ["functions.stock:0", "functions.clock:1", "functions.stock:2"]),
        ("ids_by_turn", ["fn.stock-0", "fn.clock-1", "fn.stock-0"]),
        ("ids_by_chat", ["stock:0", "clock:1", "stock:2"]),
    ],
)
def test_history_shows_the_models_own_ids(render, template, own, ids):
    out = render(QUIRKS[template], *history(*ids))
    assert shown(out.text) == (own, dict(zip(("many", "noon", "few"), own, strict=True)))
    assert codes(out) == {"call_ids_changed"}
    assert out.text.startswith(render(QUIRKS[template], *history(*ids)[:4]).text)


@pytest.mark.parametrize("ids", [(None, None, None), ("same", "same", "same")])
def test_results_that_no_id_tells_apart_are_paired_in_order(render, ids):
    calls, results = shown(render(NAMING, *history(*ids)).text)
    assert list(results.values()) == calls
    assert len(set(calls)) == 3


def test_ids_that_the_model_wrote_stay_and_are_counted_on_from(render):
    own = ["functions.stock:7", "functions.clock:8", "functions.stock:9"]
    out = render(NAMING, *history(*own))
    assert (shown(out.text)[0], out.warnings) == (own, ())
    for third in (
        "call_1",
        "functions.stock:7",
        "functions.clock:20",
        "functions.stock:" + "1" * 5000,
    ):
        assert shown(render(NAMING, *history(*own[:2], third)).text)[0] == own


def test_a_late_result_finds_its_call(render):
    ask, both, noon, many, again, few = history("a", "b", "c")
    _, results = shown(render(NAMING, ask, both, noon, again, many, few).text)
    assert (results["many"], results["few"]) == ("functions.stock:0", "functions.stock:2")


def test_ids_that_are_never_shown_are_made_unique_in_silence(render):
    out = render(QUIRKS["unseen_ids"], *history("a", "b", "b"))
    assert shown(out.text)[1] == {"noon": "clock", "many": "stock", "few": "stock"}
    assert out.warnings == ()


def test_results_are_sorted_for_a_template_that_labels_them_by_place(render):
    ask, both, noon, many, *rest = history(*"abc")
    out = render(QUIRKS["ids_by_order"], ask, both, noon, many, *rest)
    assert shown(out.text)[1] == {"many": "stock:0", "noon": "clock:1", "few": "stock:2"}
    assert codes(out) == {"results_reordered"}
    in_order = render(QUIRKS["ids_by_order"], ask, both, many, noon, *rest)
    assert (in_order.text, in_order.warnings) == (out.text, ())


def test_vllm_shows_them_as_sent(render):
    options = {"match": "vllm", "tokenizer_loader": "file"}
    assert shown(render(NAMING, *history(*"abc"), options=options).text)[0] == [*"abc"]


@pytest.mark.parametrize(
    "name", ["Kimi-K2.5", "Kimi-K2-Instruct", "Kimi-K2-Thinking", "moonshotai-Kimi-K2"]
)
def test_kimi_sees_each_of_its_ids_in_a_call_and_in_a_result(published, name):
    text = published(f"{name}.jinja").render({"messages": history(*"abc")}).text
    calls = re.findall(r"<\|tool_call_begin\|>(.*?)<", text)
    assert calls[:2] == ["functions.stock:0", "functions.clock:1"]
    results = re.findall(r"Return of ([\w.:]+)\W+n?(noon|many|few)", text)
    assert {said: i for i, said in results} == dict(
        zip(("many", "noon", "few"), calls, strict=True)
    )
