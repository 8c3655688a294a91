"""Fits only the end of a conversation whose beginning was fitted in the previous turn."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from render_serve.protocol.conversation import Message, Notices
from render_serve.render import turns

T = TypeVar("T")
S = TypeVar("S")

_Step: TypeAlias = Callable[[Sequence[Message], S, Notices], list[T]]


def by_stretch(step: _Step[S, T]) -> _Step[S, T]:
    """For a step that, where the assistant starts to speak, need not know what came before."""

    @functools.wraps(step)
    def stepped(messages: Sequence[Message], settings: S, notes: Notices) -> list[T]:
        if turns.current.get() is None:
            return step(messages, settings, notes)

        def stretch(start: int, stop: int, before: Notices) -> tuple[list[T], Notices]:
            found = Notices(before)
            return step(messages[start:stop], settings, found), found

        def opens_turn(at: int) -> bool:
            return messages[at].role == "assistant" != messages[at - 1].role

        made, found = turns.fold(step, messages, settings, Notices(), stretch, can_cut=opens_turn)
        for code, notice in found.items():
            notes.setdefault(code, notice)
        return made

    return stepped
