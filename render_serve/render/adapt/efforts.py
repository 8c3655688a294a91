"""Maps a reasoning effort that a prompt format lacks to one that it has."""

from collections.abc import Callable, Collection

from render_serve.protocol.conversation import Conversation, Notices
from render_serve.render.adapt.samples import ASK
from render_serve.render.templates.template import attempt

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def learn_efforts(write: Callable[[Conversation], str]) -> dict[bool | None, list[str]]:
    """The levels that a template takes, with thinking on, off or not set."""

    def takes(level: str, thinking: bool | None) -> bool:
        chat = Conversation(messages=[ASK], reasoning_effort=level, thinking=thinking)
        return attempt(write, chat) is not None

    return {on: [level for level in LEVELS if takes(level, on)] for on in (True, False, None)}


def fit_effort(effort: str, taken: Collection[str], owner: str, notes: Notices) -> str | None:
    """The nearest of `taken`, the higher of two as near, or None if there is none.

    A name that is no standard level has no neighbours, so it is returned as it is.
    """
    if effort in taken or effort not in LEVELS:
        return effort
    asked = LEVELS.index(effort)
    # Someone who asked for a little thought would rather have more than none at all.
    choices = [at for at, level in enumerate(LEVELS) if at and level in taken]
    nearest = LEVELS[min(reversed(choices), key=lambda at: abs(at - asked))] if choices else None
    used = repr(nearest) if nearest else "its default"
    why = f"{owner} has no reasoning effort {effort!r}, so {used} is used."
    notes.add("reasoning_effort_changed", why, "reasoning_effort")
    return nearest
