"""Finds out what a conversation holds, so that later steps can skip what does not apply."""

from collections.abc import Sequence
from dataclasses import replace

from render_serve.protocol.conversation import Conversation, Media, Message
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt.plan import Notes


def survey(conversation: Conversation) -> set[Feature]:
    """Every feature but CONTROL_TEXT."""
    messages = conversation.messages
    if not messages:
        raise RenderError("messages must not be empty", param="messages")
    roles, contents, calls, reasonings, *_ = zip(*messages, strict=False)
    found = {Feature.TEXT, Feature.CHAT}
    if tuple in map(type, contents):
        found.add(Feature.PARTS)
        if Media in [type(part) for parts in contents if type(parts) is tuple for part in parts]:
            found.add(Feature.MEDIA)
    later = set(roles[1:])
    if "developer" in later or roles[0] == "developer":
        found.add(Feature.DEVELOPER)
    if "system" in later:
        found.add(Feature.LATE_SYSTEM)
    if "tool" in later or roles[0] == "tool" or any(calls):
        found.add(Feature.TOOL_HISTORY)
    if any(reasonings):
        found.add(Feature.REASONING)
    if conversation.tools:
        found.add(Feature.TOOLS)
    if conversation.documents:
        found.add(Feature.DOCUMENTS)
    unusual_end = conversation.continue_final_message or conversation.add_generation_prompt is False
    if unusual_end or roles[-1] == "assistant":
        found.add(Feature.PREFILL)
    if conversation.add_special_tokens:
        found.add(Feature.TEMPLATE_KWARGS)
    return found


def without_media(conversation: Conversation, allowed: bool, notes: Notes) -> Conversation:
    media = [part for m in conversation.messages for part in _parts(m) if isinstance(part, Media)]
    kind, param = media[0]
    if not allowed:
        raise RenderError(
            f"{param} holds {kind} input, and only text can be rendered exactly; "
            "--media omit leaves it out",
            param=param,
        )
    more = f" and {len(media) - 1} more" if len(media) > 1 else ""
    notes["media_omitted"] = f"Left out the {kind} at {param}{more}, so the IDs are not exact."
    messages = [
        m._replace(content=tuple(p for p in m.content if isinstance(p, str)))
        if isinstance(m.content, tuple)
        else m
        for m in conversation.messages
    ]
    return replace(conversation, messages=messages)


def _parts(message: Message) -> Sequence[str | Media]:
    return message.content if isinstance(message.content, tuple) else ()
