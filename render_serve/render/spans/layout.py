"""Finds each message, and each of the assistant's replies, in a prompt's text."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Span: TypeAlias = tuple[int, int]


class Reply(NamedTuple):
    """What the model would have sampled in one turn. A template may make several of a message."""

    message: int
    start: int
    end: int  # After its end token, if it has one.
    end_token: str = ""  # Empty if the prompt shows none.
    doubt: str = ""  # Why it may not be what the model sampled after the text before it.


class Layout(NamedTuple):
    """Places are characters of `text`, which holds no `SEAM`."""

    text: str
    bodies: Sequence[Span | None]  # Each message's own text. None where it is not shown.
    replies: Sequence[Reply]  # In the order of the text.
