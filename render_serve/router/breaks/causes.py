"""Names what made a prompt leave the previous turn's. Paths are those of a chat request."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from render_serve.protocol.outline import SETTINGS, Hashes
from render_serve.protocol.rendered import MessageSpan
from render_serve.router.breaks.prints import Fork


class Blame(NamedTuple):
    place: str
    cause: Literal["client", "template"]


class Changes(NamedTuple):
    """What the client sends otherwise than in the previous turn."""

    messages: Sequence[int]
    preamble: Blame | None  # A tool or a setting. Templates write them before the first reply.

    @staticmethod
    def between(earlier: Hashes, later: Hashes, same_day: bool) -> "Changes":
        tools, settings = (_differing(earlier[at], later[at]) for at in (2, 3))
        preamble = None if same_day else Blame("date", "template")
        if tools or settings:
            preamble = Blame(f"tools[{tools[0]}]" if tools else SETTINGS[settings[0]], "client")
        shared = later.messages[: len(earlier.messages)]
        return Changes(_differing(earlier.messages, shared), preamble)


def _differing(one: Sequence[int], other: Sequence[int]) -> list[int]:
    if one == other:
        return []
    return [at for at, (ours, theirs) in enumerate(zip_longest(one, other)) if ours != theirs]


def by_position(changes: Changes, fork: Fork, spans: Mapping[int, MessageSpan]) -> Blame:
    """A change counts only where the tokens part: no template shows every field."""
    order = sorted(spans, key=lambda index: spans[index].start)
    passed = sum([spans[index].end < fork.start for index in order])
    # Those that the fork may lie in, or in whose header.
    near = [index for index in order[passed:] if spans[index].start < fork.end]
    reached = near if near and spans[near[-1]].end >= fork.end else order[passed:][: len(near) + 1]
    if shown := [index for index in near if index in changes.messages]:
        return Blame(f"messages[{min(shown)}]", "client")
    replies = [index for index in order if spans[index].role == "assistant"]
    if changes.preamble and not (replies and spans[replies[0]].start < fork.start):
        return changes.preamble
    # A message with no text has no span, and lies somewhere between those that have.
    first = order[passed - 1] + 1 if passed else 0
    last = max(reached, default=first)
    for index in changes.messages:
        if index in reached or (first <= index <= last and index not in spans):
            return Blame(f"messages[{index}]", "client")
    # Templates mostly rewrite replies.
    rewritten = [index for index in reached if spans[index].role == "assistant"]
    rewritten += [index for index in reached if spans[index].end > fork.start]
    return Blame(f"messages[{rewritten[0] if rewritten else last}]", "template")


def by_order(changes: Changes) -> Blame:
    """Without the messages' places, the client's first change is taken to be the cause."""
    if changes.preamble and changes.preamble.cause == "client" and 0 not in changes.messages[:1]:
        return changes.preamble
    if changes.messages:
        return Blame(f"messages[{changes.messages[0]}]", "client")
    return changes.preamble or Blame("messages", "template")
