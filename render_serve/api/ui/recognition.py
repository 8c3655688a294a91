"""Which APIs a pasted body may be for."""

from typing import Any

from render_serve.dialects.registry import CHAT, MESSAGES, Dialect, guess_dialect
from render_serve.protocol.conversation import Json

_CHAT_KEYS = ("max_completion_tokens", "response_format", "stop", "stream_options", "n")


def likely_dialects(body: Json) -> list[Dialect]:
    """The likeliest first. Plain `messages` suit two APIs, and are chat's unless the user says."""
    guess = guess_dialect(body)
    if guess is CHAT and not _is_only_chat(body):
        return [CHAT, MESSAGES]
    return [guess] if guess else []


def _is_only_chat(body: Json) -> bool:
    messages = _objects(body["messages"])
    parts = (part for message in messages for part in _objects(message.get("content")))
    return (
        any(body.get(key) is not None for key in _CHAT_KEYS)
        or isinstance(body.get("tool_choice"), str)
        or any("function" in tool for tool in _objects(body.get("tools")))
        or any(m.get("role") in ("tool", "developer") or m.get("tool_calls") for m in messages)
        or any(message.get("role") == "system" for message in messages[:1])
        or any("image_url" in part for part in parts)
    )


def _objects(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []
