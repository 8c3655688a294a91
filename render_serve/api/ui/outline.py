"""A request's parts under the caller's own paths, each with a hash, so that two can be compared."""

import dataclasses
import hashlib
from collections.abc import Sequence

from render_serve.dialects.training import MASK, PREFIX
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Json
from render_serve.render import budget

# A body's keys that may shape its prompt. A dialect adds its own names for them in `Sources`.
_SETTINGS = {field.name for field in dataclasses.fields(Conversation)} - {"messages", "tools"}
_SETTINGS |= {"enable_thinking", "truncate_prompt_tokens", "truncation_side", PREFIX, MASK}


def outline(body: Json, call: Call) -> Json:
    """Unlike the router's own hashes, these hold across processes, as two panes may need."""
    (prompt,), sources = call.prompts, call.sources
    keys = _SETTINGS | {own.partition(".")[0] for _, own in sources.fields}
    keys -= {"messages", "input", "tools"}
    settings = {key: _hash(body[key]) for key in sorted(keys) if body.get(key) is not None}
    if not isinstance(prompt, Conversation):
        messages = [{"path": "prompt", "hash": _hash(prompt.prompt)}]
        return {"messages": messages, "tools": [], "settings": settings}
    budget.spend((len(prompt.messages) + len(prompt.tools)) * budget.VARIABLE_BYTES, "the outline")
    messages = _items("messages", prompt.messages, sources.messages)
    return {
        "messages": [
            {**item, "role": message.role}
            for item, message in zip(messages, prompt.messages, strict=True)
        ],
        "tools": _items("tools", prompt.tools, sources.tools),
        "settings": settings,
    }


def _items(key: str, values: Sequence[object], paths: Sequence[str]) -> list[dict[str, str]]:
    return [
        {"path": paths[at] if at < len(paths) else f"{key}[{at}]", "hash": _hash(value)}
        for at, value in enumerate(values)
    ]


def _hash(value: object) -> str:
    """The order of keys counts, as it does in a prompt."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
