"""Changes the roles and the order of turns to ones that a template accepts."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Message
from render_serve.render.adapt.content import paragraphs, text_of
from render_serve.render.adapt.plan import Notes, Plan

INSTRUCTION_ROLES = ("system", "developer")

_DEVELOPER = "The template has no developer role there, so the text became a system turn."


def place_instructions(messages: Sequence[Message], plan: Plan, notes: Notes) -> list[Message]:
    """Fits system and developer turns. Later ones stay in place, to keep the prefix cacheable."""
    count = next(
        (i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), len(messages)
    )
    rest = [_late(m, plan, notes) if m.role in INSTRUCTION_ROLES else m for m in messages[count:]]
    leading = _leading(messages[:count], plan, notes)
    if plan.system or not leading:
        return [*leading, *rest]
    notes.setdefault(
        "system_as_user",
        "The template shows no system turn here, so its text opens the first user turn.",
    )
    text = paragraphs(*(text_of(m, notes) for m in leading))
    if rest and rest[0].role == "user":
        return [rest[0]._replace(content=paragraphs(text, text_of(rest[0], notes))), *rest[1:]]
    return [Message("user", text), *rest]


def _leading(run: Sequence[Message], plan: Plan, notes: Notes) -> Sequence[Message]:
    if any(m.role == "developer" for m in run):
        if plan.developer and (len(run) == 1 or plan.developer_run):
            return run
        notes.setdefault("developer_as_system", _DEVELOPER)
        if len(run) == 1:
            return [run[0]._replace(role="system")]
    elif len(run) < 2 or plan.system_run:
        return run
    notes.setdefault("system_merged", "The leading instructions were merged into one system turn.")
    return [_merge(run, notes)._replace(role="system")]


def _late(message: Message, plan: Plan, notes: Notes) -> Message:
    if message.role == "developer":
        if plan.late_developer:
            return message
        notes.setdefault("developer_as_system", _DEVELOPER)
    if plan.late_system:
        return message._replace(role="system")
    notes.setdefault(
        "late_system_as_user",
        "The template cannot show a system turn in mid-conversation, so it became a user turn.",
    )
    return message._replace(role="user")


def alternate(messages: Sequence[Message], plan: Plan, notes: Notes) -> Sequence[Message]:
    """For templates that insist on user, assistant, user."""
    if not plan.repeats:
        messages = _merge_repeats(messages, notes)
    if not (plan.assistant_first and plan.call_first):
        first = next((i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), None)
        if first is not None and _cannot_open(messages[first], plan):
            notes.setdefault("turn_added", "The template needs a user turn first: it is empty.")
            messages = [*messages[:first], Message("user", ""), *messages[first:]]
    return messages if plan.bridge is None else _bridge(messages, plan.bridge, notes)


def _cannot_open(first: Message, plan: Plan) -> bool:
    fits = plan.assistant_first and (plan.call_first or not first.tool_calls)
    return first.role == "assistant" and not fits


def _merge_repeats(messages: Sequence[Message], notes: Notes) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        repeats = last is not None and last.role == message.role and not last.tool_calls
        if repeats and message.role in ("user", "assistant"):
            notes.setdefault("turns_merged", f"Consecutive {message.role} turns were merged.")
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _merge(run, notes) for run in runs]


def _bridge(messages: Sequence[Message], text: str, notes: Notes) -> list[Message]:
    bridged: list[Message] = []
    for message in messages:
        if message.role == "user" and bridged and bridged[-1].role == "tool":
            notes.setdefault(
                "turn_added", "The template needs an assistant turn after a result: it is blank."
            )
            bridged.append(Message("assistant", text))
        bridged.append(message)
    return bridged


def _merge(run: Sequence[Message], notes: Notes) -> Message:
    return run[0]._replace(
        content=paragraphs(*(text_of(m, notes) for m in run)),
        reasoning=paragraphs(*(m.reasoning for m in run)) or None,
        tool_calls=run[-1].tool_calls,
    )
