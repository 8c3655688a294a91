import pytest
from starlette.testclient import TestClient

from render_serve.api.app import create_app
from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    SIMPLE,
    TOOL,
    agent_renderer,
    codes,
    says_call,
    sse,
)
from tests.support.scripted_engine import HANG, ScriptedEngine, make_service

WITH_TOOL = {"messages": HI, "tools": [TOOL]}


@pytest.fixture
def stream(client):
    def stream(path, body):
        response = client.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return sse(response.text)

    return stream


def test_n_sequences_have_their_own_seeds_and_share_one_prompt(post, engine):
    engine.say("one", "two", "three")
    engine.cached_tokens = 4
    reply = post(CHAT, {"messages": HI, "n": 3, "seed": 2**63 - 2})
    assert [(c["index"], c["message"]["content"]) for c in reply["choices"]] == [
        *enumerate(["one", "two", "three"])
    ]
    assert [r.sampling.seed for r in engine.requests] == [2**63 - 2, 2**63 - 1, 0]
    assert [r.origin.relayable for r in engine.requests] == [True, False, False]
    assert len({r.request_id for r in engine.requests}) == 3
    prompt = len(engine.requests[0].token_ids)
    assert reply["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 6,
        "total_tokens": prompt + 6,
        "prompt_tokens_details": {"cached_tokens": 4},
    }


def test_a_batch_of_completions_is_ordered_by_prompt(post, engine):
    engine.respond = lambda request: request.token_ids.tolist()
    reply = post(COMPLETIONS, {"prompt": ["red", "blue"], "n": 2, "return_token_ids": True})
    assert [c["text"] for c in reply["choices"]] == ["red", "red", "blue", "blue"]
    assert all(c["token_ids"][:-1] == c["prompt_token_ids"] for c in reply["choices"])
    assert "--max-n" in post(COMPLETIONS, {"prompt": ["a"] * 5}, 413)["error"]["message"]


def test_token_array_prompts_carry_no_digest_and_no_text(post, engine):
    reply = post(COMPLETIONS, {"prompt": engine.encode("A hinge"), "echo": True})
    assert reply["choices"][0]["text"] == "A hingeHello there!"
    (request,) = engine.requests
    assert (request.fingerprint, request.origin, request.sampling.max_tokens) == (None, None, 16)


@pytest.mark.parametrize("chunk", [1, 3, 50])
def test_a_stop_string_is_hidden_and_aborts_the_sequence(post, engine, chunk):
    engine.chunk = chunk
    engine.say(["one two three four five six", HANG])
    body = {"messages": HI, "stop": ["wo thr"], "logprobs": True, "return_token_ids": True}
    reply = post(CHAT, body)
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == "one t"
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "wo thr")
    assert choice["token_ids"] == engine.encode("one two three")
    assert len(choice["logprobs"]["content"]) == reply["usage"]["completion_tokens"] == 3
    assert engine.streams[0].closed
    assert not engine.streams[0].finished


@pytest.mark.parametrize("chunk", [1, 50])
def test_each_of_n_streams_meets_its_own_stop_string(stream, engine, chunk):
    engine.chunk = chunk
    engine.say(["one two three", HANG], "one two four", ["one! two", HANG])
    body = {"messages": HI, "n": 3, "stop": ["o thr", "!"], "logprobs": True}
    choices = [[], [], []]
    for event in stream(CHAT, body)[:-1]:
        choices[event["choices"][0]["index"]] += event["choices"]
    assert [
        (
            "".join(part["delta"].get("content", "") for part in parts),
            "".join(entry["token"] for part in parts[1:] for entry in part["logprobs"]["content"]),
            parts[-1]["stop_reason"],
        )
        for parts in choices
    ] == [
        ("one tw", "one two three", "o thr"),
        ("one two four", "one two four<|im_end|>", None),
        ("one", "one!", "!"),
    ]
    assert all(opened.closed for opened in engine.streams)


def test_stop_strings_wait_for_min_tokens(post, engine):
    engine.say("a. b. c. d")
    reply = post(CHAT, {"messages": HI, "stop": ".", "min_tokens": 3})
    assert reply["choices"][0]["message"]["content"] == "a. b"


def test_a_callers_stop_token_is_reported_and_not_shown(post, engine):
    (there,) = engine.encode(" there")
    (choice,) = post(CHAT, {"messages": HI, "stop_token_ids": [there]})["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("Hello", there)
    body = {"messages": HI, "stop_token_ids": [there], "include_stop_str_in_output": True}
    assert post(CHAT, body)["choices"][0]["message"]["content"] == "Hello there"


def test_chat_logprobs_hold_the_bytes_of_split_characters(post, engine):
    engine.say("倉")
    body = {"messages": HI, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 0}
    reply = post(CHAT, body)
    *entries, _ = reply["choices"][0]["logprobs"]["content"]
    assert len(entries) > 1
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "倉"
    assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.25, -1.25]
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_echo_scores_a_prompt_without_generating(post):
    body = {"prompt": "A red hinge", "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = post(COMPLETIONS, body)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("A red hinge", "length")
    assert choice["logprobs"]["tokens"] == ["A", " red", " hinge"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 5]
    assert choice["logprobs"]["token_logprobs"] == [None, -0.25, -0.25]
    assert reply["usage"]["completion_tokens"] == 0


def test_streamed_completions_add_up_to_the_whole_reply(post, stream):
    body = {"prompt": "A red", "echo": True, "logprobs": 1, "return_tokens_as_token_ids": True}
    (whole,) = post(COMPLETIONS, body)["choices"]
    parts = [chunk["choices"][0] for chunk in stream(COMPLETIONS, body)[:-1]]
    assert "".join(part["text"] for part in parts) == whole["text"] == "A redHello there!"
    for key, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][key]] == values
    assert whole["logprobs"]["tokens"][-1] == "token_id:2"


def test_chat_echo_repeats_the_message_that_is_continued(post):
    messages = [*HI, {"role": "assistant", "content": "Well: "}]
    reply = post(CHAT, {"messages": messages, "continue_final_message": True, "echo": True})
    assert reply["choices"][0]["message"]["content"] == "Well: Hello there!"


def test_a_chat_stream_opens_each_choice_and_gives_the_prompt_once(stream):
    body = {"messages": HI, "n": 2, "prompt_logprobs": 0, "return_token_ids": True}
    *chunks, _ = stream(CHAT, body)
    opened = [(chunk["choices"][0]["index"], chunk["choices"][0]["delta"]) for chunk in chunks[:2]]
    assert opened == [(index, {"role": "assistant", "content": ""}) for index in (0, 1)]
    (ids,) = [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk]
    (scores,) = [chunk["prompt_logprobs"] for chunk in chunks if "prompt_logprobs" in chunk]
    assert len(ids) == len(scores)


def test_usage_in_streams(stream):
    assert not any("usage" in chunk for chunk in stream(CHAT, SIMPLE[CHAT])[:-1])
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, done = stream(CHAT, SIMPLE[CHAT] | {"stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 4]
    assert (last["choices"], last["usage"]["completion_tokens"], done) == ([], 4, "[DONE]")


@pytest.mark.parametrize("chunk", [1, 4, 50])
def test_reasoning_is_counted_however_deltas_are_cut_and_can_be_hidden(post, engine, chunk):
    engine.chunk = chunk
    engine.respond = lambda request: "<think>one two three</think>four"
    reply = post(CHAT, SIMPLE[CHAT])
    assert reply["choices"][0]["message"]["reasoning"] == "one two three"
    counted = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert counted == len(engine.encode("<think>one two three"))
    hidden = post(CHAT, SIMPLE[CHAT] | {"include_reasoning": False})
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": "four"}


def test_without_parallel_calls_the_reply_ends_after_one(post, engine):
    engine.say([says_call(item="a"), says_call(item="b"), HANG])
    (choice,) = post(CHAT, WITH_TOOL | {"parallel_tool_calls": False})["choices"]
    assert [c["function"]["arguments"] for c in choice["message"]["tool_calls"]] == [
        '{"item": "a"}'
    ]
    assert choice["finish_reason"] == "tool_calls"


def test_a_call_that_the_limit_cut_is_not_offered_as_complete(post, engine):
    cut = says_call(item="a very long name").partition(" long")[0]
    limit = len(engine.encode(cut))
    engine.respond = lambda request: says_call(item="a very long name")
    assert post(CHAT, WITH_TOOL | {"max_tokens": limit})["choices"][0]["finish_reason"] == "length"
    tools = [{"type": "function", "name": "count"}]
    reply = post(RESPONSES, {"input": "Hi", "tools": tools, "max_output_tokens": limit})
    assert (reply["status"], reply["output"][0]["status"]) == ("incomplete", "incomplete")
    reply = post(MESSAGES, {"messages": HI, "tools": [{"name": "count"}], "max_tokens": limit})
    assert reply["stop_reason"] == "max_tokens"
    assert reply["content"] == [{"type": "text", "text": 'count({"item": "a very'}]


BROKEN = '<tool_call>{"name": "count", "arguments": {"item": nut}}</tool_call>'


def test_a_malformed_call_is_text_in_a_whole_reply(post, engine):
    engine.respond = lambda request: "Checking." + BROKEN
    text = 'Checking.\ncount({"item": nut})'
    reply = post(CHAT, WITH_TOOL)
    (choice,) = reply["choices"]
    assert choice["message"] == {"role": "assistant", "content": text}
    assert (choice["finish_reason"], codes(reply)) == ("stop", ["malformed_tool_call"])
    (item,) = post(RESPONSES, {"input": "Hi", "tools": [{"name": "count"}]})["output"]
    assert item["content"][0]["text"] == text
    reply = post(MESSAGES, {"messages": HI, "tools": [{"name": "count"}]})
    assert reply["content"] == [{"type": "text", "text": text}]
    assert (reply["stop_reason"], codes(reply)) == ("end_turn", ["malformed_tool_call"])


def test_a_malformed_call_leaves_the_good_one_beside_it(post, engine):
    engine.say(BROKEN + says_call(item="a"))
    (choice,) = post(CHAT, WITH_TOOL)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"], choice["finish_reason"]) == (
        '{"item": "a"}',
        "tool_calls",
    )
    assert choice["message"]["content"] == 'count({"item": nut})'


def test_a_stream_does_not_offer_a_malformed_call_as_complete(stream, engine):
    engine.respond = lambda request: says_call(item="a") + BROKEN
    done = stream(RESPONSES, {"input": "Hi", "tools": [{"name": "count"}]})[-1]["response"]
    assert [item["status"] for item in done["output"]] == ["completed", "incomplete"]
    delta = stream(MESSAGES, {"messages": HI, "tools": [{"name": "count"}]})[-2]["delta"]
    assert delta["stop_reason"] == "end_turn"


def test_a_format_becomes_a_constraint(post, engine):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    for path in (CHAT, COMPLETIONS):
        post(path, SIMPLE[path] | {"response_format": wanted})
        constraint = engine.requests[-1].sampling.structured_outputs
        # A chat may reason first, which takes a grammar around the schema.
        assert '"required"' in constraint.grammar if path == CHAT else constraint.json == SCHEMA
        both = SIMPLE[path] | {"response_format": wanted, "structured_outputs": {"regex": "a"}}
        assert post(path, both, 400)["error"]["param"] == "structured_outputs"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_an_invalid_schema_never_reaches_the_engine(post, engine, path):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "objekt"}}}
    error = post(path, SIMPLE[path] | {"response_format": wanted}, 400)["error"]
    assert (error["param"], engine.requests) == ("response_format.json_schema.schema.type", [])


def test_a_callers_own_constraint_waits_for_the_reasoning(post, engine):
    for path in (CHAT, COMPLETIONS):
        post(path, SIMPLE[path] | {"structured_outputs": {"regex": "yes|no"}})
    chat, completion = (request.sampling.structured_outputs for request in engine.requests)
    assert all(part in chat.grammar for part in ("</think>", "yes|no"))
    assert completion.regex == "yes|no"


@pytest.mark.parametrize(
    ("path", "fields", "code"),
    [
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking_budget_ignored"),
        (CHAT, {"verbosity": "low"}, "verbosity_ignored"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity_ignored"),
        (COMPLETIONS, {"return_token_offsets": True}, "no_token_offsets"),
    ],
)
def test_what_agents_send_by_default_is_served_with_a_warning(post, path, fields, code):
    assert code in codes(post(path, SIMPLE[path] | fields))


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_moderation_and_prewarming_are_refused_by_name(post, path):
    for fields, param in [
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ]:
        assert post(path, SIMPLE[path] | fields, 400)["error"]["param"] == param
    post(path, SIMPLE[path] | {"prompt_cache_options": {"ttl": "30m"}})


@pytest.mark.parametrize("path", SIMPLE)
def test_warnings_and_the_engines_headers_reach_the_client(client, engine, path):
    engine.headers = {"x-render-mode": "tokens"}
    key = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    text = f'"{key}": "\\ud83d"' if key else '"messages": [{"role": "user", "content": "\\ud83d"}]'
    whole = client.post(path, content=f"{{{text}}}")
    streamed = client.post(path, content=f'{{{text}, "stream": true}}')
    first = sse(streamed.text)[0]
    first = first.get("response") or first.get("message") or first
    assert codes(whole.json()) == codes(first) == ["lone_surrogate"]
    assert whole.headers["x-render-mode"] == streamed.headers["x-render-mode"] == "tokens"


@pytest.mark.parametrize("path", [*SIMPLE, GENERATE])
def test_an_unknown_model_is_404(post, engine, path):
    body = SIMPLE.get(path, {"token_ids": [1]}) | {"model": "other"}
    assert "'other'" in post(path, body, 404)["error"]["message"]
    assert not engine.requests


def test_trace_headers_reach_the_engine(post, engine):
    post(CHAT, SIMPLE[CHAT], headers={"x-request-id": "abc"})
    assert engine.requests[0].trace_headers["x-request-id"] == "abc"


def test_the_token_route_honours_n_and_stop_strings_of_a_render_reply(post, engine):
    reply = post(GENERATE, post(f"{CHAT}/render", SIMPLE[CHAT] | {"n": 2, "stop": "there"}))
    wanted = (engine.encode("Hello there"), "there")
    assert [(c["token_ids"], c["stop_reason"]) for c in reply["choices"]] == [wanted, wanted]


def test_the_token_routes_output_modes(post, engine):
    rendered = post(f"{CHAT}/render", WITH_TOOL)
    assert (
        post(GENERATE, rendered | {"output_mode": "text"})["choices"][0]["text"] == "Hello there!"
    )
    engine.say(says_call(item="a"))
    (choice,) = post(GENERATE, rendered | {"output_mode": "derender"})["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "count"


def test_a_worker_without_a_tokenizer_serves_ids_and_refuses_text_by_name():
    service = make_service(agent_renderer(), ScriptedEngine(), tokens_only=True)
    client = TestClient(create_app(service))

    def generate(**params):
        return client.post(GENERATE, json={"token_ids": [1], "sampling_params": params}).json()

    choices = generate(n=2, logprobs=1, stop=[])["choices"]
    assert [choice["token_ids"] for choice in choices] == [[5, 6, 7, 2]] * 2
    assert generate(stop=["x"])["error"]["param"] == "sampling_params.stop"
    assert client.post(CHAT, json=SIMPLE[CHAT]).status_code == 404
