"""Predicts how SGLang gives a chat body to a template."""

import datetime
import json
import re
from typing import Any

from render_serve.backends.backend import Unaskable
from render_serve.backends.prediction import Imitation
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.tool_calls import parse_object

# It passes parts on if the template has one of these words anywhere, or one of these loops.
_WANTS_PARTS = re.compile(
    r"image|audio|video|vision|for [\w, ]+ in (message|msg|m)(\.content\b|\[.content.\])(?!\.)"
)
_MESSAGE_KEYS = ("tool_call_id", "name", "phase", "reasoning_content", "tool_calls", "prefix")
_FUNCTION_KEYS = ("description", "name", "parameters")
_OWN_FIELDS = ("reasoning", "thinking", "input_ids")
# It renames types that JSON Schema lacks, and moves definitions to the root of their schema.
_REWRITTEN = re.compile(
    r'"type": (?!\{|"(function|object|array|string|number|integer|boolean|null)")'
    r'|"(\$defs|definitions|defer_loading)": '
)


def chat_ids(body: Json, date: datetime.date, files: Imitation) -> list[int]:
    """Raises `RenderError` where it would refuse, and `Unaskable` where we cannot tell."""
    if any(map(body.get, _OWN_FIELDS)) or _REWRITTEN.search(json.dumps(body.get("tools"))):
        raise Unaskable("we do not predict how it rewrites this request")
    template = next(iter(files.renderer.templates.values()))  # Whether or not there are tools.
    as_parts = _WANTS_PARTS.search(template.source) is not None
    messages, prefill = [_message(message, as_parts) for message in body["messages"]], ""
    opens, last = body.get("add_generation_prompt"), messages[-1]
    if body.get("continue_final_message") and opens is False:
        raise RenderError("continue_final_message needs add_generation_prompt")
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if body.get("continue_final_message"):
            prefill = messages.pop()["content"]
        elif opens is None and "reasoning_content" not in last:
            messages[-1] = {"role": "user", "content": last["content"]}
    variables = _kwargs(body) | {"messages": messages, "add_generation_prompt": opens is not False}
    if variables.get("reasoning_effort") == "low" and "low_effort" in template.source:
        variables.setdefault("low_effort", True)
    tools = _tools(body)
    try:
        text = files.text(template, variables | {"tools": tools or None}, date)
    except RenderError:
        bare = [tool["function"] for tool in tools]
        text = files.text(template, variables | {"tools": bare or None}, date)
    ids = files.encode(text, opens is not None and bool(body.get("add_special_tokens")))
    return ids + files.encode(prefill) if prefill else ids


def _kwargs(body: Json) -> Json:
    kwargs = dict(body.get("chat_template_kwargs") or {})
    if kwargs.get("reasoning_effort") is None:
        kwargs.pop("reasoning_effort", None)
    if (effort := body.get("reasoning_effort")) is None:
        return kwargs
    thinks = effort != "none"
    return {"reasoning_effort": effort, "thinking": thinks, "enable_thinking": thinks, **kwargs}


def _message(sent: Json, as_parts: bool) -> Json:
    role, content = sent["role"], sent.get("content")
    parts = content if isinstance(content, list) else ()
    if sent.get("tools") or not all(isinstance(p, dict) and p.get("type") == "text" for p in parts):
        raise Unaskable("we do not predict how it rewrites this message")
    if isinstance(content, list):
        content = [{"type": "text", "text": part["text"]} for part in parts]
        if role == "tool" or not as_parts:
            content = " ".join(part["text"] for part in parts)
    message = {"role": role, "content": "" if content is None else content}
    if role == "assistant" and sent.get("reasoning_content") is None:
        sent = sent | {"reasoning_content": sent.get("reasoning")}
    if role != "user":
        message |= {key: sent[key] for key in _MESSAGE_KEYS if sent.get(key) is not None}
    if "tool_calls" in message:
        message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    return message


def _call(call: Json) -> Json:
    arguments: Any = call["function"].get("arguments")
    if isinstance(arguments, str) and (arguments := parse_object(arguments)) is None:
        raise RenderError("a call's arguments must be a JSON object")
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": function,
    }


def _tools(body: Json) -> list[Json]:
    choice, tools = body.get("tool_choice"), []
    for tool in [] if choice == "none" else body.get("tools") or []:
        sent = tool["function"]
        function = {
            k: v for k, v in sent.items() if k in (*_FUNCTION_KEYS, "strict") and v is not None
        }
        function |= {key: function.get(key) for key in _FUNCTION_KEYS}
        if not isinstance(choice, dict) or choice["function"]["name"] == sent["name"]:
            tools.append({"type": "function", "function": function})
    return tools
