"""A full context is reported in the form on which each API's agents shorten their history."""

import json
import re

import anthropic
import openai
import pytest

from render_serve.protocol.engine import RelayedReply, TokenDelta
from render_serve.protocol.errors import RenderError
from tests.support.dialects import CHAT, COMPLETIONS, GENERATE, HI, MESSAGES, RESPONSES, SIMPLE, sse

CODE = "context_length_exceeded"
LONG = "nut " * 9000
TOO_LONG = {
    CHAT: {"messages": [{"role": "user", "content": LONG}]},
    COMPLETIONS: {"prompt": LONG},
    RESPONSES: {"input": LONG},
}
ENGINES_WORDS = [
    "This model's maximum context length is 64 tokens. However, your prompt contains 90 input "
    "tokens",
    "The decoder prompt (length 90) is longer than the maximum model length of 64.",
    "Input length (90 tokens) exceeds the maximum allowed length (58 tokens).",
    "request (90 tokens) exceeds the available context size (64 tokens), try increasing it",
    "The prompt length (90.0) should not exceed max_num_tokens (64)",
]


def relayed(status, content_type, data):
    async def body():
        yield data.encode()

    return RelayedReply(status, {"content-type": content_type}, body())


def assert_reports_overflow(response, path, stream):
    if path == RESPONSES and stream:
        events = sse(response.text)
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")
        error = events[-1]["response"]["error"]
    else:
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert "prompt is too long" in error["message"]
    assert path == MESSAGES or error["code"] == CODE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", TOO_LONG)
def test_a_prompt_past_the_context_has_the_code(client, post, path, stream):
    body = TOO_LONG[path] | {"stream": stream}
    assert_reports_overflow(client.post(path, json=body), path, stream)
    assert post(f"{path}/render", body, 400)["error"]["code"] == CODE


def test_the_sdk_raises_with_the_code(url):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.BadRequestError) as whole:
        sdk.responses.create(model="m", input=LONG)
    with (
        pytest.raises(openai.APIError) as streamed,
        sdk.responses.stream(model="m", input=LONG) as s,
    ):
        s.until_done()
    assert whole.value.code == streamed.value.code == CODE


def test_claude_code_can_read_by_how_much(post):
    count = post(f"{MESSAGES}/count_tokens", TOO_LONG[CHAT])["input_tokens"]
    message = post(MESSAGES, TOO_LONG[CHAT] | {"stream": True}, 400)["error"]["message"]
    assert re.search(rf"prompt is too long: {count} tokens > 8191 maximum", message)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SIMPLE)
def test_an_engines_report_is_put_in_that_form(client, engine, path, stream):
    for words in ENGINES_WORDS:
        as_text = relayed(400, "application/json", json.dumps({"error": {"message": words}}))
        for script in (RenderError(words), as_text):
            engine.say(script)
            response = client.post(path, json=SIMPLE[path] | {"stream": stream})
            assert_reports_overflow(response, path, stream)
            assert words in response.text


def test_so_is_a_report_in_a_stream_that_has_begun(client, engine):
    event = json.dumps({"error": {"message": ENGINES_WORDS[2], "code": 400}})
    engine.say(
        [RenderError(ENGINES_WORDS[2])], relayed(200, "text/event-stream", f"data: {event}\n\n")
    )
    for _ in range(2):
        events = sse(client.post(CHAT, json={"messages": HI, "stream": True}).text)
        assert [event["error"]["code"] for event in events[:-1]] == [CODE]


def test_the_token_route_has_the_code(post, engine):
    engine.say(RenderError(ENGINES_WORDS[0], param="token_ids"))
    error = post(GENERATE, {"token_ids": [1], "sampling_params": {}}, 400)["error"]
    assert (error["code"], error["param"]) == (CODE, "token_ids")


def test_other_refusals_and_a_models_own_words_stay_as_they_are(client, post, engine):
    said = json.dumps({"choices": [{"delta": {"content": ENGINES_WORDS[0]}}]})
    engine.say(
        RenderError("no such grammar"), relayed(200, "text/event-stream", f"data: {said}\n\n")
    )
    assert post(RESPONSES, {"input": "Hi", "stream": True}, 400)["error"]["code"] == 400
    assert sse(client.post(CHAT, json={"messages": HI, "stream": True}).text) == [json.loads(said)]


@pytest.mark.parametrize(
    ("words", "limit", "reason"),
    [(8170, 500, "model_context_window_exceeded"), (8170, 3, "max_tokens"), (1, 3, "max_tokens")],
)
def test_an_anthropic_reply_says_which_limit_it_met(url, engine, words, limit, reason):
    engine.respond = lambda request: "on " * 100
    sdk = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    request = {"model": "m", "max_tokens": limit}
    request["messages"] = [{"role": "user", "content": "nut " * words}]
    with sdk.messages.stream(**request) as stream:
        assert stream.get_final_message().stop_reason == reason
    assert sdk.messages.create(**request).stop_reason == reason


def test_a_worker_with_a_shorter_context_counts_too(post, engine):
    engine.say([TokenDelta(engine.encode("on and"), "length")])
    assert post(MESSAGES, SIMPLE[MESSAGES])["stop_reason"] == "model_context_window_exceeded"
