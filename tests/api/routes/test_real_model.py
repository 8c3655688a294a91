"""A real model calls a tool and uses its result, through a router, in each API."""

import json

import anthropic
import openai
import pytest

from tests.support.data import GRANITE, model_folder
from tests.support.processes import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the current weather in a city."}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = '{"temperature_celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def url():
    model = [
        model_folder(GRANITE, weights=True),
        "--served-model-name",
        "m",
        "--date",
        "2026-01-15",
    ]
    with Server("worker", *model, "--max-model-len", 2048, "--threads", 1) as worker:
        router = Server("router", *model, "--max-model-len", 2048, "--worker", worker.url)
        with router.wait("/ready"):
            yield router.url


def test_chat(url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    tools = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]

    def ask(messages):
        with chat.stream(
            model="m", messages=messages, tools=tools, temperature=0, max_tokens=60
        ) as events:
            return events.get_final_completion().choices[0].message

    message = ask(QUESTION)
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert "17" in ask([*QUESTION, message, result]).content


def test_responses(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    tools = [{"type": "function", **NAMED, "parameters": SCHEMA}]
    options = {"model": "m", "tools": tools, "temperature": 0, "max_output_tokens": 60}
    (call,) = responses.create(input=QUESTION, tool_choice="required", **options).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in responses.create(input=[*QUESTION, call, result], **options).output_text


def test_messages(url):
    api = anthropic.Anthropic(base_url=url, api_key="none").messages
    options = {"tools": [NAMED | {"input_schema": SCHEMA}], "extra_body": {"temperature": 0}}

    def ask(messages):
        with api.stream(model="m", messages=messages, max_tokens=60, **options) as events:
            return events.get_final_message()

    (call,) = ask(QUESTION).content
    assert call.input == {"city": "Paris"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    answer = ask([*QUESTION, *history])
    assert "17" in answer.content[0].text
    assert answer.usage.cache_read_input_tokens > 0
