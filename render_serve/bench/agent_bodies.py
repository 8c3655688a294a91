"""One agent's conversation, written as the clients of each API write it."""

import json
from typing import Any

from render_serve.protocol.conversation import Json

_MARK = {"cache_control": {"type": "ephemeral"}}


def as_chat(model: str, messages: list[Json], tools: list[Json]) -> bytes:
    body = {"model": model, "tools": tools, "messages": messages, "max_tokens": 16}
    return json.dumps(body).encode()


def as_messages(model: str, messages: list[Json], tools: list[Json]) -> bytes:
    """As from Claude Code: a billing line that changes, and a cache mark on the last block."""
    system, *history = messages
    turns: list[Json] = [
        {"role": "assistant" if m["role"] == "assistant" else "user", "content": _blocks(m)}
        for m in history
    ]
    turns[-1]["content"][-1] |= _MARK
    billing = f"x-anthropic-billing-header: cch={len(turns):05x};"
    body = {
        "model": model,
        "messages": turns,
        "system": [_text(billing), _text(system["content"]) | _MARK],
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in (tool["function"] for tool in tools)
        ],
        "max_tokens": 16,
    }
    return _compact(body)


def as_responses(model: str, messages: list[Json], tools: list[Json]) -> bytes:
    system, *history = messages
    body = {
        "model": model,
        "instructions": system["content"],
        "input": [item for message in history for item in _items(message)],
        "tools": [{"type": "function", **tool["function"]} for tool in tools],
        "store": False,
        "max_output_tokens": 16,
    }
    return _compact(body)


def _compact(body: Json) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def _text(text: str, kind: str = "text") -> Json:
    return {"type": kind, "text": text}


def _blocks(message: Json) -> list[Json]:
    content = message["content"]
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
    blocks: list[Json] = []
    if thought := message.get("reasoning"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
    if content:
        blocks.append(_text(content))
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _items(message: Json) -> list[Any]:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id = message["tool_call_id"]
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]
    items: list[Json] = []
    if thought := message.get("reasoning"):
        items.append({"type": "reasoning", "content": [_text(thought, "reasoning_text")]})
    if content:
        part = _text(content, "output_text" if role == "assistant" else "input_text")
        items.append({"type": "message", "role": role, "content": [part]})
    calls = message.get("tool_calls", ())
    return items + [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]
