"""Fits earlier tool calls and their results to a template."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import groupby
from json.encoder import encode_basestring as _quote

from render_serve.protocol.conversation import Message, ToolCall
from render_serve.render import budget
from render_serve.render.adapt.arguments import fit_arguments, plain_id
from render_serve.render.adapt.content import text_of, texts_of
from render_serve.render.adapt.plan import Notes, Plan

_AS_TEXT = Plan(arguments="text", verbatim_arguments=False)


def fit_history(messages: Sequence[Message], plan: Plan, notes: Notes) -> Sequence[Message]:
    if plan.call_ids != "any" or plan.named_results:
        messages = _link(messages, plan, notes)
    if not plan.calls:
        messages = [_calls_as_text(m, plan, notes) if m.tool_calls else m for m in messages]
    else:
        if not (plan.text_with_calls and plan.text_with_reasoned_calls):
            messages = _split_text(messages, plan, notes)
        if not plan.parallel_calls and any(len(m.tool_calls) > 1 for m in messages):
            messages = _split_calls(messages, notes)
    return messages if plan.results else _results_as_user(messages, notes)


def call_text(calls: Sequence[str], marker: str | None) -> str:
    """How calls, each in JSON, are written where the template has no way of its own."""
    if marker:
        return f"{marker}[{', '.join(calls)}]"
    return "\n".join([f"<tool_call>\n{call}\n</tool_call>" for call in calls])


def _calls_as_text(message: Message, plan: Plan, notes: Notes) -> Message:
    notes.setdefault(
        "tool_calls_as_text",
        "The template cannot show tool_calls, so they were written into the turn's text.",
    )
    calls = [
        f'{{"name": {_quote(call.name)}, "arguments": {fit_arguments(call, _AS_TEXT, notes)}}}'
        for call in message.tool_calls
    ]
    written = call_text(calls, plan.call_marker)
    if message.content and (text := text_of(message, notes)):
        written = f"{text}\n{written}"
    return Message._make((message.role, written, (), *message[3:]))


def _results_as_user(messages: Sequence[Message], notes: Notes) -> list[Message]:
    fitted: list[Message] = []
    for role, run in groupby(messages, lambda m: m.role):
        if role != "tool":
            fitted += run
            continue
        notes.setdefault(
            "tool_results_as_user", "The template has no tool role, so results became user turns."
        )
        results = [f"<tool_response>\n{text_of(m, notes)}\n</tool_response>" for m in run]
        fitted.append(Message("user", "\n".join(results)))
    return fitted


def _split_text(messages: Sequence[Message], plan: Plan, notes: Notes) -> list[Message]:
    fitted = []
    for message in messages:
        if message.tool_calls and message.content and any(map(str.strip, texts_of(message))):
            fits = plan.text_with_reasoned_calls if message.reasoning else plan.text_with_calls
            if not fits:
                notes.setdefault(
                    "text_split_from_calls",
                    "The template shows no text beside tool calls, so it got a turn of its own.",
                )
                fitted.append(Message(message.role, message.content, name=message.name))
                message = message._replace(content="")
        fitted.append(message)
    return fitted


def _split_calls(messages: Sequence[Message], notes: Notes) -> list[Message]:
    notes.setdefault(
        "parallel_calls_split",
        "The template allows one call a turn, so calls were split into call and result pairs.",
    )
    fitted = []
    queue = deque(messages)
    while queue:
        message = queue.popleft()
        if len(message.tool_calls) < 2:
            fitted.append(message)
            continue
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


def _link(messages: Sequence[Message], plan: Plan, notes: Notes) -> list[Message]:
    """Gives calls IDs of the required form, and results the ID and the name of their call."""

    def fit(sent: str | None, place: str) -> str:
        if sent and (plan.call_ids != "nine" or (len(sent) == 9 and sent.isalnum())):
            return sent
        notes.setdefault("call_ids_changed", "Tool call IDs were put in the template's form.")
        return plain_id(sent or place)

    fitted = []
    # The names of unanswered calls, by ID. A dict gets slow to start on as its first keys go.
    waiting: OrderedDict[str | None, str] = OrderedDict()
    for index, message in enumerate(messages):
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
            name = message.name or called if plan.named_results else message.name
            message = message._replace(tool_call_id=call_id, name=name)
        fitted.append(message)
    return fitted
