"""The reference for `ChatTemplate`, and conversations to compare the two on."""

import copy
import datetime
import functools
import json

from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from render_serve.protocol.errors import RenderError
from render_serve.render.templates.environment import mutates
from render_serve.render.templates.template import ChatTemplate

DATE = datetime.date(2031, 2, 3)
FAILED = "(failed)"


@functools.cache
def _pair(source):
    """Ours, and Jinja's own sandbox as transformers sets it up."""
    ours = ChatTemplate(source)
    stock = _compile_jinja_template("").environment.overlay()
    stock.filters = {**stock.filters, "from_json": json.loads}
    if mutates(ours.tree):
        stock.is_safe_attribute = functools.partial(SandboxedEnvironment.is_safe_attribute, stock)
    return ours, stock.from_string(source)


def render_both(source, variables):
    """What we and the reference write, with FAILED for an error."""
    ours, _ = _pair(source)
    before = copy.deepcopy(variables)
    try:
        got = ours.render(variables, DATE)
    except RenderError:
        got = FAILED
    assert repr(variables) == repr(before)
    return got, render_stock(source, before)


def render_stock(source, variables):
    try:
        return _pair(source)[1].render(variables, strftime_now=DATE.strftime)
    except Exception:  # noqa: BLE001
        return FAILED


def random_chat(rng):
    """Template variables for a conversation that is usually, but not always, well formed."""

    def text():
        parts = ["Hi", " ", "\n", "é<b>&'\"\\", "<think>", "</think>", "倉庫", "/no_think", "x y"]
        return "".join(rng.choices(parts, k=rng.randrange(5)))

    def content():
        return rng.choice([text()] * 12 + [None, [{"type": "text", "text": text()}]])

    def call():
        arguments = {"item": text(), "n": rng.choice([1, 1e-7, None, True, [1, {"a": []}]])}
        arguments = rng.choice([arguments] * 5 + [json.dumps(arguments), {}])
        return {
            "id": "abcde1234",
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }

    def tool():
        properties = {
            "item": {"type": "string", "description": text(), "enum": ["a", "b"]},
            "n": {"type": rng.choice(["number", ["integer", "null"]]), "description": "N."},
            "items": {"type": "array", "items": {"type": "string"}, "description": "All."},
        }
        parameters = {"type": "object", "properties": properties, "required": ["item"]}
        function = {"name": "f", "description": text(), "parameters": parameters}
        return {"type": "function", "function": function}

    messages = [{"role": "system", "content": content()}] if rng.random() < 0.4 else []
    for _ in range(rng.randrange(3)):
        messages.append({"role": "user", "content": content()})
        if rng.random() < 0.5:
            calls = [call() for _ in range(rng.choice([1, 1, 2]))]
            messages.append({"role": "assistant", "content": content(), "tool_calls": calls})
            result = {"role": "tool", "tool_call_id": "abcde1234", "name": "f"}
            messages += [{**result, "content": content()} for _ in calls]
        reasoning = rng.choice([{}, {"reasoning_content": text()}, {"thinking": text()}])
        messages.append({"role": "assistant", "content": content(), **reasoning})
    messages.append({"role": "user", "content": content()})
    return {
        "messages": messages,
        "tools": rng.choice([None, [tool()], [tool(), tool()]]),
        "documents": rng.choice([None, None, [{"title": "T", "text": text()}]]),
        "add_generation_prompt": rng.random() < 0.7,
        "bos_token": "<s>",
        "eos_token": "</s>",
        **rng.choice([{}, {"enable_thinking": False}, {"thinking": True}]),
    }
