"""Checks that a prompt shows what was sent.

Probes cannot foresee everything: templates drop reasoning from earlier turns, cut text at their
own tags, or show a system turn only in some conversations. So each prompt is also compared with
its conversation. Texts mostly come in order and close together, which makes this cheap.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import orjson

from render_serve.protocol.conversation import Conversation, Json, Message, Notices
from render_serve.render import deadline
from render_serve.render.adapt.tool_calls import parse_object, to_json
from render_serve.render.adapt.traits import STANDARD_ROLES, TemplateTraits, texts_of
from render_serve.render.patterns import matches

_NEAR = 2048
_EDGE = 16
_TAGS = re.compile(r"<[^<>\n]{1,40}>|\n")
_LONGEST_TAG = 42
_FAR_PASSES = 64  # How often a prompt may be read through for texts that are far out of order.


def audit(conversation: Conversation, text: str, traits: TemplateTraits, notes: Notices) -> None:
    """Notices the first loss of each kind. Stopping there keeps the cost linear."""
    _audit_messages(conversation.messages, text, notes)
    if not traits.whole_calls:
        _audit_arguments(conversation.messages, text, notes)
    documents = conversation.documents
    if documents and not (traits.documents and _first_missing([_values(documents)], text) is None):
        notes.add(
            "documents_dropped", "The template does not show all of the documents.", "documents"
        )
    if conversation.tools:
        _audit_tools(conversation.tools, text, traits, notes)


def shows(text: str, piece: str) -> bool:
    return _Search(text).locate(piece, max(text.find(piece.lstrip()[:_EDGE]), 0)) >= 0


def _dropped(notes: Notices, code: str, param: str) -> None:
    notes.add(code, f"The template does not show all of {param}.", param)


def _audit_messages(messages: Sequence[Message], text: str, notes: Notices) -> None:
    end = 0  # Of the last text that was found.
    quoted: set[str] = set()  # Roles whose text was last seen as JSON.
    find, endswith = text.find, text.endswith
    search = _Search(text)

    def check(piece: str, code: str, field: str) -> int:
        found = end if code in notes else search.locate(piece, end)
        if found < 0:
            _dropped(notes, code, f"messages[{index}].{field}")
        return end if found < 0 else found

    for index, (role, content, calls, reasoning, _, name, extra) in enumerate(messages):
        if role not in STANDARD_ROLES:
            param = f"messages[{index}].role"
            why = f"{param} is not a standard role, and was passed on as it is."
            notes.add("unknown_role", why, param)
        if name and role != "tool":
            check(name, "name_dropped", "name")
        if extra and "tool_text_dropped" not in notes:
            for piece in _wording(extra.get("tools")):
                end = check(piece, "tool_text_dropped", "tools")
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
        elif extra and not calls:  # Its text may be under another API's key, such as `parts`.
            for key, value in extra.items():
                for piece in _values(value) if key != "tools" else ():
                    end = check(piece, "text_dropped", key)
        if calls:
            for call in calls:
                at = find(call.name, end, end + _NEAR)
                end = at if at >= 0 else check(call.name, "tool_call_dropped", "tool_calls")


class _Search:
    """A text that is not found within a bounded effort counts as missing."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._far_chars = _FAR_PASSES * max(len(text), 1 << 22)

    def locate(self, piece: str, near: int) -> int:
        """Where `piece` ends in the text, or -1. It may be trimmed, quoted or cut at tags there."""
        text, piece = self._text, piece.strip()
        if (end := _close_by(text, piece, near)) >= 0:
            return end
        quoted = _quoted(piece)
        if (end := _close_by(text, quoted, near)) >= 0:
            return end
        reach = 16 * _NEAR
        while True:
            deadline.expect(0)
            start, stop = max(near - reach, 0), near + reach + 6 * len(piece)
            for form in (piece, quoted):
                if (at := text.find(form, start, stop)) >= 0:
                    return at + len(form)
            for pieces in ([json.dumps(piece)[1:-1]], [repr(piece)[1:-1]], _between_tags(piece)):
                if (end := _in_order(text, pieces, start, stop)) >= 0:
                    return end
            reach *= 16
            self._far_chars -= min(2 * reach, len(text))
            if (start == 0 and stop >= len(text)) or self._far_chars < 0:
                return -1


def _between_tags(piece: str) -> Iterator[str]:
    """The words between tags and line ends, or the whole of a piece that has none."""
    done, has_words = 0, False
    for match in matches(_TAGS, piece, _LONGEST_TAG):
        if words := piece[done : match.start()].strip():
            has_words = True
            yield words
        done = match.end()
    yield piece[done:].strip() or ("" if has_words else piece)


def _close_by(text: str, piece: str, near: int) -> int:
    at = text.find(piece[:_EDGE], near, near + _NEAR)
    stop = at + len(piece)
    return stop if at >= 0 and text.endswith(piece[-_EDGE:], at, stop) else -1


def _quoted(piece: str) -> str:
    try:
        return orjson.dumps(piece).decode()[1:-1]
    except orjson.JSONEncodeError:
        return to_json(piece)[1:-1]


def _in_order(text: str, segments: Iterable[str], start: int, stop: int) -> int:
    for segment in segments:
        start = text.find(segment, start, stop)
        if start < 0:
            break
        start += len(segment)
    return start


def _audit_arguments(messages: Sequence[Message], text: str, notes: Notices) -> None:
    sent = (
        _values([_parsed(call.arguments) for call in m.tool_calls], keys=True) for m in messages
    )
    if (index := _first_missing(sent, text)) is not None:
        _dropped(notes, "tool_call_dropped", f"messages[{index}].tool_calls")


def _parsed(arguments: Any) -> Any:
    parsed = parse_object(arguments)
    return arguments if parsed is None else parsed


def _audit_tools(tools: Sequence[Json], text: str, traits: TemplateTraits, notes: Notices) -> None:
    if traits.whole_schemas:
        # All may be missing, or the last few. Names alone would not tell: calls repeat them.
        first = max(islice(_wording(tools), 1, 5), key=len, default="")
        if not (shows(text, first) and shows(text, next(_wording(tools[-1]), ""))):
            notes.add("tool_text_dropped", "The template does not show all of the tools.", "tools")
    elif (index := first_lossy_tool(tools, text)) is not None:
        _dropped(notes, "tool_text_dropped", f"tools[{index}]")


def first_lossy_tool(tools: Sequence[Json], text: str) -> int | None:
    """The index of the first tool with a name, description or choice that `text` lacks."""
    return _first_missing(map(_wording, tools), text)


def _first_missing(groups: Iterable[Iterable[str]], text: str) -> int | None:
    """The index of the first group with a piece that `text` lacks."""
    near, search = 0, _Search(text)
    for index, pieces in enumerate(groups):
        for piece in pieces:
            if (near := search.locate(piece, near)) < 0:
                return index
    return None


def _values(value: Any, keys: bool = False) -> Iterator[str]:
    """The strings in a JSON value, in order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _values(list(value.items() if keys else value.values()), keys)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _values(item, keys)


def _wording(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices in a tool: what its author wrote for the model."""
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from _wording(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                for name, inner in value.items():
                    yield name
                    yield from _wording(inner)
            elif key in ("name", "description", "const", "enum"):
                yield from _values(value)
            else:
                yield from _wording(value)
