"""Carries images through the steps that fit a conversation to its template.

An image travels as a text part, its tag. So it keeps its place in turns that are merged or
rewritten, and only the last step makes it a part that the template knows. A template writes the
same placeholder for every image, so no step may change their order.
"""

import re
import secrets
from collections.abc import Sequence

from render_serve.protocol.conversation import Json, Message, Notices
from render_serve.render import turns
from render_serve.render.adapt.stretches import by_stretch
from render_serve.render.adapt.traits import (
    INSTRUCTION_ROLES,
    STANDARD_ROLES,
    TemplateTraits,
    texts_of,
)

IMAGE_MOVED = "image_moved"
TAG_EDGE = "\0"  # Text that lacks it holds no tag, and one character is quick to find.
_STEM = f"{TAG_EDGE}{secrets.token_hex(16)}"  # Random, so that no text holds it.
_TAG = re.compile(rf"({_STEM}\d+x\d+\0)")


def image_tag(width: int, height: int) -> str:
    return f"{_STEM}{width}x{height}\0"


def is_image(part: object) -> bool:
    """For a part as it was sent."""
    return isinstance(part, str) and part.startswith(_STEM)


def image_sizes(messages: Sequence[Message]) -> list[tuple[int, int]]:
    """The width and the height of each image, in order."""

    def step(start: int, stop: int, _: None) -> tuple[list[tuple[int, int]], None]:
        contents = (m.content for m in messages[start:stop] if type(m.content) is tuple)
        tags = (str(part) for parts in contents for part in parts if is_image(part))
        sides = (tag[len(_STEM) : -1].split("x") for tag in tags)
        return [(int(width), int(height)) for width, height in sides], None

    return turns.fold(image_sizes, messages, None, None, step)[0]


def image_parts(message: Message) -> list[Json] | None:
    """The content as a template reads it, if it has an image."""
    texts = texts_of(message)
    if TAG_EDGE not in (whole := "".join(texts)) or _STEM not in whole:
        return None
    pieces = (p for text in texts for p in (filter(None, _TAG.split(text)) if text else [text]))
    return [{"type": "image"} if is_image(p) else {"type": "text", "text": p} for p in pieces]


@by_stretch
def move_images(
    messages: Sequence[Message], traits: TemplateTraits, notes: Notices
) -> list[Message]:
    """Those of a role in which the template shows none get a user's turn of their own."""
    fitted: list[Message] = []
    waiting: list[str] = []
    for at, message in enumerate(messages):
        role = message.role if message.role in STANDARD_ROLES else "user"
        parts = texts_of(message)
        if (waiting or role not in traits.image_roles) and any(map(is_image, parts)):
            why = f"The template shows no image in a {role} turn, so it moved to a user turn."
            notes.add(IMAGE_MOVED, why)
            waiting += filter(is_image, parts)
            message = message._replace(content=tuple(p for p in parts if not is_image(p)) or "")
        fitted.append(message)
        following = messages[at + 1].role if at + 1 < len(messages) else None
        # Results stay with their calls, and instructions with each other.
        stays = following == "tool" or {role, following} <= {*INSTRUCTION_ROLES}
        if waiting and not stays:
            fitted.append(Message("user", tuple(waiting)))
            waiting = []
    return fitted
