"""The internal form of a reply, as a stream. Every dialect writes its own events from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import FinishReason, PositionLogprobs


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


def add_events(events: list[ReplyEvent], more: Sequence[ReplyEvent]) -> None:
    """Text of the last event's kind joins that event."""
    for event in more:
        if events and not isinstance(event, CallStart) and type(events[-1]) is type(event):
            events[-1].text += event.text
        else:
            events.append(event)


@dataclass(slots=True)
class Step:
    """What one sequence added to the reply: one delta's worth, or all of them joined."""

    index: int  # Of the choice.
    events: list[ReplyEvent]
    token_ids: Sequence[int]
    logprobs: Sequence[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The caller's stop token or stop string.
    prompt_logprobs: Sequence[PositionLogprobs | None] | None = None
    warnings: Sequence[Notice] = ()  # What the parser mended or gave up. In the last step only.


@dataclass(slots=True)
class Usage:
    """Running totals over all sequences of a call. A prompt counts once, whatever `n` is."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None  # None until an engine reports it.
    reasoning_tokens: int = 0
