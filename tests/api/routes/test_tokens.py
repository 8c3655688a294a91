from tests.support.dialects import HI, MESSAGES, agent_renderer

TRUNCATE = "/_resource_governor/truncate"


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
