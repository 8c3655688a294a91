"""A message's content as one string."""

from typing import cast

from render_serve.protocol.conversation import Message
from render_serve.render.adapt.plan import Notes


def texts_of(message: Message) -> tuple[str, ...]:
    """Call it only once media is gone."""
    content = message.content
    return (content,) if isinstance(content, str) else cast("tuple[str, ...]", content or ())


def text_of(message: Message, notes: Notes) -> str:
    if isinstance(message.content, str):
        return message.content
    parts = [part for part in texts_of(message) if part]
    if len(parts) > 1:
        notes.setdefault("parts_joined", "Text parts of one message were joined with a newline.")
    return "\n".join(parts)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
