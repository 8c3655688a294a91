"""A chat request as a router compares it with the conversation's previous turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from render_serve.protocol.call import Sources
from render_serve.protocol.conversation import Message

BREAK_HEADER = "x-render-cache-break"

# The fields of a `Conversation` that a template may read, beside its messages and tools.
SETTINGS = (
    "chat_template",
    "documents",
    "response_format",
    "reasoning_effort",
    "thinking",
    "chat_template_kwargs",
    "tool_choice",
)


class Hashes(NamedTuple):
    """They hold in one process only."""

    messages: Sequence[int]
    # For each message, only what clients leave as it is. 0 for the system's and the developer's.
    gists: Sequence[int]
    tools: Sequence[int]
    settings: Sequence[int]


class Span(NamedTuple):
    """A `MessageSpan` by its message's index. A template may make several of one message."""

    start: int
    end: int
    message: int
    is_reply: bool


class Outline(NamedTuple):
    hashes: Hashes
    messages: Sequence[Message]
    sources: Sources
    cut_by: str | None  # The field that had the prompt cut to fit, if it was.
    # Renders the prompt again. They are in the order of the tokens, and none if it cannot tell.
    find_spans: Callable[[], Sequence[Span]]
