"""Reads a conversation before it is rendered: which features it has, and which settings."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

from render_serve.protocol.conversation import (
    Conversation,
    InlineImage,
    Json,
    Media,
    Message,
    Notices,
)
from render_serve.protocol.errors import RenderError, refuse
from render_serve.protocol.rendered import Feature
from render_serve.render import turns

_CHAT: Set[Feature] = frozenset({Feature.TEXT, Feature.CHAT})
THINKING = ("enable_thinking", "thinking")

# Fields of the request that transformers' users are used to giving as kwargs, and their types.
_FIELDS = {
    "tools": list,
    "documents": list,
    "chat_template": str,
    "reasoning_effort": str,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
}


def survey(conversation: Conversation) -> set[Feature]:
    """Every feature but CONTROL_TEXT."""
    messages = conversation.messages
    if not messages:
        refuse("messages", "must not be empty")
    found = {*turns.fold("survey", messages, None, _CHAT, partial(_survey_messages, messages))[1]}
    if conversation.tools:
        found.add(Feature.TOOLS)
    if conversation.documents:
        found.add(Feature.DOCUMENTS)
    if not conversation.opens_reply or messages[-1].role == "assistant":
        found.add(Feature.PREFILL)
    if conversation.add_special_tokens:
        found.add(Feature.TEMPLATE_KWARGS)
    return found


def _survey_messages(
    messages: Sequence[Message], start: int, stop: int, before: Set[Feature]
) -> tuple[list[None], Set[Feature]]:
    roles, contents, calls, reasonings, *_ = zip(*messages[start:stop], strict=False)
    found = {*before}
    if tuple in map(type, contents):
        found.add(Feature.PARTS)
        kinds = {type(part) for parts in contents if type(parts) is tuple for part in parts}
        if Media in kinds or InlineImage in kinds:
            found.add(Feature.MEDIA)
    if "developer" in roles:
        found.add(Feature.DEVELOPER)
    if "system" in roles[start == 0 :]:
        found.add(Feature.LATE_SYSTEM)
    if "tool" in roles or any(calls):
        found.add(Feature.TOOL_HISTORY)
    if any(reasonings):
        found.add(Feature.REASONING)
    return [], found


def has_settings(conversation: Conversation) -> bool:
    return bool(
        conversation.chat_template_kwargs
        or conversation.chat_template
        or conversation.reasoning_effort
        or conversation.thinking is not None
    )


def resolve(
    conversation: Conversation, defaults: Mapping[str, Any], notes: Notices
) -> Conversation:
    """Merges in the server's kwargs, and moves those that are fields to their fields."""
    own = conversation.chat_template_kwargs
    if "messages" in own:
        refuse("chat_template_kwargs.messages", "cannot replace the request's messages")
    kwargs = {**defaults, **own}
    fields: Json = {}
    for name, kind in _FIELDS.items():
        value = kwargs.get(name)
        if value is None or (name == "reasoning_effort" and type(value) is not str):
            continue
        items = value if isinstance(value, list) else ()
        if not isinstance(value, kind) or any(type(item) is not dict for item in items):
            refuse(
                f"chat_template_kwargs.{name}", f"must be what the request's own {name} would be"
            )
        del kwargs[name]
        sent = getattr(conversation, name)
        if not sent and (name != "add_generation_prompt" or sent is None):
            fields[name] = value
        elif name in own and sent != value:
            param = f"chat_template_kwargs.{name}"
            notes.add("kwarg_overridden", f"{name} overrides {param}.", param)
    thinking = _thinking(conversation, defaults)
    kwargs = {k: v for k, v in kwargs.items() if not (k in THINKING and type(v) is bool)}
    return replace(conversation, **fields, thinking=thinking, chat_template_kwargs=kwargs)


def _thinking(conversation: Conversation, defaults: Mapping[str, Any]) -> bool | None:
    own = conversation.chat_template_kwargs
    said = {f"chat_template_kwargs.{k}": own[k] for k in THINKING if type(own.get(k)) is bool}
    if conversation.thinking is not None:
        said["thinking"] = conversation.thinking
    effort = conversation.reasoning_effort
    if effort == "none":
        said["reasoning_effort"] = False
    if len(set(said.values())) > 1:
        on, off = (next(k for k, v in said.items() if v is wanted) for wanted in (True, False))
        raise RenderError(f"{on} turns thinking on, but {off} turns it off", param=off)
    if said:
        return bool(next(iter(said.values())))
    if effort:
        return True
    return next((defaults[k] for k in THINKING if type(defaults.get(k)) is bool), None)


def note_unread(request: Conversation, read: Set[str], notes: Notices) -> None:
    """Names the settings of `request`, as it was sent, that the template never reads."""
    toggles = not read.isdisjoint(THINKING)
    unread = [
        f"chat_template_kwargs.{name}"
        for name in request.chat_template_kwargs
        if name not in read
        and (name not in _FIELDS or name == "reasoning_effort")
        and not (name in THINKING and toggles)
    ]
    effort = request.reasoning_effort
    if effort and "reasoning_effort" not in read and not (toggles and effort == "none"):
        unread.append("reasoning_effort")
    if request.thinking is not None and not toggles:
        unread.append("thinking")
    if unread:
        notes.add(
            "setting_unused", f"The template never reads {', '.join(unread[:20])}.", unread[0]
        )


def template_variables(conversation: Conversation) -> Json:
    """Everything but the messages and the tools, for a conversation that has been resolved."""
    variables: Json = {}
    if conversation.thinking is not None:
        variables = dict.fromkeys(THINKING, conversation.thinking)
    if conversation.reasoning_effort:
        variables["reasoning_effort"] = conversation.reasoning_effort
    if conversation.tool_choice.mode in ("none", "required"):
        variables["tool_choice"] = conversation.tool_choice.mode
    return {**variables, **conversation.chat_template_kwargs}
