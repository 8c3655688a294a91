"""One probe, and shorthands for writing them."""

from typing import Any, NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Feature

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


class Probe(NamedTuple):
    name: str
    feature: Feature | None  # What it tests. Its text is bland, so that only this is at stake.
    path: str  # The route that would generate from `body`.
    body: Json
    needs: Feature | None = None  # A second feature that it uses. If that fails, it tells nothing.


def text(name: str, prompt: str) -> Probe:
    return Probe(name, Feature.TEXT, COMPLETIONS, {"prompt": prompt, "add_special_tokens": False})


def chat(name: str, feature: Feature, *messages: Json, **fields: Any) -> Probe:
    return Probe(name, feature, CHAT, {"messages": list(messages), **fields})


def turn(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": part} for part in texts]


def call(call_id: str, arguments: str) -> Json:
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}
