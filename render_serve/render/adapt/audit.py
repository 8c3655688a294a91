"""Checks that a prompt shows what was sent.

Probes cannot foresee everything: templates drop reasoning from earlier turns, cut text at their
own tags, or show a system turn only in some conversations. So each prompt is also compared with
its conversation. Texts mostly come in order and close together, which makes this cheap.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import orjson

from render_serve.protocol.conversation import Conversation, Json, Message, Notice, Notices
from render_serve.render import deadline, turns
from render_serve.render.adapt.images import is_image
from render_serve.render.adapt.tool_calls import parse_object, to_json
from render_serve.render.adapt.traits import STANDARD_ROLES, TemplateTraits, texts_of
from render_serve.render.patterns import matches

_NEAR = 2048
_EDGE = 16
_TAGS = re.compile(r"<[^<>\n]{1,40}>|\n")
_LONGEST_TAG = 42
_NAMES = 64
_FAR_PASSES = 64  # How often a prompt may be read through for texts that are far out of order.


class _Basis(NamedTuple):
    """What the findings so far rest on. They hold for any prompt of which this is true too."""

    reach: float = 0  # The prompt up to here,
    absent: tuple[tuple[str, int], ...] = ()  # and that it lacks these texts from these places on.
    widenings: int = 0  # Of searches that found nothing close by.


class _Progress(NamedTuple):
    basis: _Basis = _Basis()
    losses: tuple[Notice, ...] = ()
    end: int = 0  # Of the last text that was found.
    quoted: frozenset[str] = frozenset()  # Roles whose text was last seen as JSON.
    named: frozenset[str] = frozenset()  # Tools that are named, though not beside their calls.


_START = _Progress()


def audit(conversation: Conversation, text: str, traits: TemplateTraits, notes: Notices) -> None:
    """Notices the first loss of each kind. Stopping there keeps the cost linear."""
    unchanged = turns.unchanged_chars("audit", text)

    def holds(progress: _Progress) -> bool:
        reach, absent, _ = progress.basis
        return reach <= unchanged and all(
            text.find(piece, max(start, unchanged - len(piece))) < 0 for piece, start in absent
        )

    messages = conversation.messages
    found: list[_Progress] = []
    for check in (_audit_messages,) if traits.whole_calls else (_audit_messages, _audit_arguments):
        step = partial(check, messages, _Search(text))
        found.append(turns.fold(check, messages, None, _START, step, holds=holds)[1])
    if conversation.documents or conversation.tools:
        context = conversation.documents, conversation.tools, traits
        work = partial(_audit_data, conversation, text, traits)
        found.append(turns.once(_audit_data, context, work, holds))
    for progress in found:
        for notice in progress.losses:
            notes.setdefault(notice.code, notice)


def shows(text: str, piece: str) -> bool:
    return _Search(text).shows(piece)


def _dropped(code: str, param: str) -> Notice:
    return Notice(code, f"The template does not show all of {param}.", param)


def _audit_messages(
    messages: Sequence[Message], search: "_Search", first: int, last: int, before: _Progress
) -> tuple[list[None], _Progress]:
    (search.reach, search.absent, search.widenings), losses, end, quoted, named = before
    notes = Notices({notice.code: notice for notice in losses})
    text = search.text
    find, endswith = text.find, text.endswith

    def check(piece: str, code: str, field: str) -> int:
        found = end if code in notes else search.locate(piece, end)
        if found < 0:
            notes[code] = _dropped(code, f"messages[{index}].{field}")
        return end if found < 0 else found

    for index, message in enumerate(messages[first:last], first):
        role, content, calls, reasoning, _, name, extra = message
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
            else:
                search.note(end + _NEAR + len(piece))
                if role not in quoted and (stop := search.close_by(_quoted(piece), end)) >= 0:
                    quoted, end = quoted | {role}, stop
                else:
                    end = check(content, "text_dropped", "content")
        elif content:
            for part in filterfalse(is_image, texts_of(message)):
                end = check(part, "text_dropped", "content")
        elif extra and not calls:  # Its text may be under another API's key, such as `parts`.
            for key, value in extra.items():
                for piece in _values(value) if key != "tools" else ():
                    end = check(piece, "text_dropped", key)
        if calls:
            for call in calls:
                at = find(call.name, end, end + _NEAR)
                search.note(at + len(call.name) if at >= 0 else end + _NEAR)
                if at >= 0:
                    end = at
                elif call.name not in named and "tool_call_dropped" not in notes:
                    check(call.name, "tool_call_dropped", "tool_calls")
                    named |= {call.name} if len(named) < _NAMES else set()
    search.note(end)
    return [], _Progress(search.basis, tuple(notes.values()), end, quoted, named)


class _Search:
    """A text that is not found within a bounded effort counts as missing."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.reach, self.absent, self.widenings = _Basis()
        self._far_chars = _FAR_PASSES * max(len(text), 1 << 22)

    @property
    def basis(self) -> _Basis:
        return _Basis(self.reach, self.absent, self.widenings)

    def note(self, reach: float) -> None:
        if reach > self.reach:
            self.reach = reach

    def shows(self, piece: str) -> bool:
        at = self.text.find(edge := piece.lstrip()[:_EDGE])
        self.note(at + len(edge) if at >= 0 else math.inf)
        return self.locate(piece, max(at, 0)) >= 0

    def close_by(self, piece: str, near: int) -> int:
        at = self.text.find(piece[:_EDGE], near, near + _NEAR)
        stop = at + len(piece)
        self.note(stop if at >= 0 else near + _NEAR)
        return stop if at >= 0 and self.text.endswith(piece[-_EDGE:], at, stop) else -1

    def locate(self, piece: str, near: int) -> int:
        """Where `piece` ends in the text, or -1. It may be trimmed, quoted or cut at tags there."""
        text, piece = self.text, piece.strip()
        if (end := self.close_by(piece, near)) >= 0:
            return end
        quoted = _quoted(piece)
        if (end := self.close_by(quoted, near)) >= 0:
            return end
        reach, before = 16 * _NEAR, self.basis
        while True:
            deadline.expect(0)
            start, stop = max(near - reach, 0), near + reach + 6 * len(piece)
            absent: list[tuple[str, int]] = []
            for pieces in _spellings(piece, quoted):
                end, lacking = _in_order(text, pieces, start, stop)
                if lacking is None:
                    self.note(stop if absent else end)
                    return end
                absent.append((lacking, end))
            if start == 0 and stop >= len(text):  # So the narrower searches had no say.
                self.reach = max(before.reach, *(start for _, start in absent))
                self.absent, self.widenings = (*self.absent, *absent), before.widenings
                return -1
            self.note(stop)
            reach, self.widenings = 16 * reach, self.widenings + 1
            if self.widenings > _FAR_PASSES:  # From here on, the text's length has a say.
                self.reach, self._far_chars = math.inf, self._far_chars - min(2 * reach, len(text))
                before = before._replace(reach=math.inf)
                if self._far_chars < 0:
                    return -1

    def first_missing(self, groups: Iterable[Iterable[str]], near: int = 0) -> tuple[int, int]:
        """The index of the first group that lacks a piece, or -1, and where it stopped."""
        for index, pieces in enumerate(groups):
            for piece in pieces:
                if (near := self.locate(piece, near)) < 0:
                    return index, 0
        return -1, near


def _spellings(piece: str, quoted: str) -> Iterator[Iterable[str]]:
    """The ways in which a template may write `piece`, each as the texts to find in order."""
    yield [piece]
    for form in dict.fromkeys((quoted, json.dumps(piece)[1:-1], repr(piece)[1:-1])):
        if form != piece:
            yield [form]
    yield _between_tags(piece)


def _between_tags(piece: str) -> Iterator[str]:
    """The words between tags and line ends, or the whole of a piece that has none."""
    done, has_words = 0, False
    for match in matches(_TAGS, piece, _LONGEST_TAG):
        if words := piece[done : match.start()].strip():
            has_words = True
            yield words
        done = match.end()
    yield piece[done:].strip() or ("" if has_words else piece)


def _quoted(piece: str) -> str:
    try:
        return orjson.dumps(piece).decode()[1:-1]
    except orjson.JSONEncodeError:
        return to_json(piece)[1:-1]


def _in_order(text: str, pieces: Iterable[str], start: int, stop: int) -> tuple[int, str | None]:
    """Where the last piece that was found ends, and the first that was not."""
    for piece in pieces:
        if (at := text.find(piece, start, stop)) < 0:
            return start, piece
        start = at + len(piece)
    return start, None


def _audit_arguments(
    messages: Sequence[Message], search: _Search, first: int, last: int, before: _Progress
) -> tuple[list[None], _Progress]:
    if before.losses:
        return [], before
    sent = (
        _values([_parsed(call.arguments) for call in m.tool_calls], keys=True)
        for m in messages[first:last]
    )
    search.reach, search.absent, search.widenings = before.basis
    index, end = search.first_missing(sent, before.end)
    lost = _dropped("tool_call_dropped", f"messages[{first + index}].tool_calls")
    return [], _Progress(search.basis, () if index < 0 else (lost,), end)


def _parsed(arguments: Any) -> Any:
    parsed = parse_object(arguments)
    return arguments if parsed is None else parsed


def _audit_data(conversation: Conversation, text: str, traits: TemplateTraits) -> _Progress:
    search, notes = _Search(text), Notices()
    documents, tools = conversation.documents, conversation.tools
    if documents and not (traits.documents and search.first_missing([_values(documents)])[0] < 0):
        why = "The template does not show all of the documents."
        notes.add("documents_dropped", why, "documents")
    if tools and traits.whole_schemas:
        # All may be missing, or the last few. Names alone would not tell: calls repeat them.
        first = max(islice(_wording(tools), 1, 5), key=len, default="")
        if not (search.shows(first) and search.shows(next(_wording(tools[-1]), ""))):
            notes.add("tool_text_dropped", "The template does not show all of the tools.", "tools")
    elif (index := search.first_missing(map(_wording, tools))[0]) >= 0:
        notes.add(*_dropped("tool_text_dropped", param := f"tools[{index}]"), param)
    return _Progress(search.basis, tuple(notes.values()))


def first_lossy_tool(tools: Sequence[Json], text: str) -> int | None:
    """The index of the first tool with a name, description or choice that `text` lacks."""
    index = _Search(text).first_missing(map(_wording, tools))[0]
    return None if index < 0 else index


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
