"""Turns a conversation into the `messages` and `tools` that one template reads."""

from collections.abc import Sequence, Set

from render_serve.protocol.conversation import Conversation, Json, Message, Notices, ToolCall
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt.images import TAG_EDGE, image_parts, move_images
from render_serve.render.adapt.stretches import by_stretch
from render_serve.render.adapt.tool_calls import (
    complete_tool,
    fit_arguments,
    fit_history,
    tools_as_text,
)
from render_serve.render.adapt.traits import (
    INSTRUCTION_ROLES,
    STANDARD_ROLES,
    TemplateTraits,
    paragraphs,
    text_of,
)

_INSTRUCTIONS = frozenset({Feature.DEVELOPER, Feature.LATE_SYSTEM})

_DEVELOPER = "The template has no developer role there, so the text became a system turn."


def fit(
    conversation: Conversation, features: Set[Feature], traits: TemplateTraits, notes: Notices
) -> Json:
    """Each step runs only if the conversation has the feature and the template lacks it."""
    messages, tools = conversation.messages, conversation.tools
    if Feature.IMAGES in features:
        messages = move_images(messages, traits, notes)
    if tools and not (
        traits.tools and traits.system_for_tools in (None, messages[0].role in INSTRUCTION_ROLES)
    ):
        messages, tools = tools_as_text(messages, tools, traits, notes), ()
    elif traits.complete_tools:
        tools = [complete_tool(tool, notes) for tool in tools]
    if Feature.TOOL_HISTORY in features:
        messages = fit_history(messages, traits, notes)
    if not (traits.system and _INSTRUCTIONS.isdisjoint(features)):
        messages = place_instructions(messages, traits, notes)
    messages = alternate(messages, traits, notes)
    return {
        "messages": _as_dicts(messages, traits, notes),
        "tools": list(tools) if tools or traits.tool_list else None,
    }


@by_stretch
def _as_dicts(messages: Sequence[Message], traits: TemplateTraits, notes: Notices) -> list[Json]:
    strings = traits.empty_turns and not (traits.wrapped_roles or traits.reasoning_part)
    dicts = []
    for message in messages:
        role, content, calls, reasoning, call_id, name, extra = message
        item: Json = {
            "role": role,
            "content": content
            if strings and type(content) is str and TAG_EDGE not in content
            else _content(message, traits, notes),
        }
        if calls:
            item["tool_calls"] = [_call(call, traits, notes) for call in calls]
        if reasoning is not None or (traits.needs_reasoning and role == "assistant"):
            for key in traits.reasoning_keys:
                item[key] = reasoning or ""
        if call_id is not None:
            item["tool_call_id"] = call_id
        if name is not None:
            item["name"] = name
        if extra:
            item |= {k: v for k, v in extra.items() if v is not None and k not in item}
        dicts.append(item)
    return dicts


def _content(message: Message, traits: TemplateTraits, notes: Notices) -> str | list[Json]:
    shown = _text_content(message, traits, notes)
    if traits.reasoning_part and message.reasoning:
        parts = [{"type": "text", "text": shown}] if isinstance(shown, str) else shown
        return [{"type": "thinking", "thinking": message.reasoning}, *parts]
    return shown if shown or message.tool_calls or traits.empty_turns else " "


def _text_content(message: Message, traits: TemplateTraits, notes: Notices) -> str | list[Json]:
    if traits.image_roles and (shown := image_parts(message)):
        return shown
    parts = message.content
    if parts and isinstance(parts, tuple) and message.role in traits.part_roles:
        return [{"type": "text", "text": part} for part in parts]
    text = text_of(message, notes) if parts else ""
    role = message.role if message.role in STANDARD_ROLES else "user"
    return [{"type": "text", "text": text}] if role in traits.wrapped_roles else text


def _call(call: ToolCall, traits: TemplateTraits, notes: Notices) -> Json:
    function = {"name": call.name, "arguments": fit_arguments(call, traits, notes)}
    if call.id is None:
        return {"type": "function", "function": function}
    return {"id": call.id, "type": "function", "function": function}


def place_instructions(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    """Fits system and developer turns. Later ones stay in place, to keep the prefix cacheable."""
    count = next(
        (i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), len(messages)
    )
    rest = _late_instructions(messages[count:], traits, notes)
    leading = _leading(messages[:count], traits, notes)
    if traits.system or not leading:
        return [*leading, *rest]
    notes.add(
        "system_as_user",
        "The template shows no system turn here, so its text opens the first user turn.",
    )
    text = paragraphs(*(text_of(m, notes) for m in leading))
    if rest and rest[0].role == "user":
        return [rest[0]._replace(content=paragraphs(text, text_of(rest[0], notes))), *rest[1:]]
    return [Message("user", text), *rest]


def _leading(run: Sequence[Message], traits: TemplateTraits, notes: Notices) -> Sequence[Message]:
    if any(m.role == "developer" for m in run):
        if traits.developer and (len(run) == 1 or traits.developer_run):
            return run
        notes.add("developer_as_system", _DEVELOPER)
        if len(run) == 1:
            return [run[0]._replace(role="system")]
    elif len(run) < 2 or traits.system_run:
        return run
    notes.add("system_merged", "The leading instructions were merged into one system turn.")
    return [_merge(run, notes)._replace(role="system")]


@by_stretch
def _late_instructions(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    return [_late(m, traits, notes) if m.role in INSTRUCTION_ROLES else m for m in messages]


def _late(message: Message, traits: TemplateTraits, notes: Notices) -> Message:
    if message.role == "developer":
        if traits.late_developer:
            return message
        notes.add("developer_as_system", _DEVELOPER)
    if traits.late_system:
        return message._replace(role="system")
    notes.add(
        "late_system_as_user",
        "The template cannot show a system turn in mid-conversation, so it became a user turn.",
    )
    return message._replace(role="user")


def alternate(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> Sequence[Message]:
    """For templates that insist on user, assistant, user."""
    if not traits.repeats:
        messages = _merge_repeats(messages, traits, notes)
    if not (traits.assistant_first and traits.call_first):
        first = next((i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), None)
        if first is not None and _cannot_open(messages[first], traits):
            notes.add("turn_added", "The template needs a user turn first: it is empty.")
            messages = [*messages[:first], Message("user", ""), *messages[first:]]
    return messages if traits.bridge is None else _bridge(messages, traits.bridge, notes)


def _cannot_open(first: Message, traits: TemplateTraits) -> bool:
    fits = traits.assistant_first and (traits.call_first or not first.tool_calls)
    return first.role == "assistant" and not fits


@by_stretch
def _merge_repeats(messages: Sequence[Message], _: TemplateTraits, notes: Notices) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        repeats = last is not None and last.role == message.role and not last.tool_calls
        if repeats and message.role in ("user", "assistant"):
            notes.add("turns_merged", f"Consecutive {message.role} turns were merged.")
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _merge(run, notes) for run in runs]


@by_stretch
def _bridge(messages: Sequence[Message], text: str, notes: Notices) -> list[Message]:
    bridged: list[Message] = []
    for message in messages:
        if message.role == "user" and bridged and bridged[-1].role == "tool":
            notes.add(
                "turn_added", "The template needs an assistant turn after a result: it is blank."
            )
            bridged.append(Message("assistant", text))
        bridged.append(message)
    return bridged


def _merge(run: Sequence[Message], notes: Notices) -> Message:
    return run[0]._replace(
        content=paragraphs(*(text_of(m, notes) for m in run)),
        reasoning=paragraphs(*(m.reasoning for m in run)) or None,
        tool_calls=run[-1].tool_calls,
    )
