"""Finds a request's previous turn among the latest ones, also when the client has rewritten it.

A request is a later turn of another if it has a reply, and what it has before that reply is the
other's messages. Failing that, the two must end alike and share half of their messages.
"""

import datetime
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from render_serve.protocol.conversation import Message
from render_serve.protocol.outline import Hashes, Outline
from render_serve.router.breaks.prints import Print

_TURN_BYTES = 1500  # Its objects, and its entries in the tables.
_REPLIES = 4  # How far back a previous turn may be: another router may have had those since.


@dataclass(slots=True, eq=False)
class Turn:
    scope: bytes  # Stands for the model, the adapter and the salt.
    hashes: Hashes
    print: Print
    date: datetime.date
    count: int = 0  # Its messages, but for a reply that it continues.
    key: int = 0
    anchors: tuple[int, ...] = ()
    has_examples: bool = False  # Other conversations begin with its last reply too.
    worker: str | None = None  # That computed it, once it has.
    as_text: bool = False
    confirmed: int | None = None  # A hash of where it broke and why, if a render bore that out.

    @property
    def size(self) -> int:
        hashes = 2 * len(self.hashes.messages) + len(self.hashes.tools)
        return _TURN_BYTES + len(self.print.blocks) + 8 * hashes


class _Shelf(OrderedDict[int, Turn]):
    size = 0

    def put(self, turn: Turn) -> None:
        self[turn.key] = turn
        self.size += turn.size

    def take(self, key: int) -> Turn:
        turn = self.pop(key)
        self.size -= turn.size
        return turn


class Conversations:
    """Holds at most `max_bytes`. The turns that came first go first."""

    def __init__(self, max_bytes: int) -> None:
        self._latest = _Shelf()
        # A turn that had its successor may have another: a retry, or a branch.
        self._followed = _Shelf()
        self._rooms = (self._latest, max_bytes * 7 // 8), (self._followed, max_bytes // 8)
        self._anchored: dict[int, Turn] = {}

    def previous(self, scope: bytes, outline: Outline) -> Turn | None:
        hashes, messages = outline.hashes, outline.messages
        replies = list(islice(_replies(messages, _asked(messages)), _REPLIES + 1))
        for back, at in enumerate(replies[:_REPLIES]):
            before = replies[back + 1] if back + 1 < len(replies) else None
            for turn in self._like(scope, hashes, at, before):
                if turn.scope == scope and not (back and self._latest.get(turn.key) is not turn):
                    return turn
        return None

    def add(self, turn: Turn, messages: Sequence[Message], previous: Turn | None) -> None:
        turn.count = _asked(messages)
        turn.key = _key(turn.scope, turn.hashes, turn.count)
        if previous is not None and self._latest.get(previous.key) is previous:
            self._followed.put(self._latest.take(previous.key))
        for shelf, _ in self._rooms:
            if turn.key in shelf:
                self._forget(shelf.take(turn.key))
        reply = next(_replies(messages, turn.count), None)
        turn.anchors = _anchors(turn.scope, turn.hashes.gists, turn.count, reply)
        if reply is not None and previous is None:
            turn.has_examples = turn.anchors[-1] in self._anchored
        for anchor in turn.anchors:
            self._anchored[anchor] = turn
        self._latest.put(turn)
        for shelf, room in self._rooms:
            while shelf.size > room:
                self._forget(shelf.take(next(iter(shelf))))

    def answered(self, turn: Turn, gist: int) -> None:
        """For a first turn, which has nothing else to be known by if its one question changes."""
        if self._latest.get(turn.key) is turn:
            turn.anchors += (anchor := hash((turn.scope, "answer", gist)),)
            self._anchored[anchor] = turn

    def _like(self, scope: bytes, hashes: Hashes, at: int, before: int | None) -> Iterator[Turn]:
        """The turns that the reply `at` may answer, the likeliest first."""
        key = _key(scope, hashes, at)
        if turn := self._latest.get(key) or self._followed.get(key):
            yield turn
        answer = hash((scope, "answer", hashes.gists[at]))
        answered = self._anchored.get(answer) if before is None else None
        anchors = _anchors(scope, hashes.gists, at, before)
        found = [self._anchored.get(anchor) for anchor in anchors]
        if before is not None and found[-1] is not None and found[-1].has_examples:
            found.pop()
        if answered and anchors[0] in answered.anchors:  # Many may have asked the same.
            yield answered
        for turn in dict.fromkeys(filter(None, found)):
            ours = set(hashes.gists[:at]) - {0}
            if ours and 2 * len(ours.intersection(turn.hashes.gists)) >= len(ours):
                yield turn
        if answered:
            yield answered

    def _forget(self, turn: Turn) -> None:
        for anchor in turn.anchors:
            if self._anchored.get(anchor) is turn:
                del self._anchored[anchor]


def _asked(messages: Sequence[Message]) -> int:
    count = len(messages)
    while count and messages[count - 1].role == "assistant":
        count -= 1
    return count


def _replies(messages: Sequence[Message], count: int) -> Iterator[int]:
    """Where each run of assistant messages starts, from the last. A greeting answers nothing."""
    for at in range(count - 1, 0, -1):
        if messages[at].role == "assistant" and messages[at - 1].role != "assistant":
            yield at


def _key(scope: bytes, hashes: Hashes, count: int) -> int:
    parts = hashes.messages[:count], hashes.tools, hashes.settings
    return hash((scope, *[array("q", part).tobytes() for part in parts]))


def _anchors(scope: bytes, gists: Sequence[int], count: int, reply: int | None) -> tuple[int, ...]:
    """How the first `count` messages end: by their last reply and last question, and by each."""
    while count and not gists[count - 1]:
        count -= 1
    last = gists[count - 1] if count else 0
    if reply is None:
        return (hash((scope, last)),)
    return hash((scope, gists[reply], last)), hash((scope, last)), hash((scope, gists[reply]))
