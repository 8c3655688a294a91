"""Checks that hard turns, as the template writes them, are read back as they were."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Notice
from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta, ReplyEvent
from render_serve.reply.learning.lesson import Lesson
from render_serve.reply.learning.probes import ANSWER, NAMES, TEXTS, THOUGHT, Call

# Takes the text of a prompt's end and of what the model wrote after it.
Read: TypeAlias = Callable[[str, str], tuple[Sequence[ReplyEvent], Sequence[Notice]]]


class _Turn(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()


_FIND, _KEEP = NAMES
_PLAIN = (_FIND, TEXTS)
_TYPED = {"qa_text": "00731", "qc_number": -2.5, "qd_boolean": False}
_NESTED = {"qf_array": [1, "two", [None]], "qg_object": {"a": {"b": [True, {"c": "d, e"}]}}}
_LINES = {"qa_text": "if x:\n\tgo()\n\n    stop()", "qb_text": "écrou 倉庫"}
_QUOTES = {"qa_text": 'He said "it\'s", C:\\new', "qb_text": "<b>x < y</b> {[(&amp;"}
_CALLS = {
    "a call": _Turn(calls=[_PLAIN]),
    "a call with numbers and booleans": _Turn(calls=[(_FIND, _TYPED)]),
    "a call with nested values": _Turn(calls=[(_FIND, _NESTED)]),
    "a call with a string of several lines": _Turn(calls=[(_FIND, _LINES)]),
    "a call with quotes and markup in a string": _Turn(calls=[(_FIND, _QUOTES)]),
    "a call without arguments": _Turn(calls=[(_KEEP, {})]),
    "a turn with two calls": _Turn(calls=[_PLAIN, (_KEEP, {"qb_text": "second"})]),
    "a call after reasoning and text": _Turn(ANSWER, THOUGHT, [_PLAIN]),
}
_ANSWERS = {"an answer": _Turn(ANSWER), "an answer after reasoning": _Turn(ANSWER, THOUGHT)}


def faults(lesson: Lesson, read: Read, *, calls: bool, prose: bool) -> Iterator[str]:
    """A sentence for each kind of turn that comes back changed.

    `calls` and `prose` say whether calls, and whether content and reasoning, are to be checked.
    """
    for turns in (_ANSWERS if prose else {}, _CALLS if calls else {}):
        for number, (kind, turn) in enumerate(turns.items()):
            if fault := _check(lesson, read, turn, prose):
                yield f"{kind.capitalize()}, as the template writes it, {fault}."
                if number == 0:
                    break  # The harder ones would say the same.


def _check(lesson: Lesson, read: Read, turn: _Turn, prose: bool) -> str | None:
    text, codes = lesson.probes.turn(turn.content, turn.reasoning or None, turn.calls)
    beside = text.partition(ANSWER)[2].partition(_FIND)[0] if turn.calls else ""
    if "text_split_from_calls" in codes or lesson.frame.ends_turn(beside):  # It took two turns.
        return _check(lesson, read, turn._replace(content=""), prose)
    if not text or "tool_calls_as_text" in codes:
        return None  # What the template refuses to write, its model has not learned from it.
    if len(turn.calls) > 1 and not lesson.several_calls:
        return None
    prompt, output = lesson.frame.exchange(text, has_calls=bool(turn.calls))
    events, warnings = read(prompt, output)
    try:
        got = _turn_of(events)
    except ValueError:
        return "is read with arguments that are not JSON"
    if list(got.calls) != list(turn.calls):
        return f"is read as {_described(got.calls)}"
    # Many templates leave out the reasoning, or the text beside a call.
    content, reasoning = (words if words in output else "" for words in turn[:2])
    if prose and got.reasoning != reasoning:
        return f"is read with the reasoning {got.reasoning[:80]!r}"
    if prose and got.content != content:
        return f"is read with the content {got.content[:80]!r}"
    return f"is read with the warning {warnings[0].code}" if prose and warnings else None


def _turn_of(events: Sequence[ReplyEvent]) -> _Turn:
    content = reasoning = ""
    calls: list[list[str]] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ArgumentsDelta):
            calls[-1][1] += event.text
        elif isinstance(event, ContentDelta):
            content += event.text
        else:
            reasoning += event.text
    return _Turn(content.strip(), reasoning.strip(), [(n, json.loads(a)) for n, a in calls])


def _described(calls: Sequence[Call]) -> str:
    shown = (f"{name}({json.dumps(arguments, ensure_ascii=False)})" for name, arguments in calls)
    return " and ".join(shown)[:200] or "no call"
