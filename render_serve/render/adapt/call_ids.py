"""Gives calls the IDs that a model knows, and each result the ID of its call."""

import hashlib
import string
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, cast

from render_serve.protocol.conversation import Message, Notice, Notices, ToolCall
from render_serve.render import budget, turns
from render_serve.render.adapt.traits import IdForm, TemplateTraits

_ALPHABET = string.ascii_letters + string.digits
_CHANGED = Notice("call_ids_changed", "Tool call IDs were put in the template's form.")
_LONGEST_NUMBER = 9


def plain_id(sent: str) -> str:
    """Nine letters and digits that depend only on `sent`, so that every turn gets the same."""
    digest = hashlib.sha256(sent.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])


class _Links(NamedTuple):
    # The names of unanswered calls, by ID. A dict gets slow to start on as its first keys go.
    waiting: OrderedDict[str | None, str]
    changed_ids: bool


def link_results(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    """Gives calls IDs of the required form, and results the ID and the name of their call."""

    def fit(sent: str | None, place: str) -> str:
        if sent and (traits.call_ids != "nine" or (len(sent) == 9 and sent.isalnum())):
            return sent
        changed.append(place)
        return plain_id(sent or place)

    def link(start: int, stop: int, before: _Links) -> tuple[list[Message], _Links]:
        fitted, waiting = [], before.waiting.copy()
        for index, message in enumerate(messages[start:stop], start):
            if message.tool_calls:
                calls = tuple(
                    ToolCall(fit(call.id, f"{index}.{n}"), call.name, call.arguments)
                    for n, call in enumerate(message.tool_calls)
                )
                waiting = OrderedDict([(call.id, call.name) for call in calls])
                message = message._replace(tool_calls=calls)
            elif message.role == "tool":
                call_id = fit(message.tool_call_id or next(iter(waiting), None), str(index))
                called = waiting.pop(call_id, "")
                name = message.name or called if traits.named_results else message.name
                message = message._replace(tool_call_id=call_id, name=name)
            fitted.append(message)
        turns.hold(len(waiting) * budget.VALUE_BYTES)
        return fitted, _Links(waiting, before.changed_ids or bool(changed))

    changed: list[str] = []
    fitted, links = turns.fold("link", messages, traits, _Links(OrderedDict(), False), link)
    if links.changed_ids:
        notes.add(*_CHANGED)
    return fitted


class _Numbering(NamedTuple):
    following: int  # The next call's number.
    given: Mapping[str | None, str]  # By the ID that was sent, for a result that comes late.
    changed_ids: bool
    reordered: bool


class _Round:
    """The calls of one turn that have no result yet."""

    def __init__(self) -> None:
        self._in_order: OrderedDict[str, None] = OrderedDict()
        self._by_sent: dict[str | None, deque[str]] = {}

    def add(self, sent: str | None, new: str) -> None:
        self._in_order[new] = None
        self._by_sent.setdefault(sent, deque()).append(new)

    def answer(self, sent: str | None, earlier: Mapping[str | None, str]) -> str | None:
        """The new ID of the call that a result answers: by its ID, or failing that by order."""
        alike = self._by_sent.get(sent)
        while alike:
            if (new := alike.popleft()) in self._in_order:
                del self._in_order[new]
                return new
        if sent and sent in earlier:
            return earlier[sent]
        return self._in_order.popitem(last=False)[0] if self._in_order else sent


def number_calls(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    """Writes each ID from its tool's name and its place, which later turns do not change."""
    form = cast(IdForm, traits.id_form)

    def opens_turn(at: int) -> bool:
        return messages[at].role == "assistant" != messages[at - 1].role

    def number(start: int, stop: int, before: _Numbering) -> tuple[list[Message], _Numbering]:
        count, given, changed = before.following, dict(before.given), before.changed_ids
        fitted, waiting = [], _Round()
        for at, message in enumerate(messages[start:stop], start):
            if opens_turn(at):
                waiting = _Round()
            if message.tool_calls:
                calls, count = [], 0 if form.per_turn else count
                for sent, name, arguments in message.tool_calls:
                    stem = f"{form.prefix}{name}{form.separator}"
                    if form.shown == "as sent":  # What the model wrote stays, and so stays cached.
                        count = max(count, _number_after(stem, sent or ""))
                    given[sent] = new = f"{stem}{count}"
                    waiting.add(sent, new)
                    calls.append(ToolCall(new, name, arguments))
                    count, changed = count + 1, changed or new != sent
                message = message._replace(tool_calls=tuple(calls))
            elif message.role == "tool":
                call_id = waiting.answer(message.tool_call_id, given)
                budget.spend(len(call_id or "") * budget.CHAR_BYTES, "a tool's name, repeated")
                changed = changed or call_id != message.tool_call_id
                message = message._replace(tool_call_id=call_id)
            fitted.append(message)
        turns.hold(len(given) * budget.VALUE_BYTES)
        ordered = _in_call_order(fitted) if form.by_order else fitted
        return ordered, _Numbering(count, given, changed, before.reordered or ordered != fitted)

    first = _Numbering(0, {}, False, False)
    fitted, last = turns.fold("number", messages, form, first, number, can_cut=opens_turn)
    if last.changed_ids and form.shown != "never":
        notes.add(*_CHANGED)
    if last.reordered:
        notes.add("results_reordered", "The template pairs results with calls by their order.")
    return fitted


def _in_call_order(messages: Sequence[Message]) -> list[Message]:
    ordered: list[Message] = []
    places: dict[str | None, int] = {}
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            run.sort(key=lambda result: places.get(result.tool_call_id, len(places)))
        elif role == "assistant":
            calls = (call for message in run for call in message.tool_calls)
            places = {call.id: place for place, call in enumerate(calls)}
        ordered += run
    return ordered


def _number_after(stem: str, sent: str) -> int:
    digits = sent[len(stem) :] if sent.startswith(stem) else ""
    return int(digits) if digits.isdecimal() and len(digits) <= _LONGEST_NUMBER else 0
