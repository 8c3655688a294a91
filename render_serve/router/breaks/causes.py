"""Names what made a prompt leave the previous turn's. Paths are those of a chat request."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from render_serve.protocol.outline import SETTINGS, Hashes, Span
from render_serve.router.breaks.prints import Fork


class Blame(NamedTuple):
    place: str
    cause: Literal["client", "template"]


class Changes(NamedTuple):
    """What the client sends otherwise than in the previous turn."""

    messages: Sequence[int]
    tool: Blame | None
    setting: Blame | None

    @staticmethod
    def between(earlier: Hashes, later: Hashes, same_day: bool) -> "Changes":
        tools = _differing(earlier.tools, later.tools)
        setting = None if same_day else Blame("date", "template")
        if settings := _differing(earlier.settings, later.settings):
            setting = Blame(SETTINGS[settings[0]], "client")
        messages = _differing(earlier.messages, later.messages[: len(earlier.messages)])
        return Changes(messages, Blame(f"tools[{tools[0]}]", "client") if tools else None, setting)


def _differing(one: Sequence[int], other: Sequence[int]) -> list[int]:
    if one == other:
        return []
    return [at for at, (ours, theirs) in enumerate(zip_longest(one, other)) if ours != theirs]


def by_position(changes: Changes, fork: Fork, spans: Sequence[Span], count: int) -> Blame:
    """A change counts only where the tokens part, since no template shows every field.

    The previous turn had `count` messages.
    """
    passed = [span for span in spans if span.end < fork.start]
    near = [span for span in spans[len(passed) :] if span.start < fork.end]
    # Past the end of those, the fork may be in the next one's header.
    reached = near if near and near[-1].end >= fork.end else spans[len(passed) :][: len(near) + 1]
    changed = set(changes.messages)
    if shown := [span.message for span in near if span.message in changed]:
        return Blame(f"messages[{shown[0]}]", "client")
    # What templates rewrite is mostly replies, and most write tools and settings before them.
    old = [span for span in spans if span.is_reply and span.message < count]
    is_early, at_reply = not old or old[0].start >= fork.start, any(span in old for span in near)
    if changes.tool and (is_early or not at_reply):
        return changes.tool
    if changes.setting and is_early and not at_reply:
        return changes.setting
    # A message with no text has no span, and lies somewhere between those that have.
    first = passed[-1].message + 1 if passed else 0
    indices = [span.message for span in reached] or [first]
    unshown = set(range(first, max(indices))).difference(span.message for span in spans)
    if hit := changed.intersection([*indices, *unshown]):
        return Blame(f"messages[{min(hit)}]", "client")
    likeliest = [span.message for span in reached if span.is_reply]
    likeliest += [span.message for span in reached if span.end > fork.start]
    return Blame(f"messages[{(likeliest or indices)[0]}]", "template")


def by_order(changes: Changes) -> Blame:
    """Without the messages' places, the change that is likeliest to show is taken."""
    if changes.tool and 0 not in changes.messages[:1]:
        return changes.tool
    if changes.messages:
        return Blame(f"messages[{changes.messages[0]}]", "client")
    return changes.setting or Blame("messages", "template")
