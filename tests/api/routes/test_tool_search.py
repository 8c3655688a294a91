"""Deferred tools stay out of the prompt until a search by the client has found them."""

import json

import openai
import pytest

from tests.support.dialects import (
    ANTHROPIC_TOOL,
    FUNCTION,
    HI,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SCHEMA,
    codes,
    says_call,
)

SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds.",
    "parameters": SCHEMA,
}
DEFERRED = RESPONSES_TOOL | {"defer_loading": True}
SHOP = {"type": "namespace", "name": "shop", "description": "The shop.", "tools": [DEFERRED]}
CALL = {
    "type": "tool_search_call",
    "call_id": "s",
    "execution": "client",
    "arguments": {"item": "x"},
}


def found(*tools, call_id="s"):
    return {"type": "tool_search_output", "call_id": call_id, "execution": "client", "tools": tools}


def shown(post, path, **body):
    """The tools in the prompt, and the reply of the render route."""
    reply = post(f"{path}/render", body | {"return_prompt_text": True})
    lines = reply["prompt_text"].splitlines()
    return [json.loads(line)["function"] for line in lines if line.startswith('{"type"')], reply


def names(post, path, **body):
    return [tool["name"] for tool in shown(post, path, **body)[0]]


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_searches_and_calls_what_it_found(url, engine, stream):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)
    engine.say(says_call("tool_search", item="stock"), says_call("shop__count", item="nut"))

    def turn(items):
        if not stream:
            return sdk.responses.create(model="m", input=items, tools=[SEARCH]).output
        events = sdk.responses.create(model="m", input=items, tools=[SEARCH], stream=True)
        return [event.item for event in events if event.type == "response.output_item.done"]

    (search,) = turn(HI)
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert (search.arguments, search.status) == ({"item": "stock"}, "completed")
    (call,) = turn([*HI, search, found(SHOP, call_id=search.call_id)])
    assert (call.type, call.namespace, call.name) == ("function_call", "shop", "count")
    prompt = engine.renderer.tokenizer.decode(engine.requests[-1].token_ids.tolist())
    assert says_call("tool_search", item="stock") in prompt
    assert "These tools can now be called: shop__count" in prompt


def test_a_found_tool_is_listed_once_and_last(post):
    history = [*HI, CALL, found(DEFERRED), CALL, found(DEFERRED)]
    assert names(post, RESPONSES, input=HI, tools=[DEFERRED, SEARCH]) == ["tool_search"]
    tools, reply = shown(post, RESPONSES, input=history, tools=[DEFERRED, SEARCH])
    assert tools[1:] == [FUNCTION]  # Without `defer_loading`, on which a template would hide it.
    assert codes(reply) == []
    assert names(post, RESPONSES, input=history, tools=[RESPONSES_TOOL]) == ["count"]
    assert "No tools were" in shown(post, RESPONSES, input=[*HI, CALL, found()])[1]["prompt_text"]


def test_a_deferred_tool_is_shown_if_it_is_chosen_or_nothing_could_find_it(post):
    chosen = {"tools": [DEFERRED, SEARCH], "tool_choice": {"type": "function", "name": "count"}}
    assert names(post, RESPONSES, input=HI, **chosen) == ["count", "tool_search"]
    tools, reply = shown(post, RESPONSES, input=HI, tools=[DEFERRED, {"type": "tool_search"}])
    assert (tools, codes(reply)) == ([FUNCTION], ["tools_skipped"])


def test_a_search_that_a_server_ran_leaves_only_its_tools(post):
    items = [item | {"execution": "server", "call_id": None} for item in (CALL, found(DEFERRED))]
    tools, reply = shown(post, RESPONSES, input=[*HI, *items])
    assert (tools, codes(reply)) == ([FUNCTION], ["items_skipped"])


def test_a_tool_reference_loads_an_anthropic_tool(post):
    later, finder = ANTHROPIC_TOOL | {"defer_loading": True}, ANTHROPIC_TOOL | {"name": "find"}
    tools = [later, finder, later | {"name": "unused"}]
    reference = {"type": "tool_reference", "tool_name": "count"}
    use = {"type": "tool_use", "id": "s", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "s", "content": [reference]}
    history = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert names(post, MESSAGES, messages=HI, tools=tools) == ["find"]
    assert shown(post, MESSAGES, messages=history, tools=tools)[0][1:] == [FUNCTION]
    choice = {"type": "tool", "name": "unused"}
    assert names(post, MESSAGES, messages=HI, tools=tools, tool_choice=choice) == ["find", "unused"]
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert names(post, MESSAGES, messages=HI, tools=[later, hosted]) == ["count"]
