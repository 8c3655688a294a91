"""vLLM's Rust server: the same routes as the Python one, and a few habits of its own."""

import datetime
import json
import re
from itertools import takewhile

from render_serve.backends.backend import Unaskable
from render_serve.backends.prediction import Imitation
from render_serve.backends.vllm import Vllm
from render_serve.dialects.registry import CHAT
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json

_EXPONENT = re.compile(r"\d[eE][-+]\d|\d{20}")


class VllmRust(Vllm):
    name, match, how_to_enable = "vllm-rs", None, ""

    def owns_card(self) -> bool:
        return str(self.card.get("owned_by")).startswith("vllm")

    def predict(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        body = probe.body
        if probe.path != CHAT.path or not files.renderer.templates:
            return super().predict(probe, date, files)
        messages = [{k: v for k, v in m.items() if k != "name"} for m in body["messages"]]
        calls = [message.get("tool_calls") for message in messages]
        if _EXPONENT.search(json.dumps([body.get("tools"), calls])):
            raise Unaskable("its Jinja writes very small and very large numbers its own way")
        source = files.template(bool(body.get("tools"))).source
        if not re.search("""(["'])developer\\1""", source):
            messages = _without_developer(messages)
        return super().predict(probe._replace(body={**body, "messages": messages}), date, files)


def _without_developer(messages: list[Json]) -> list[Json]:
    """Only the instructions that open the chat are merged. Later ones stay where they are."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    merged = "\n\n".join(filter(None, (_text(message["content"]) for message in opening)))
    return [{"role": "system", "content": merged}, *messages[len(opening) :]]


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (part.get("text") for part in content)))
