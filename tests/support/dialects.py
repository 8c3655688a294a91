"""A small model that reasons and calls tools, and requests for it in each dialect."""

import functools
import json

from render_serve import Renderer
from render_serve.dialects.fields import DEFAULT_RULES
from render_serve.dialects.registry import READERS
from render_serve.pipeline.probes import Probe
from tests.support.data import SMOL, model_folder

TEMPLATE = """
{%- if tools %}<|im_start|>system
Date: {{ strftime_now('%Y-%m-%d') }}. Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
FUNCTION = {"name": "count", "description": "Count stock.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "count", "description": "Count stock.", "input_schema": SCHEMA}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATE = "/inference/v1/generate"
SIMPLE = {
    CHAT: {"messages": HI},
    COMPLETIONS: {"prompt": "A hinge is"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 64},
}


@functools.cache
def agent_renderer(**options):
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    return Renderer.from_pretrained(model_folder(SMOL), chat_template=TEMPLATE, **parsers | options)


def says_call(name="count", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def sse(text):
    """The data of each event, parsed, with `[DONE]` as text. Checks each event's name."""
    assert text.endswith("\n\n")
    events = []
    for block in text[:-2].split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        events.append("[DONE]" if fields["data"] == "[DONE]" else json.loads(fields["data"]))
        if "event" in fields:
            assert fields["event"] == events[-1]["type"]
    return events


def codes(reply):
    return [warning["code"] for warning in reply.get("warnings", ())]


def body_ids(renderer, path, body, date):
    return Probe("", None, path, body).ids(renderer.served_as(), date)


def read_call(path, body):
    return READERS[path](body, DEFAULT_RULES)
