"""Checks that a prompt shows what was sent.

Probes cannot foresee everything: templates drop reasoning from earlier turns, cut text at their
own tags, or show a system turn only in some conversations. So each prompt is also compared with
its conversation. Texts come in order and at regular distances, which makes this cheap.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from render_serve.protocol.conversation import Conversation, Json, Message
from render_serve.render.adapt.arguments import to_json
from render_serve.render.adapt.content import texts_of
from render_serve.render.adapt.plan import Notes, Plan

_NEAR = 2048
_HEAD = 24
_TAGS = re.compile(r"<[^<>\n]{1,40}>|\n")


def audit(conversation: Conversation, text: str, plan: Plan, notes: Notes) -> None:
    """Notes the first loss of each kind. Stopping there keeps the cost linear."""
    _audit_messages(conversation.messages, text, notes)
    if conversation.documents and not plan.documents:
        notes.setdefault("documents_dropped", "The template does not show documents.")
    if conversation.tools and "tools_as_text" not in notes:
        _audit_tools(conversation.tools, text, plan, notes)


def shows(text: str, piece: str) -> bool:
    return _locate(text, piece, 0) >= 0


def _audit_messages(messages: Sequence[Message], text: str, notes: Notes) -> None:
    end = 0  # Of the last text that was found.
    gaps: dict[str, int] = {}  # How far a role's text stood from the text before it, last time.

    def check(piece: str, code: str, field: str) -> int:
        found = end if code in notes else _locate(text, piece, end)
        if found < 0:
            notes[code] = f"The template does not show all of messages[{index}].{field}."
        return end if found < 0 else found

    for index, (role, content, calls, reasoning, _, name, _) in enumerate(messages):
        if name and role != "tool":
            check(name, "name_dropped", "name")
        if reasoning:
            end = check(reasoning, "reasoning_dropped", "reasoning")
        if type(content) is str:
            start = end + gaps.get(role, 0)
            stop = start + len(content)
            if text[start:stop] != content:
                stop = check(content, "text_dropped", "content")
                gaps[role] = max(stop - len(content) - end, 0)
            end = stop if content else end
        elif content:
            for part in texts_of(messages[index]):
                end = check(part, "text_dropped", "content")
        for call in calls:
            at = text.find(call.name, end, end + _NEAR)
            end = at if at >= 0 else check(call.name, "tool_call_dropped", "tool_calls")


def _locate(text: str, piece: str, near: int) -> int:
    """Where `piece` ends in `text`, or -1. It may be trimmed, quoted or cut at tags there."""
    piece = piece.strip()
    for form in _forms(piece):
        at = text.find(form[:_HEAD], near, near + _NEAR)
        if at >= 0 and text[at : at + len(form)] == form:
            return at + len(form)
    segments = [segment for part in _TAGS.split(piece) if (segment := part.strip())]
    forms = list(dict.fromkeys(_forms(piece)))
    reach = _NEAR
    while True:
        start, stop = max(near - reach, 0), near + reach + 2 * len(piece)
        for form in forms:
            if (at := text.find(form, start, stop)) >= 0:
                return at + len(form)
        if segments and (at := _in_order(text, segments, start, stop)) >= 0:
            return at
        if start == 0 and stop >= len(text):
            return -1
        reach *= 16


def _forms(piece: str) -> Iterator[str]:
    yield piece
    yield to_json(piece)[1:-1]
    yield json.dumps(piece)[1:-1]


def _in_order(text: str, segments: Sequence[str], start: int, stop: int) -> int:
    for segment in segments:
        start = text.find(segment, start, stop)
        if start < 0:
            break
        start += len(segment)
    return start


def _audit_tools(tools: Sequence[Json], text: str, plan: Plan, notes: Notes) -> None:
    near = 0
    for index in range(len(tools)) if not plan.whole_schemas else (len(tools) - 1,):
        function = tools[index].get("function", tools[index])
        if not isinstance(function, dict):
            continue
        for piece in _wording(function) if not plan.whole_schemas else [function.get("name")]:
            if isinstance(piece, str) and (near := _locate(text, piece, near)) < 0:
                notes["tool_text_dropped"] = f"The template does not show all of tools[{index}]."
                return


def _wording(schema: Any) -> Iterator[Any]:
    """The names, descriptions and choices in a tool: what its author wrote for the model."""
    if isinstance(schema, list):
        for item in schema:
            yield from _wording(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                for name, inner in value.items():
                    yield name
                    yield from _wording(inner)
            elif key in ("name", "description", "const"):
                yield value
            elif key == "enum" and isinstance(value, list):
                yield from value
            else:
                yield from _wording(value)
