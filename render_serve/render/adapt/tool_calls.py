"""Fits tools, earlier calls and their results to a template."""

import json
import sys
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from json.encoder import encode_basestring as _quote
from typing import Any

import msgspec

from render_serve.protocol.conversation import Json, Message, Notices, ToolCall
from render_serve.render import budget, turns
from render_serve.render.adapt.call_ids import link_results, number_calls
from render_serve.render.adapt.stretches import by_stretch
from render_serve.render.adapt.traits import (
    INSTRUCTION_ROLES,
    TemplateTraits,
    paragraphs,
    text_of,
    texts_of,
)

RAW_KEY = "raw_arguments"

_decode = msgspec.json.Decoder().decode
to_json = json.JSONEncoder(ensure_ascii=False).encode  # Writes as the `tojson` filter does.
_AS_TEXT = TemplateTraits(arguments="text", verbatim_arguments=False)
_EXAMPLE = '{"name": <tool name>, "arguments": <JSON object>}'


def parse_object(arguments: Any) -> Json | None:
    """None unless `arguments` is an object, or JSON text for one."""
    if isinstance(arguments, str):
        try:
            arguments = _decode(arguments)
        except (ValueError, RecursionError):
            try:  # Python's own reader also takes NaN, 1e999 and half a surrogate pair.
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
    return arguments if isinstance(arguments, dict) else None


def parsed_size(text: str) -> int:
    """At least what the values of JSON text take in memory, apart from their characters."""
    return (text.count(",") + text.count("[") + 2 * text.count("{")) * budget.VALUE_BYTES


def fit_arguments(call: ToolCall, traits: TemplateTraits, notes: Notices) -> Json | str:
    sent = call.arguments
    parsed = parse_object(sent)
    if parsed is not None:
        if traits.arguments == "object":
            if parsed is not sent:
                turns.hold(parsed_size(sent))
            return parsed
        if isinstance(sent, str):
            return sent  # As the model wrote it, so that its cached tokens match.
        return to_json(parsed) if traits.arguments == "text" else parsed
    text = "" if sent is None else sent if isinstance(sent, str) else to_json(sent)
    if not text.strip():
        notes.add("arguments_empty", f"The empty arguments of {call.name} became {{}}.")
        parsed = {}
    else:
        kept = "as they are" if traits.verbatim_arguments else f"as the value of {RAW_KEY!r}"
        notes.add(
            "arguments_not_object",
            f"The arguments of {call.name} are not a JSON object. They are shown {kept}.",
        )
        if traits.verbatim_arguments:
            return text
        parsed = {RAW_KEY: text}
    return to_json(parsed) if traits.arguments == "text" else parsed


def fit_history(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> Sequence[Message]:
    if traits.id_form:
        messages = number_calls(messages, traits, notes)
    if traits.call_ids != "any" or traits.named_results:
        messages = link_results(messages, traits, notes)
    if not traits.calls:
        messages = _calls_as_text(messages, traits, notes)
    else:
        if not (traits.text_with_calls and traits.text_with_reasoned_calls):
            messages = _split_text(messages, traits, notes)
        if not traits.parallel_calls:
            messages = _split_calls(messages, traits, notes)
    return messages if traits.results else _results_as_user(messages, traits, notes)


def call_text(calls: Sequence[str], marker: str | None) -> str:
    """How calls, each in JSON, are written where the template has no way of its own."""
    if marker:
        return f"{marker}[{', '.join(calls)}]"
    return "\n".join([f"<tool_call>\n{call}\n</tool_call>" for call in calls])


@by_stretch
def _calls_as_text(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    return [_with_calls_as_text(m, traits, notes) if m.tool_calls else m for m in messages]


def _with_calls_as_text(message: Message, traits: TemplateTraits, notes: Notices) -> Message:
    notes.add(
        "tool_calls_as_text",
        "The template cannot show tool_calls, so they were written into the turn's text.",
    )
    calls = [
        f'{{"name": {_quote(call.name)}, "arguments": {fit_arguments(call, _AS_TEXT, notes)}}}'
        for call in message.tool_calls
    ]
    written = call_text(calls, traits.call_marker)
    if message.content and (text := text_of(message, notes)):
        written = f"{text}\n{written}"
    return Message._make((message.role, written, (), *message[3:]))


@by_stretch
def _results_as_user(
    messages: Sequence[Message], _: TemplateTraits, notes: Notices
) -> list[Message]:
    fitted: list[Message] = []
    for role, run in groupby(messages, lambda m: m.role):
        if role != "tool":
            fitted += run
            continue
        notes.add(
            "tool_results_as_user", "The template has no tool role, so results became user turns."
        )
        results = [f"<tool_response>\n{text_of(m, notes)}\n</tool_response>" for m in run]
        fitted.append(Message("user", "\n".join(results)))
    return fitted


@by_stretch
def _split_text(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    fitted = []
    for message in messages:
        if message.tool_calls and message.content and any(map(str.strip, texts_of(message))):
            fits = traits.text_with_reasoned_calls if message.reasoning else traits.text_with_calls
            if not fits:
                notes.add(
                    "text_split_from_calls",
                    "The template shows no text beside tool calls, so it got a turn of its own.",
                )
                fitted.append(Message(message.role, message.content, name=message.name))
                message = message._replace(content="")
        fitted.append(message)
    return fitted


@by_stretch
def _split_calls(messages: Sequence[Message], _: TemplateTraits, notes: Notices) -> list[Message]:
    fitted = []
    queue = deque(messages)
    while queue:
        message = queue.popleft()
        if len(message.tool_calls) < 2:
            fitted.append(message)
            continue
        notes.add(
            "parallel_calls_split",
            "The template allows one call a turn, so calls were split into call and result pairs.",
        )
        keys = len(message.tool_calls) * len(message.extra or ())  # Each new turn has them all.
        budget.spend(keys * budget.VALUE_BYTES, "a message's fields, repeated for each call")
        results = []
        while queue and queue[0].role == "tool":
            results.append(queue.popleft())
        answers, strays = _pair(message.tool_calls, results)
        for call, answer in zip(message.tool_calls, answers, strict=True):
            fitted.append(message._replace(tool_calls=(call,)))
            fitted += [answer] if answer else []
            message = message._replace(content="", reasoning=None)
        fitted += strays
    return fitted


def _pair(
    calls: Sequence[ToolCall], results: Sequence[Message]
) -> tuple[list[Message | None], Sequence[Message]]:
    """Each call's result, by ID or failing that by order, and the results that are left."""
    places = {call.id: i for i, call in reversed(list(enumerate(calls))) if call.id}
    answers: list[Message | None] = [None] * len(calls)
    strays: deque[Message] = deque()
    for result in results:
        place = places.pop(result.tool_call_id or "", None)
        if place is None:
            strays.append(result)
        else:
            answers[place] = result
    return [answer or (strays.popleft() if strays else None) for answer in answers], strays


def tools_as_text(
    messages: Sequence[Message], tools: Sequence[Json], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    notes.add(
        "tools_as_text",
        "The template cannot show tools, so they were written into the first turn.",
        "tools",
    )
    shown = turns.once("tools as text", tools, lambda: "\n".join(map(to_json, tools)))
    lines = ["You can call these tools:", shown]
    if not traits.calls:
        lines += ["To call one, write:", call_text([_EXAMPLE], traits.call_marker)]
    listing = "\n".join(lines)
    turns.hold(2 * sys.getsizeof(listing))  # Alone, and in the first turn.
    first, *rest = messages
    if first.role in INSTRUCTION_ROLES:
        return [first._replace(content=paragraphs(text_of(first, notes), listing)), *rest]
    if first.role == "user":  # A new system turn would displace the template's default one.
        return [first._replace(content=paragraphs(listing, text_of(first, notes))), *rest]
    return [Message("system", listing), *messages]


def complete_tool(tool: Json, notes: Notices) -> Json:
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict) and parameters.get("properties") is None:
        parameters = {**parameters, "properties": {}}
    whole = {**function, "description": function.get("description") or "", "parameters": parameters}
    if whole == function:
        return tool
    notes.add(
        "tool_completed",
        "The template needs a description and parameters: empty ones were added.",
        "tools",
    )
    return {**tool, "function": whole}
