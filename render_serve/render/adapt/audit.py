"""Checks that a prompt shows what was sent.

Probes cannot foresee everything: templates drop reasoning from earlier turns, cut text at their
own tags, or show a system turn only in some conversations. So each prompt is also compared with
its conversation. Texts mostly come in order and close together, which makes this cheap.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from render_serve.protocol.conversation import Conversation, Json, Message
from render_serve.render.adapt.arguments import to_json
from render_serve.render.adapt.content import texts_of
from render_serve.render.adapt.plan import STANDARD_ROLES, Notes, Plan

_NEAR = 2048
_EDGE = 16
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
    quoted: set[str] = set()  # Roles whose text was last seen as JSON.
    find, endswith = text.find, text.endswith

    def check(piece: str, code: str, field: str) -> int:
        found = end if code in notes else _locate(text, piece, end)
        if found < 0:
            notes[code] = f"The template does not show all of messages[{index}].{field}."
        return end if found < 0 else found

    for index, (role, content, calls, reasoning, _, name, _) in enumerate(messages):
        if role not in STANDARD_ROLES:
            notes.setdefault(
                "unknown_role",
                f"messages[{index}].role is not a standard role, and was passed on as it is.",
            )
        if name and role != "tool":
            check(name, "name_dropped", "name")
        if reasoning:
            end = check(reasoning, "reasoning_dropped", "reasoning")
        if type(content) is str:
            # Both ends at the right distance show that nothing was cut, whatever the length.
            piece = _quoted(content.strip()) if role in quoted else content.strip()
            at = find(piece[:_EDGE], end, end + _NEAR)
            if at >= 0 and endswith(piece[-_EDGE:], at, stop := at + len(piece)):
                end = stop
            elif role not in quoted and (stop := _close_by(text, _quoted(piece), end)) >= 0:
                quoted.add(role)
                end = stop
            else:
                end = check(content, "text_dropped", "content")
        elif content:
            for part in texts_of(messages[index]):
                end = check(part, "text_dropped", "content")
        if calls:
            for call in calls:
                at = find(call.name, end, end + _NEAR)
                end = at if at >= 0 else check(call.name, "tool_call_dropped", "tool_calls")


def _locate(text: str, piece: str, near: int) -> int:
    """Where `piece` ends in `text`, or -1. It may be trimmed, quoted or cut at tags there."""
    piece = piece.strip()
    if (end := _close_by(text, piece, near)) >= 0:
        return end
    quoted = _quoted(piece)
    if (end := _close_by(text, quoted, near)) >= 0:
        return end
    reach = 16 * _NEAR
    while True:
        start, stop = max(near - reach, 0), near + reach + 6 * len(piece)
        for form in (piece, quoted):
            if (at := text.find(form, start, stop)) >= 0:
                return at + len(form)
        segments = [segment for part in _TAGS.split(piece) if (segment := part.strip())]
        for pieces in ([json.dumps(piece)[1:-1]], [repr(piece)[1:-1]], segments or [piece]):
            if (end := _in_order(text, pieces, start, stop)) >= 0:
                return end
        if start == 0 and stop >= len(text):
            return -1
        reach *= 16


def _close_by(text: str, piece: str, near: int) -> int:
    at = text.find(piece[:_EDGE], near, near + _NEAR)
    stop = at + len(piece)
    return stop if at >= 0 and text.endswith(piece[-_EDGE:], at, stop) else -1


def _quoted(piece: str) -> str:
    try:
        return orjson.dumps(piece).decode()[1:-1]
    except orjson.JSONEncodeError:
        return to_json(piece)[1:-1]


def _in_order(text: str, segments: Sequence[str], start: int, stop: int) -> int:
    for segment in segments:
        start = text.find(segment, start, stop)
        if start < 0:
            break
        start += len(segment)
    return start


def _audit_tools(tools: Sequence[Json], text: str, plan: Plan, notes: Notes) -> None:
    if plan.whole_schemas:
        name = next(_wording(tools[-1]), None)
        if isinstance(name, str) and name not in text and not shows(text, name):
            notes["tool_text_dropped"] = "The template does not show all of the tools."
    elif (index := first_lossy_tool(tools, text)) is not None:
        notes["tool_text_dropped"] = f"The template does not show all of tools[{index}]."


def first_lossy_tool(tools: Sequence[Json], text: str) -> int | None:
    """The index of the first tool with a name, description or choice that `text` lacks."""
    near = 0
    for index, tool in enumerate(tools):
        for piece in _wording(tool):
            if isinstance(piece, str) and (near := _locate(text, piece, near)) < 0:
                return index
    return None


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
