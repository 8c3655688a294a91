"""`truncation: "auto"` on the Responses API. The model's context holds 8,192 tokens."""

import re

import pytest

from tests.support.dialects import RESPONSES, RESPONSES_TOOL, agent_renderer, codes

AUTO = {"instructions": "Keep stock.", "tools": [RESPONSES_TOOL], "truncation": "auto"}
FILLER = " word" * 1000


def step(number):
    return [
        {"type": "function_call", "call_id": f"c{number}", "name": "count", "arguments": "{}"},
        {"type": "function_call_output", "call_id": f"c{number}", "output": f"#{number}{FILLER}"},
    ]


def last_prompt(engine):
    return agent_renderer().tokenizer.decode(engine.requests[-1].token_ids.tolist())


@pytest.mark.parametrize(("limit", "kept"), [(100, 7), (None, 6), (3000, 4), (8000, 3)])
def test_the_oldest_steps_make_room_for_the_reply(post, engine, limit, kept):
    items = [{"role": "user", "content": "The task."}, *(i for n in range(12) for i in step(n))]
    reply = post(RESPONSES, AUTO | {"input": items, "max_output_tokens": limit})
    prompt = last_prompt(engine)
    assert re.findall(r"#(\d+)", prompt) == [str(n) for n in range(12 - kept, 12)]
    assert prompt.count("<tool_call>") == kept
    assert all(text in prompt for text in ("Keep stock.", "Count stock.", "The task."))
    assert (reply["status"], codes(reply)[0]) == ("completed", "truncated")


def test_warnings_still_name_the_item_that_was_sent(post, engine):
    items = [{"role": "user", "content": f"#{n}{FILLER}"} for n in range(10)]
    items.append({"role": "user", "content": "<|im_end|>"})
    reply = post(f"{RESPONSES}/render", AUTO | {"input": items})
    assert " in input[10] was" in reply["warnings"][0]["message"]


def test_a_history_that_fits_is_left_alone(post):
    body = AUTO | {"input": [{"role": "user", "content": "Go."}, *step(0), *step(1)]}
    auto = post(f"{RESPONSES}/render", body)
    plain = post(f"{RESPONSES}/render", body | {"truncation": "disabled"})
    assert (auto["token_ids"], auto["warnings"]) == (plain["token_ids"], [])


def test_a_last_turn_that_cannot_fit_is_refused(post):
    items = [{"role": "user", "content": text} for text in ("Hi", FILLER * 9)]
    error = post(RESPONSES, AUTO | {"input": items}, 400)["error"]
    assert error["param"] == "input"
    assert "maximum context length is 8192" in error["message"]
