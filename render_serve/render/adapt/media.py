"""What becomes of media that is not rendered: a placeholder, a gap or a refusal."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from render_serve.protocol.conversation import (
    Conversation,
    Json,
    Media,
    Message,
    Notices,
    Part,
)
from render_serve.protocol.errors import refuse
from render_serve.render import turns

MEDIA_REPLACED = "media_replaced"
_MEDIA_WORDS = frozenset(
    ("vision", "visual", "vit", "image", "img", "audio", "speech", "video", "mm", "multimodal")
)


def reads_only_text(config: Json) -> bool:
    """Whether a model's config.json shows that. Without one, its engine may well read media."""
    words = {word for key in config for word in key.lower().split("_")}
    # A model with a tower for media keeps its language model's settings apart.
    is_composite = any(f"{part}_config" in config for part in ("text", "llm", "thinker"))
    return bool(config) and not is_composite and words.isdisjoint(_MEDIA_WORDS)


def asks_about_media(conversation: Conversation) -> bool:
    """Whether media is the point of a plain question, whose sender can drop it and ask again.

    An agent cannot: it sends a refused message again with every later one. Some also send a
    tool's screenshot as a user's message, right after the result.
    """
    last = conversation.messages[-1]
    after_result = any(message.role == "tool" for message in conversation.messages[-2:])
    return not (conversation.tools or after_result) and last.role == "user" and bool(_media(last))


def with_placeholders(conversation: Conversation, notes: Notices) -> Conversation:
    items = conversation.messages
    found: tuple[Media, ...] = ()
    messages, found = turns.fold("media", items, None, found, partial(_replace, items))
    more = f" and {len(found) - 1} more" if len(found) > 1 else ""
    kind, param = found[0]
    why = f"The model reads only text, so a placeholder stands for the {kind} at {param}{more}."
    notes.add(MEDIA_REPLACED, why, param)
    return replace(conversation, messages=messages)


def without_media(
    conversation: Conversation, allowed: bool, notes: Notices, no_images: str | None
) -> Conversation:
    """`no_images` says why an image is not rendered."""
    media = [part for message in conversation.messages for part in _media(message)]
    kind, param = media[0]
    if not allowed:
        why = (kind == "image" and no_images) or "that cannot be rendered exactly"
        refuse(param, f"holds {kind} input, and {why}; --media omit leaves out all media")
    more = f" and {len(media) - 1} more" if len(media) > 1 else ""
    why = f"Left out the {kind} at {param}{more}, so the IDs are not exact."
    notes.add("media_omitted", why, param)
    return replace(conversation, messages=[*map(text_only, conversation.messages)])


def text_only(message: Message) -> Message:
    if not isinstance(parts := message.content, tuple):
        return message
    return message._replace(content=tuple(part for part in parts if isinstance(part, str)))


def _replace(
    items: Sequence[Message], start: int, stop: int, before: tuple[Media, ...]
) -> tuple[list[Message], tuple[Media, ...]]:
    messages, found = [], list(before)
    for message in items[start:stop]:
        if media := _media(message):
            found += media
            message = message._replace(content=tuple(map(_as_text, message.content or ())))
        messages.append(message)
    return messages, tuple(found)


def _media(message: Message) -> list[Media]:
    parts = message.content if isinstance(message.content, tuple) else ()
    return [Media(part.kind, part.param) for part in parts if not isinstance(part, str)]


def _as_text(part: Part) -> str:
    return part if isinstance(part, str) else f"[{part.kind} not shown: you can read only text]"
