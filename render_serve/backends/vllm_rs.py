"""vLLM's Rust server: the same routes as the Python one, and a few habits of its own."""

import datetime
import json
import re
from itertools import takewhile

from render_serve.backends.backend import Unaskable
from render_serve.backends.prediction import Imitation, joined_text
from render_serve.backends.vllm import Vllm
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.render.adapt.traits import paragraphs
from render_serve.render.adapt.vllm_profile import names_developer

_EXPONENT = re.compile(r"\d[eE][-+]\d|\d{20}")


class VllmRust(Vllm):
    name, match, how_to_enable = "vllm-rs", None, ""

    def owns_card(self) -> bool:
        return str(self.card.get("owned_by")).startswith("vllm")

    def predict_chat(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        body = probe.body
        messages = [{k: v for k, v in m.items() if k != "name"} for m in body["messages"]]
        calls = [message.get("tool_calls") for message in messages]
        if _EXPONENT.search(json.dumps([body.get("tools"), calls])):
            raise Unaskable("its Jinja writes very small and very large numbers its own way")
        if not names_developer(files.template(bool(body.get("tools")))):
            messages = _without_developer(messages)
        probe = probe._replace(body={**body, "messages": messages})
        return super().predict_chat(probe, date, files)


def _without_developer(messages: list[Json]) -> list[Json]:
    """Only the instructions that open the chat are merged. Later ones stay where they are."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    merged = paragraphs(*(joined_text(message["content"]) for message in opening))
    return [{"role": "system", "content": merged}, *messages[len(opening) :]]
