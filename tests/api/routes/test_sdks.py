"""The real SDKs run a call, its result and the answer, and check each reply against their types."""

import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from fastapi import APIRouter

from render_serve.protocol.errors import Unavailable
from render_serve.protocol.worker import LOAD_PATH
from render_serve.router.pool.discovery import Discovery
from render_serve.router.router import Router
from render_serve.router.router_options import RouterOptions, parse_target
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    HI,
    RESPONSES_TOOL,
    TOOL,
    agent_renderer,
    says_call,
)
from tests.support.processes import wait_until
from tests.support.scripted_engine import ScriptedEngine, make_service, serving

TURN = "<think>\nLook it up.\n</think>\n\nChecking." + says_call(item="倉") + says_call(item="nut")
ANSWER = "41 and 9."
ARGUMENTS = [{"item": "倉"}, {"item": "nut"}]
ENGINE = {
    "boot_id": "b",
    "weights": "w",
    "accepts_text": True,
    "escapes_control_tokens": True,
    "capabilities": ["logprobs", "structured_outputs", "grammar"],
    "max_model_len": 8192,
    "vocab_size": 49152,
    "kernels": "none",
    "block_size": 16,
    "num_blocks": 1000,
    "max_num_seqs": 8,
    "kv_events": None,
}
LOAD = {"boot_id": "b"} | dict.fromkeys(
    ["running", "waiting", "waiting_tokens", "kv_usage", "next_event_seq"], 0
)
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def _fleet():
    """The real router, in front of a worker's routes over a scripted engine."""
    renderer = agent_renderer()
    engine = ScriptedEngine(renderer)
    engine.info = {"engine": ENGINE | {"accepted_digests": [renderer.fingerprint.digest]}}
    status = APIRouter()
    status.get(LOAD_PATH)(lambda: LOAD)
    with serving(make_service(renderer, engine), [status]) as worker:
        options = RouterOptions(worker=(parse_target(worker),), health_timeout=60)
        router = Router(renderer.served_as("m"), options, Discovery(options))
        with serving(make_service(renderer, router, role="router")) as url:
            wait_until(lambda: httpx.get(f"{url}/ready", timeout=60).status_code == 200)
            yield engine, url


@pytest.fixture
def engine(_fleet):
    _fleet[0].requests.clear()
    _fleet[0].scripts.clear()
    return _fleet[0]


@pytest.fixture
def url(_fleet, engine):
    return _fleet[1]


@pytest.fixture
def oai(url):
    with openai.OpenAI(base_url=f"{url}/v1", **STRICT) as sdk:
        yield sdk


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, **STRICT) as sdk:
        yield sdk


@pytest.fixture(params=[(False, 1), (True, 1), (True, 7)], ids=["whole", "stream", "bursts"])
def stream(request, engine):
    streaming, engine.chunk = request.param
    engine.cached_tokens = 5
    engine.say(TURN, ANSWER)
    return streaming


def check_second_prompt(engine):
    """The worker got token IDs, and the model sees its own turn again, then both results."""
    first, second = (
        agent_renderer().tokenizer.decode(r.token_ids.tolist()) for r in engine.requests
    )
    assert all(request.fingerprint and not request.origin for request in engine.requests)
    results = "".join(f"<|im_start|>tool\n{count}<|im_end|>\n" for count in (41, 9))
    turn = TURN.replace("\\u5009", "倉")
    assert second == f"{first}{turn}<|im_end|>\n{results}<|im_start|>assistant\n"


def test_chat(oai, engine, stream):
    def ask(messages):
        request = {"model": "m", "messages": messages, "tools": [TOOL]}
        if not stream:
            return oai.chat.completions.create(**request)
        with oai.chat.completions.stream(
            **request, stream_options={"include_usage": True}
        ) as events:
            return events.get_final_completion()

    reply = ask(HI)
    (choice,) = reply.choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Checking.")
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    assert len({call.id for call in calls}) == 2
    assert reply.usage.prompt_tokens_details.cached_tokens == 5
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": count}
        for call, count in zip(calls, ["41", "9"], strict=True)
    ]
    (choice,) = ask([*HI, choice.message, *results]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER)
    check_second_prompt(engine)


def test_the_accumulator_keeps_choices_apart_whichever_is_first(front):
    engine, _, url = front
    words = ["one two", "three four", "five six"]
    engine.say(*words)  # The routes begin to read the first sequence last.
    chat = openai.OpenAI(base_url=f"{url}/v1", **STRICT).chat.completions
    with chat.stream(model="m", messages=HI, n=3, logprobs=True) as events:
        choices = events.get_final_completion().choices
    assert [choice.message.content for choice in choices] == words
    tokens = ["".join(entry.token for entry in choice.logprobs.content) for choice in choices]
    assert tokens == [f"{text}<|im_end|>" for text in words]


def respond(oai, stream, **request):
    if not stream:
        return oai.responses.create(model="m", **request)
    with oai.responses.stream(model="m", **request) as events:
        seen = list(events)
        response = events.get_final_response()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert text == response.output_text
    return response


def test_responses(oai, engine, stream):
    tools = [RESPONSES_TOOL]
    response = respond(oai, stream, input=HI, tools=tools)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Look it up.", "Checking.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert response.usage.input_tokens_details.cached_tokens == 5
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": count}
        for call, count in zip(calls, ["41", "9"], strict=True)
    ]
    response = respond(oai, stream, input=[*HI, *response.output, *results], tools=tools)
    assert (response.status, response.output_text) == ("completed", ANSWER)
    check_second_prompt(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_give_custom_and_namespaced_tools_their_own_form_back(oai, engine, stream):
    engine.say(says_call("patch", input="+a\n") + says_call("depot__count", item="nut"))
    depot = {"type": "namespace", "name": "depot", "description": "", "tools": [RESPONSES_TOOL]}
    tools = [{"type": "custom", "name": "patch"}, depot]
    custom, spaced = respond(oai, stream, input="Hi", tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+a\n")
    assert (spaced.type, spaced.name, spaced.namespace) == ("function_call", "count", "depot")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_logprobs_cover_the_text_only(oai, engine, stream):
    engine.chunk = 50
    engine.say("<think>Hm.</think>Hello there!")
    include = ["message.output_text.logprobs"]
    _, message = respond(oai, stream, input="Hi", include=include, top_logprobs=2).output
    logprobs = message.content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in logprobs] == [
        (token, 2) for token in ("Hello", " there", "!")
    ]


def converse(claude, stream, **request):
    request = {"model": "m", "max_tokens": 200, **request}
    if not stream:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as events:
        return events.get_final_message()


def test_messages(claude, engine, stream):
    tools = [ANTHROPIC_TOOL]
    message = converse(claude, stream, messages=HI, tools=tools)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Look it up.", "Checking.")
    assert ([call.input for call in calls], message.stop_reason) == (ARGUMENTS, "tool_use")
    counted = claude.messages.count_tokens(model="m", messages=HI, tools=tools).input_tokens
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (counted - 5, 5)
    assert message.usage.output_tokens == len(engine.encode(TURN)) + 1
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": count}
        for call, count in zip(calls, ["41", "9"], strict=True)
    ]
    history = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    message = converse(claude, stream, messages=[*HI, *history], tools=tools)
    assert (message.stop_reason, message.content[0].text) == ("end_turn", ANSWER)
    check_second_prompt(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_stop_reasons(claude, stream):
    message = converse(claude, stream, messages=HI, stop_sequences=[" the"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " the")
    assert message.content[0].text == "Hello"
    assert converse(claude, stream, messages=HI, max_tokens=1).stop_reason == "max_tokens"


def chat_turn(oai, claude, stream, history, extra):
    """These three give the prompt's IDs, the reply's, their logprobs and the next history."""
    request = {"model": "m", "messages": history, "tools": [TOOL], "logprobs": True}
    if stream:
        with oai.chat.completions.stream(**request, extra_body=extra) as events:
            chunks = [event.chunk for event in events if event.type == "chunk"]
            reply = events.get_final_completion()
    else:
        chunks = [reply := oai.chat.completions.create(**request, extra_body=extra)]
    (choice,) = reply.choices
    sampled = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    calls = choice.message.tool_calls or ()
    results = [{"role": "tool", "tool_call_id": call.id, "content": "41"} for call in calls]
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    return reply.prompt_token_ids, sampled, logprobs, [*history, choice.message, *results]


def responses_turn(oai, claude, stream, history, extra):
    request = {"tools": [RESPONSES_TOOL], "include": ["message.output_text.logprobs"]}
    reply = respond(oai, stream, input=history, extra_body=extra, **request)
    calls = [item for item in reply.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "41"} for call in calls
    ]
    history = [*history, *reply.output, *results]
    return reply.prompt_token_ids, reply.token_ids, reply.token_logprobs, history


def messages_turn(oai, claude, stream, history, extra):
    extra = extra | {"logprobs": True}
    reply = converse(claude, stream, messages=history, tools=[ANTHROPIC_TOOL], extra_body=extra)
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "41"} for call in calls]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    output = reply.usage.output_tokens_details
    assert stream or reply.token_ids == output.token_ids
    return reply.prompt_token_ids, output.token_ids, output.token_logprobs, [*history, *turns]


@pytest.mark.parametrize("turn", [chat_turn, responses_turn, messages_turn])
def test_the_ids_of_one_turn_are_the_prefix_of_the_next(oai, claude, engine, stream, turn):
    # No template would write this call again, and no encoder would cut it so.
    call = '<tool_call>{"name":"count","arguments":{"item":"nut"}}</tool_call>'
    script = [token for char in f"<think>Hm.</think>{call}" for token in engine.encode(char)]
    engine.scripts.clear()
    engine.say(script, script, script)
    history, sequence = HI, []
    for _ in range(3):
        extra = {"return_token_ids": True, "prefix_token_ids": sequence}
        prompt, sampled, logprobs, history = turn(oai, claude, stream, history, extra)
        assert prompt == engine.requests[-1].token_ids.tolist()
        assert (sampled, logprobs) == ([*script, engine.eos], [-0.25] * (len(script) + 1))
        assert prompt[: len(sequence)] == sequence
        added = agent_renderer().tokenizer.decode(prompt[len(sequence) :])
        assert not sequence or added == "\n<|im_start|>tool\n41<|im_end|>\n<|im_start|>assistant\n"
        sequence = prompt + sampled


@pytest.mark.parametrize("stream", [False, True])
def test_ids_cover_a_reply_that_was_cut(oai, claude, engine, stream):
    """Without logprobs, most steps of a stream take a short cut past the plain writer."""
    said, extra = engine.encode("one two three four five"), {"return_token_ids": True}
    engine.chunk = 1
    engine.say(said, said)
    message = converse(claude, stream, messages=HI, max_tokens=4, extra_body=extra)
    assert message.usage.output_tokens_details.token_ids == said[:4]
    response = respond(oai, stream, input="Hi", extra_body=extra | {"stop": " four"})
    assert (response.output_text, response.token_ids) == ("one two three", said[:4])


class Stock(pydantic.BaseModel):
    count: int


def test_the_parse_helpers_get_an_answer_without_the_reasoning(oai, claude, engine):
    engine.say(*['<think>Hm.</think>\n\n{"count": 41}'] * 3)
    chat = oai.chat.completions.parse(model="m", messages=HI, response_format=Stock)
    response = oai.responses.parse(model="m", input="Hi", text_format=Stock)
    message = claude.messages.parse(model="m", messages=HI, max_tokens=99, output_format=Stock)
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert parsed == [Stock(count=41)] * 3
    assert all('"count"' in r.sampling.structured_outputs.grammar for r in engine.requests)


def test_anthropics_tool_runner(claude, engine, stream):
    """It asks the server to hold the history, and must be told to send it each time."""

    @anthropic.beta_tool
    def count(item: str) -> str:
        """Count stock."""
        return {"倉": "41", "nut": "9"}[item]

    runner = claude.beta.messages.tool_runner(
        model="m", max_tokens=200, messages=HI, tools=[count], stream=stream
    )
    assert runner.until_done().content[0].text == ANSWER
    check_second_prompt(engine)


def test_the_sdks_raise_on_a_failure_in_mid_stream(front):
    engine, _, url = front  # No router here: it would try again.
    engine.say(*[["Hello", Unavailable("the worker died")]] * 3)
    oai = openai.OpenAI(base_url=f"{url}/v1", **STRICT)
    claude = anthropic.Anthropic(base_url=url, **STRICT)
    with pytest.raises(openai.APIError, match="the worker died"):
        list(oai.chat.completions.create(model="m", messages=HI, stream=True))
    with pytest.raises(openai.APIError, match="the worker died"):
        respond(oai, True, input="Hi")
    with pytest.raises(anthropic.APIStatusError, match="the worker died"):
        converse(claude, True, messages=HI)


def test_a_streamed_call_that_breaks_is_never_run(claude, engine):
    ran = []

    @anthropic.beta_tool
    def count(item: str = "all") -> str:
        """Count stock."""
        ran.append(item)
        return "41"

    def run(arguments):
        engine.say(f'<tool_call>{{"name": "count", "arguments": {arguments}')
        runner = claude.beta.messages.tool_runner(
            model="m", max_tokens=200, messages=HI, tools=[count], stream=True
        )
        return runner.until_done()

    assert run('{"item": "nu').stop_reason == "end_turn"
    with pytest.raises(ValueError, match="Unable to parse tool parameter JSON"):
        run('{"item": bolt}}</tool_call>')
    assert ran == []


def test_the_sdks_read_refusals(oai, claude):
    with pytest.raises(openai.BadRequestError) as caught:
        oai.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"
    with pytest.raises(anthropic.NotFoundError):
        converse(claude, False, messages=HI, model="other")
