import json

import pytest

from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    TOOL,
    agent_renderer,
    says_call,
    sse,
)

TRUNCATE = "/_resource_governor/truncate"
REQUEST = {"messages": HI, "tools": [TOOL]}
TURN = "<think>Hm, 倉.</think>Checking." + says_call(item="bolt")


def test_tokenize_and_detokenize(post):
    reply = post("/tokenize", {"prompt": "Be brief.", "return_token_strs": True})
    assert (reply["count"], reply["token_strs"]) == (3, ["Be", "Ġbrief", "."])
    assert reply["max_model_len"] == agent_renderer().max_model_len
    assert post("/detokenize", {"tokens": [*reply["tokens"], 2]})["prompt"] == "Be brief.<|im_end|>"
    assert post("/tokenize", {"prompt": ""})["tokens"] == []
    assert post("/detokenize", {"tokens": [1, 10**6]}, 400)["error"]["param"] == "tokens[1]"
    assert post("/tokenize", {"prompt": "a", "messages": HI}, 400)["error"]["param"] == "prompt"


def test_counts_ignore_the_context_length_and_leave_media_out(post):
    long = [{"role": "user", "content": " a" * 20_000}]
    assert post("/tokenize", {"messages": long})["count"] > 20_000
    assert post(f"{MESSAGES}/count_tokens", {"messages": long})["input_tokens"] > 20_000
    blocks = [{"type": "text", "text": "Hi"}, {"type": "image", "source": {}}]
    reply = post(f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": blocks}]})
    assert reply["input_tokens"] == post("/tokenize", {"messages": HI})["count"]
    assert reply["warnings"]


def test_truncation_keeps_the_tokens_that_both_conversations_share(client, post, engine):
    messages = [*HI, {"role": "user", "content": "More"}]
    body = {"messages": messages, "messages_to_retain": HI, "cache_salt": "s"}
    assert client.post(TRUNCATE, json=body).status_code == 200
    assert client.post(TRUNCATE, json={"messages": messages}).status_code == 200
    (ids, keep, salt), (_, nothing, _) = engine.truncations
    assert (ids, salt, nothing) == (post("/tokenize", {"messages": messages})["tokens"], "s", 0)
    kept = agent_renderer().tokenizer.decode(ids[:keep])
    assert kept == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>"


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
