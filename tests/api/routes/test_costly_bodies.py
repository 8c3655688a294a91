"""Bodies whose cost is out of proportion are refused by name, and large honest ones are not."""

import httpx
import pytest

from render_serve.api.server_options import ServerOptions
from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    agent_renderer,
    codes,
    sse,
)
from tests.support.scripted_engine import ScriptedEngine, make_service, serving

LONG_TOKEN = 46_778  # 81 characters.
BIAS = dict.fromkeys(map(str, range(5000)), 1)
STOPS = [f"{i:x<1000}" for i in range(64)]
VALUES = "values of the body"


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(agent_renderer())


def connected(engine, **options):
    with (
        serving(make_service(agent_renderer(), engine, role="router", **options)) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def default(engine):
    yield from connected(engine)


@pytest.fixture(scope="module")
def small(engine):
    """Smaller bodies then show the same."""
    yield from connected(engine, max_request_memory=16 << 20)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def assert_refused(client, reply, cause):
    assert reply.status_code == 413, reply.text[:300]
    message = reply.json()["error"]["message"]
    assert "--max-request-memory" in message
    assert cause in message
    assert client.post(CHAT, json={"messages": HI}).status_code == 200


@pytest.mark.parametrize(
    ("path", "start", "item", "count", "end"),
    [
        (CHAT, '{"messages":[{"role":"user","content":"Hi"}],"x":[', "[],", 10**7, "0]}"),
        ("/detokenize", '{"tokens":[', "7,", 10**7, "7]}"),
        (CHAT, '{"messages":[{"role":"user","content":[', '{"text":"a"},', 10**6, '"a"]}]}'),
        (RESPONSES, '{"input":"Hi","metadata":{"a":[', "7" * 4200 + ",", 5000, "7]}}"),
    ],
    ids=["unknown field", "detokenize", "parts", "long numbers"],
)
def test_values_that_are_costly_to_parse_are_refused(default, path, start, item, count, end):
    assert_refused(default, default.post(path, content=start + item * count + end), VALUES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_another_encoding_hides_no_values(small, encoding):
    body = '{"a":"\\"","x":[' + "[]," * 400_000 + "0]}"
    assert_refused(small, small.post(CHAT, content=body.encode(encoding)), "body")


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        (20_000, {"stop": STOPS}),
        (2000, {"logit_bias": BIAS}),
        (2000, {"kv_transfer_params": {"a": "a" * 100_000}}),
    ],
    ids=["stop", "logit_bias", "kv_transfer_params"],
)
def test_prompts_times_settings_are_refused(default, prompts, settings):
    reply = default.post(f"{COMPLETIONS}/render", json={"prompt": ["a"] * prompts, **settings})
    assert_refused(default, reply, "repeated for each prompt")


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}, *HI]}


def nested_documents(content, depth):
    for _ in range(depth):
        content = [{"type": "document", "source": {"type": "content", "content": content}}]
    return content


def derendered(*choices, **more):
    return {"generate_response": {"choices": list(choices)}, **more}


def in_own_syntax(grammar, after=()):
    extra = {"own_syntax": {"grammar": grammar, "after_token_ids": after}}
    return {"token_ids": [5], "sampling_params": {"n": 128, "extra_args": extra}}


NAMESPACE = {"type": "namespace", "name": "n", "description": "word " * 2000}
KEYS = dict.fromkeys(map(str, range(10_000)), 1)
SEQUENCES = "for each sequence"
COSTLY = {
    "n, bias": (CHAT, {"messages": HI, "n": 128, "logit_bias": BIAS}, SEQUENCES),
    "prompts, bias": (COMPLETIONS, {"prompt": ["a"] * 128, "logit_bias": BIAS}, SEQUENCES),
    "n, stop IDs": (
        GENERATE,
        {"token_ids": [5], "sampling_params": {"n": 128, "stop_token_ids": [7] * 9000}},
        SEQUENCES,
    ),
    "n, own grammar": (GENERATE, in_own_syntax(f'start: "{"a" * 760_000}"'), SEQUENCES),
    "n, own marker": (GENERATE, in_own_syntax('start: "a"', [7] * 9000), SEQUENCES),
    "n, prompt": (COMPLETIONS, {"prompt": [5] * 8000, "n": 128}, SEQUENCES),
    "prompt logprobs": (COMPLETIONS, {"prompt": [5] * 2000, "prompt_logprobs": 20}, SEQUENCES),
    "n, echo": (COMPLETIONS, {"prompt": [LONG_TOKEN] * 999, "n": 64, "echo": True}, SEQUENCES),
    "long tokens": ("/detokenize", {"tokens": [LONG_TOKEN] * 30_000}, "text of the token IDs"),
    "derender": (
        f"{CHAT}/derender",
        derendered({"token_ids": [LONG_TOKEN] * 30_000}),
        "text of the token IDs",
    ),
    "choices, prompt": (
        f"{CHAT}/derender",
        derendered(
            *[{"token_ids": [5]}] * 128,
            prompt_token_ids=[5] * 9000,
            chat_request={"messages": HI, "return_token_ids": True},
        ),
        "for each choice",
    ),
    "streamed choices, prompt": (
        f"{COMPLETIONS}/derender",
        {
            "stream": True,
            "prompt_token_ids": [5] * 9000,
            "completion_request": {"prompt": "a", "return_token_ids": True},
            "generate_chunk": {"choices": [{"index": i, "token_ids": [5]} for i in range(128)]},
        },
        "for each choice",
    ),
    "certain logprobs": (
        COMPLETIONS,
        {"prompt": "a", "n": 16, "logprobs": 0, "max_tokens": 4000, "ignore_eos": True},
        "as a stream",
    ),
    "tokens": ("/tokenize", {"prompt": "1 " * 450_000}, "prompt's tokens"),
    "one word": ("/tokenize", {"prompt": "a" * 400_000}, "no place to split"),
    "token names": (
        "/tokenize",
        {"prompt": "1 " * 100_000, "return_token_strs": True},
        "each token",
    ),
    "inspector": (f"/inspect{COMPLETIONS}", {"prompt": "1 " * 50_000}, "each token"),
    "control text": ("/tokenize", user("<|im_end|>" * 10_000), "control-token text"),
    "template": ("/tokenize", user("word " * 190_000), "chat template writes"),
    "text": ("/tokenize", user("word " * 500_000), "prompt's text"),
    "kwargs": (CHAT, {"messages": HI, "chat_template_kwargs": KEYS}, "chat_template_kwargs"),
    "message keys": (CHAT, {"messages": [HI[0] | KEYS]}, "own fields"),
    "namespace": (
        RESPONSES,
        {"input": "Hi", "tools": [NAMESPACE | {"tools": [{"name": "f"}] * 2000}]},
        "for each tool",
    ),
    "echoed": (RESPONSES, {"input": "Hi", "metadata": {"a": "a" * 2_000_000}}, "repeats"),
    "paths": (MESSAGES, user(nested_documents([{"type": "image"}] * 20_000, 40)), "nested"),
}


@pytest.mark.parametrize("case", COSTLY)
def test_what_a_body_expands_to_is_refused_by_name(small, engine, case):
    path, body, cause = COSTLY[case]
    before = len(engine.requests)
    reply = small.post(path, json=body)
    assert len(engine.requests) == before
    assert_refused(small, reply, cause)


def test_json_inside_a_call_is_priced_too(default):
    reply = default.post("/tokenize", json=called('{"a":[' + "[]," * 10**6 + "0]}"))
    assert_refused(default, reply, "arguments of tool calls")


def test_a_reply_too_large_to_hold_can_be_streamed(small, engine):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 20}
    engine.say([700] * 1200, "Fine", [700] * 1200)
    assert_refused(small, small.post(CHAT, json=body), "as a stream")
    assert all(stream.closed for stream in engine.streams)
    *chunks, done = sse(small.post(CHAT, json=body | {"stream": True}).text)
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


def test_a_response_stream_that_holds_too_much_ends_with_the_cause(small, engine):
    engine.say([700] * 1200)
    events = sse(
        small.post(RESPONSES, json={"input": "Hi", "top_logprobs": 20, "stream": True}).text
    )
    assert "--max-request-memory" in events[-1]["response"]["error"]["message"]


def test_a_long_reply_without_logprobs_is_whole(small, engine):
    text = "<think>\n" + "Hm, " * 200 + "\n</think>\n\n" + "".join(f"{i} " for i in range(300))
    engine.say(text)
    (choice,) = small.post(CHAT, json={"messages": HI, "return_token_ids": True}).json()["choices"]
    assert choice["token_ids"] == [*engine.encode(text), engine.eos]
    assert choice["message"]["reasoning"].split() == ["Hm,"] * 200
    assert choice["message"]["content"].split() == [*map(str, range(300))]


def test_a_coding_agent_with_hundreds_of_tools_and_screenshots_passes(default):
    field = {"type": "string", "description": "What it is for, in a sentence. 🔧"}
    schema = {"type": "object", "properties": {f"field_{i}": field for i in range(12)}}
    tools = [
        {"name": f"mcp__{i}", "description": "Does it. " * 50, "input_schema": schema}
        for i in range(800)
    ]
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 1_000_000}}
    messages = [{"role": "user", "content": [image] * 20}]
    for i in range(2000):
        use = {"type": "tool_use", "id": f"t{i}", "name": "mcp__1", "input": {"field_1": "a.py"}}
        result = {"type": "tool_result", "tool_use_id": f"t{i}", "content": "x = [f(a), {}]\n" * 80}
        messages += {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
    reply = default.post(f"{MESSAGES}/count_tokens", json={"messages": messages, "tools": tools})
    assert reply.json()["input_tokens"] > 1_000_000
    assert codes(reply.json()) == ["media_replaced", "parts_joined"]


def test_many_sequences_of_a_forced_call_among_many_tools_pass(default, engine):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(12)}}
    tools = [
        {"type": "function", "function": {"name": f"f{i}", "parameters": schema}}
        for i in range(150)
    ]
    body = {"messages": HI, "tools": tools, "tool_choice": "required", "n": 64}
    reply = default.post(CHAT, json=body | {"truncate_prompt_tokens": 100})
    assert len(reply.json()["choices"]) == 64


@pytest.mark.parametrize("field", ["response_format", "structured_outputs", "tools"])
def test_a_max_items_that_stands_for_no_limit_is_left_out(default, field):
    def asking(keyword):
        schema = {"type": "object", "properties": {"a": {"type": "array", keyword: 2**31 - 1}}}
        values = {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "structured_outputs": {"json": schema},
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "f", "parameters": schema, "strict": True},
                }
            ],
        }
        choice = {"tool_choice": "required"} if field == "tools" else {}
        return default.post(f"{CHAT}/render", json={"messages": HI, field: values[field], **choice})

    constraint = str(asking("maxItems").json()["sampling_params"]["structured_outputs"])
    assert "array" in constraint
    assert str(2**31 - 1) not in constraint
    refusal = asking("minItems").json()["error"]["message"]
    assert "minItems" in refusal
    assert ("#/$defs/tool0" in refusal) == (field == "tools")


def test_a_million_ids_and_the_largest_batch_pass(default):
    assert len(default.post("/detokenize", json={"tokens": [30] * 10**6}).json()["prompt"]) == 10**6
    batch = default.post(f"{COMPLETIONS}/render", json={"prompt": ["a"] * 20_000, "stop": ["\n"]})
    assert [reply["sampling_params"]["stop"] for reply in batch.json()] == [["\n"]] * 20_000


def test_the_budget_follows_a_raised_body_limit():
    assert (
        ServerOptions().request_memory == ServerOptions(max_body_size=9).request_memory == 1 << 28
    )
    assert ServerOptions(max_body_size=1 << 28).request_memory == 1 << 31
