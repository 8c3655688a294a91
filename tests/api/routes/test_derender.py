import json

import pytest

from tests.support.dialects import CHAT, COMPLETIONS, GENERATE, HI, TOOL, codes, says_call, sse

REQUEST = {"messages": HI, "tools": [TOOL]}
TURN = "<think>Hm, 倉.</think>Checking." + says_call(item="bolt")


def without_call_ids(choice):
    for call in choice["message"].get("tool_calls", ()):
        assert call.pop("id")
    return choice


def test_render_generate_and_derender_give_the_chat_routes_reply(post, engine):
    engine.respond = lambda request: TURN
    request = REQUEST | {"logprobs": True, "top_logprobs": 1, "n": 2}
    direct = post(CHAT, request)
    generated = post(GENERATE, post(f"{CHAT}/render", request))
    reply = post(f"{CHAT}/derender", {"generate_response": generated, "chat_request": request})
    assert [*map(without_call_ids, reply["choices"])] == [*map(without_call_ids, direct["choices"])]
    assert (reply["id"], reply["usage"]) == (generated["request_id"], direct["usage"])


def test_a_last_token_that_is_no_stop_token_is_kept(post, engine):
    choice = {"index": 0, "token_ids": engine.encode("Hello there"), "finish_reason": "stop"}
    body = {"generate_responses": [{"choices": [choice]}] * 2, "prompt_tokens": [3, 4]}
    reply = post(f"{COMPLETIONS}/derender", body)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == [*enumerate(["Hello there"] * 2)]
    assert reply["usage"]["total_tokens"] == 11
    error = post(f"{COMPLETIONS}/derender", body | {"prompt_tokens": [3]}, 400)["error"]
    assert error["param"] == "prompt_tokens"


def derender_stream(post, path, chunks, **fields):
    state = None
    for chunk in chunks:
        body = {"stream": True, "generate_chunk": chunk, "stream_state": state, **fields}
        reply = post(f"{path}/derender", body)
        state = reply["stream_state"]
        yield reply["chunk"], state


@pytest.mark.parametrize("size", [1, 5])
def test_a_stream_is_derendered_chunk_by_chunk(client, post, engine, size):
    engine.chunk = size
    engine.say(TURN)
    request = REQUEST | {"stream": True, "stream_options": {"include_usage": True}}
    chunks = sse(client.post(GENERATE, json=post(f"{CHAT}/render", request)).text)[:-1]
    *written, last = (c for c, _ in derender_stream(post, CHAT, chunks, chat_request=request))
    deltas = [chunk["choices"][0]["delta"] for chunk in written]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Hm, 倉."
    assert "".join(delta.get("content", "") for delta in deltas) == "Checking."
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(call["function"]["arguments"] for call in calls) == '{"item": "bolt"}'
    assert written[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert last["usage"]["completion_tokens"] == len(engine.encode(TURN)) + 1


def test_stop_strings_span_chunks_and_end_the_choice(post, engine):
    chunks = [
        {"choices": [{"token_ids": [token]}]} for token in engine.encode("one two three four")
    ]
    request = {"prompt": "a", "stop": "o th"}
    written = derender_stream(post, COMPLETIONS, chunks, completion_request=request)
    choices = [choice for chunk, _ in written for choice in chunk["choices"]]
    assert "".join(choice["text"] for choice in choices) == "one tw"
    assert choices[-1]["finish_reason"] == "stop"


def test_the_state_of_a_stream_does_not_grow(post, engine):
    chunks = [{"choices": [{"token_ids": engine.encode(" word" * 200)}]}] * 20
    written = derender_stream(post, CHAT, chunks, chat_request=REQUEST)
    sizes = [len(json.dumps(state)) for _, state in written]
    assert max(sizes) <= sizes[0] + 16


def test_bad_derender_input_is_named(post):
    def refusal(choice, **fields):
        body = {"stream": True, "generate_chunk": {"choices": [choice]}, **fields}
        return post(f"{CHAT}/derender", body, 400)["error"]["param"]

    assert refusal({"token_ids": [10**6]}) == "generate_chunk.choices[0].token_ids[0]"
    assert refusal({}, stream_state={"choices": {"0": {"reader": "junk"}}}) == "stream_state"
    assert refusal({}, chat_request={"messages": [{}]}) == "chat_request.messages[0].role"


def test_an_engines_error_event_is_no_chunk(post):
    body = {"stream": True, "generate_chunk": {"error": {"message": "the engine died"}}}
    assert post(f"{CHAT}/derender", body, 400)["error"]["param"] == "generate_chunk.choices"


def generated(ids, **choice):
    return {"choices": [{"index": 0, "token_ids": ids, "finish_reason": "stop", **choice}]}


def test_the_prompt_may_come_with_the_engines_reply(post, engine):
    prompt = engine.encode("<|im_start|>assistant\n<think>\n")
    source = generated(engine.encode("Hm.</think>Yes.")) | {"prompt_token_ids": prompt}
    request = {"messages": HI, "return_token_ids": True}
    whole = post(f"{CHAT}/derender", {"generate_response": source, "chat_request": request})
    ((chunk, _),) = derender_stream(post, CHAT, [source], chat_request=request)
    for message in (whole["choices"][0]["message"], chunk["choices"][0]["delta"]):
        assert (message["reasoning"], message["content"]) == ("Hm.", "Yes.")
    assert whole["prompt_token_ids"] == chunk["prompt_token_ids"] == prompt


def test_each_completion_has_its_own_prompt(post):
    two = {"choices": generated([30])["choices"] * 2}
    body = {
        "generate_responses": [two, two | {"prompt_token_ids": [41]}],
        "prompt_token_ids": [[40], None],
        "completion_request": {"prompt": ["a", "b"], "n": 2, "return_token_ids": True},
    }
    choices = post(f"{COMPLETIONS}/derender", body)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[40], [40], [41], [41]]


def test_what_stopped_the_engine_is_not_shown(post, engine):
    def derender(choice, **fields):
        body = {"generate_responses": [generated(ids, **choice)], **fields}
        (written,) = post(f"{COMPLETIONS}/derender", body)["choices"]
        return written["text"], written["stop_reason"]

    ids = engine.encode("one two three")
    assert derender({"stop_reason": "o thr"}) == ("one tw", "o thr")
    request = {"prompt": "a", "stop_token_ids": ids[-1:]}
    assert derender({}, completion_request=request) == ("one two", ids[-1])


def test_derender_says_what_it_could_not_do(post, engine):
    broken = '<tool_call>{"name": "count", "arguments": {"item": nut}}</tool_call>'
    source = generated(engine.encode(broken))
    assert codes(post(f"{CHAT}/derender", {"generate_response": source})) == ["no_chat_request"]
    body = {"generate_response": source, "chat_request": REQUEST | {"echo": True}}
    assert codes(post(f"{CHAT}/derender", body)) == ["echo_ignored", "malformed_tool_call"]
    chunks = derender_stream(post, CHAT, [{"choices": [{"token_ids": [30]}]}] * 2)
    assert [codes(chunk) for chunk, _ in chunks] == [["no_chat_request"], []]


def test_kv_transfer_params_are_passed_on(post):
    source = generated([30]) | {"kv_transfer_params": {"remote_block_ids": [7]}}
    reply = post(f"{CHAT}/derender", {"generate_response": source})
    assert reply["kv_transfer_params"] == {"remote_block_ids": [7]}
