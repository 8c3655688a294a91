"""The internal form of a reply, as a stream. Every dialect writes its own events from it."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class ContentDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class CallStart:
    """Opens the next tool call and closes the one before it."""

    index: int
    name: str
    id: str | None = None  # Set where the model writes IDs; else the dialect makes one.


@dataclass(slots=True)
class ArgumentsDelta:
    """More JSON text for the open call."""

    index: int
    text: str


ReplyEvent: TypeAlias = ContentDelta | ReasoningDelta | CallStart | ArgumentsDelta
