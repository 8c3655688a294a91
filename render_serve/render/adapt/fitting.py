"""Turns a conversation into the `messages` and `tools` that one template reads."""

from collections.abc import Sequence, Set

from render_serve.protocol.conversation import Conversation, Json, Message, ToolCall
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt.arguments import fit_arguments
from render_serve.render.adapt.content import text_of
from render_serve.render.adapt.history import fit_history
from render_serve.render.adapt.plan import STANDARD_ROLES, Notes, Plan
from render_serve.render.adapt.tools import complete_tool, tools_as_text
from render_serve.render.adapt.turns import INSTRUCTION_ROLES, alternate, place_instructions

_INSTRUCTIONS = frozenset({Feature.DEVELOPER, Feature.LATE_SYSTEM})


def fit(conversation: Conversation, features: Set[Feature], plan: Plan, notes: Notes) -> Json:
    """Each step runs only if the conversation has the feature and the template lacks it."""
    messages, tools = conversation.messages, conversation.tools
    if tools and not (
        plan.tools and plan.system_for_tools in (None, messages[0].role in INSTRUCTION_ROLES)
    ):
        messages, tools = tools_as_text(messages, tools, plan, notes), ()
    elif plan.complete_tools:
        tools = [complete_tool(tool, notes) for tool in tools]
    if Feature.TOOL_HISTORY in features:
        messages = fit_history(messages, plan, notes)
    if not (plan.system and _INSTRUCTIONS.isdisjoint(features)):
        messages = place_instructions(messages, plan, notes)
    messages = alternate(messages, plan, notes)
    return {
        "messages": _as_dicts(messages, plan, notes),
        "tools": list(tools) if tools or plan.tool_list else None,
    }


def _as_dicts(messages: Sequence[Message], plan: Plan, notes: Notes) -> list[Json]:
    strings = plan.empty_turns and not (plan.wrapped_roles or plan.reasoning_part)
    dicts = []
    for message in messages:
        role, content, calls, reasoning, call_id, name, extra = message
        item: Json = {
            "role": role,
            "content": content
            if strings and type(content) is str
            else _content(message, plan, notes),
        }
        if calls:
            item["tool_calls"] = [_call(call, plan, notes) for call in calls]
        if reasoning is not None:
            for key in plan.reasoning_keys:
                item[key] = reasoning
        if call_id is not None:
            item["tool_call_id"] = call_id
        if name is not None:
            item["name"] = name
        if extra:
            item |= {k: v for k, v in extra.items() if v is not None and k not in item}
        dicts.append(item)
    return dicts


def _content(message: Message, plan: Plan, notes: Notes) -> str | list[Json]:
    shown = _text_content(message, plan, notes)
    if plan.reasoning_part and message.reasoning:
        parts = [{"type": "text", "text": shown}] if isinstance(shown, str) else shown
        return [{"type": "thinking", "thinking": message.reasoning}, *parts]
    return shown if shown or message.tool_calls or plan.empty_turns else " "


def _text_content(message: Message, plan: Plan, notes: Notes) -> str | list[Json]:
    parts = message.content
    if parts and isinstance(parts, tuple) and message.role in plan.part_roles:
        return [{"type": "text", "text": part} for part in parts]
    text = text_of(message, notes) if parts else ""
    role = message.role if message.role in STANDARD_ROLES else "user"
    return [{"type": "text", "text": text}] if role in plan.wrapped_roles else text


def _call(call: ToolCall, plan: Plan, notes: Notes) -> Json:
    function = {"name": call.name, "arguments": fit_arguments(call, plan, notes)}
    if call.id is None:
        return {"type": "function", "function": function}
    return {"id": call.id, "type": "function", "function": function}
