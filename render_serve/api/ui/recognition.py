"""Which APIs a pasted body may be for."""

import re
from typing import Any

from render_serve.dialects.registry import CHAT, MESSAGES, Dialect, guess_dialect
from render_serve.protocol.conversation import Json

_CHAT_KEYS = ("max_completion_tokens", "response_format", "stop", "stream_options", "n")
_ANTHROPIC_KEYS = ("stop_sequences", "output_config", "anthropic_version")
_DATED = re.compile(r"_\d{8}$")  # The type of one of Anthropic's own tools.


def likely_dialects(body: Json) -> list[Dialect]:
    """The likeliest first. Plain `messages` suit two APIs, and are chat's unless the user says."""
    guess = guess_dialect(body)
    if guess is CHAT and not _is_only_chat(body):
        return [MESSAGES] if _hints_at_anthropic(body) else [CHAT, MESSAGES]
    return [guess] if guess else []


def _is_only_chat(body: Json) -> bool:
    messages = _objects(body["messages"])
    return (
        any(body.get(key) is not None for key in _CHAT_KEYS)
        or isinstance(body.get("tool_choice"), str)
        or any("function" in tool for tool in _objects(body.get("tools")))
        or any(m.get("role") in ("tool", "developer") or m.get("tool_calls") for m in messages)
        or any(message.get("role") == "system" for message in messages[:1])
        or any("image_url" in part for part in _parts(body))
    )


def _hints_at_anthropic(body: Json) -> bool:
    """Not in `guess_dialect`: a chat may carry these too, and a command cannot ask its user."""
    choice = body.get("tool_choice")
    return (
        any(body.get(key) is not None for key in _ANTHROPIC_KEYS)
        or (type(choice) is dict and choice.get("type") in ("auto", "any", "none", "tool"))
        or any(_DATED.search(str(tool.get("type"))) for tool in _objects(body.get("tools")))
        or any(
            type(part.get("source")) is dict or part.get("type") == "redacted_thinking"
            for part in _parts(body)
        )
    )


def _parts(body: Json) -> list[Json]:
    return [part for each in _objects(body["messages"]) for part in _objects(each.get("content"))]


def _objects(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []
