"""Finds a request's previous turn among the latest ones, also when the client has rewritten it.

A request is a later turn of another if it has a reply, and what it has before that reply is the
other's messages. Failing that, the two must share a third of their messages, and an anchor: all
that was said, or one message at the end that no other conversation has there.
"""

import datetime
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from render_serve.protocol.conversation import Message
from render_serve.protocol.outline import Hashes, Outline
from render_serve.router.breaks.prints import Print

_TURN_BYTES = 1500  # Its objects, and its entries in the tables.
_REPLIES = 4  # How far back a previous turn may be: another router may have had those since.


class Anchors(NamedTuple):
    """What a turn is known by, the surest first. None of them covers a system message."""

    history: int
    question: int  # Its last message,
    reply: int | None  # and the last reply before that.
    answer: int | None = None  # The reply that it got.


@dataclass(slots=True, eq=False)
class Turn:
    scope: bytes  # Stands for the model, the adapter and the salt.
    hashes: Hashes
    print: Print
    date: datetime.date
    count: int  # Its messages, but for a reply that it continues.
    key: int
    anchors: Anchors
    worker: str | None = None  # That computed it, once it has.
    as_text: bool = False
    confirmed: int | None = None  # A hash of where it broke and why, if a render bore that out.

    @staticmethod
    def of(scope: bytes, outline: Outline, own: Print, date: datetime.date) -> "Turn":
        hashes, count = outline.hashes, _asked(outline.messages)
        anchors = _anchors(scope, hashes.gists, count, next(_replies(outline.messages), None))
        return Turn(scope, hashes, own, date, count, _key(scope, hashes, count), anchors)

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
        self._anchored: dict[int | None, Turn] = {}
        # Anchors of several histories, such as a greeting, "OK" or an example's label.
        self._common: set[int | None] = set()

    def previous(self, scope: bytes, outline: Outline) -> Turn | None:
        replies = list(islice(_replies(outline.messages), _REPLIES + 1))
        for back, (at, before) in enumerate(islice(pairwise([*replies, None]), _REPLIES)):
            assert at is not None
            for turn in self._like(scope, outline.hashes, at, before):
                if turn.scope == scope and not (back and self._latest.get(turn.key) is not turn):
                    return turn
        return None

    def add(self, turn: Turn, previous: Turn | None) -> None:
        if previous is not None and self._latest.get(previous.key) is previous:
            self._followed.put(self._latest.take(previous.key))
        for anchor in turn.anchors:
            self._anchor(anchor, turn)
        for shelf, _ in self._rooms:
            if turn.key in shelf:
                self._forget(shelf.take(turn.key))
        self._latest.put(turn)
        for shelf, room in self._rooms:
            while shelf.size > room:
                self._forget(shelf.take(next(iter(shelf))))

    def needs_answer(self, turn: Turn) -> bool:
        """Whether it has nothing else to be known by, if its question changes."""
        reply = turn.anchors.reply
        return self._latest.get(turn.key) is turn and (reply is None or reply in self._common)

    def answered(self, turn: Turn, gist: int) -> None:
        """Only if it `needs_answer`."""
        turn.anchors = turn.anchors._replace(answer=_answer(turn.scope, gist))
        self._anchor(turn.anchors.answer, turn)

    def _like(self, scope: bytes, hashes: Hashes, at: int, before: int | None) -> Iterator[Turn]:
        """The turns that the reply `at` may answer, the likeliest first."""
        key, gists = _key(scope, hashes, at), hashes.gists
        if turn := self._latest.get(key) or self._followed.get(key):
            yield turn
        anchors = _anchors(scope, gists, at, before)._replace(answer=_answer(scope, gists[at]))
        found = (self._anchored.get(anchor) for anchor in anchors if anchor not in self._common)
        ours, likeness = set(gists[:at]) - {0}, {}
        for turn in dict.fromkeys(filter(None, found)):
            theirs = turn.hashes.gists[: turn.count]
            is_answer = turn.anchors.answer == anchors.answer  # It counts as a shared message.
            shared = len(ours.intersection(theirs)) + is_answer
            # One that has this exchange already is a sibling, with the same examples.
            is_sibling = turn.anchors.history != anchors.history and (
                (gists[at - 1], gists[at]) in pairwise(theirs)
            )
            if shared and 3 * shared >= len(ours) + is_answer and not is_sibling:
                likeness[turn] = shared
        yield from sorted(likeness, key=likeness.__getitem__, reverse=True)

    def _anchor(self, anchor: int | None, turn: Turn) -> None:
        if anchor is None:
            return
        if self._anchored.get(anchor, turn).anchors.history != turn.anchors.history:
            self._common.add(anchor)
        self._anchored[anchor] = turn

    def _forget(self, turn: Turn) -> None:
        for anchor in turn.anchors:
            if self._anchored.get(anchor) is turn:
                del self._anchored[anchor]
                self._common.discard(anchor)


def _asked(messages: Sequence[Message]) -> int:
    count = len(messages)
    while count and messages[count - 1].role == "assistant":
        count -= 1
    return count


def _replies(messages: Sequence[Message]) -> Iterator[int]:
    """Where each run of assistant messages starts, from the last that a question follows."""
    for at in range(_asked(messages) - 1, 0, -1):
        if messages[at].role == "assistant" and messages[at - 1].role != "assistant":
            yield at


def _key(scope: bytes, hashes: Hashes, count: int) -> int:
    parts = hashes.messages[:count], hashes.tools, hashes.settings
    return hash((scope, *[array("q", part).tobytes() for part in parts]))


def _anchors(scope: bytes, gists: Sequence[int], count: int, reply: int | None) -> Anchors:
    """Of the first `count` messages."""
    said = tuple(filter(None, gists[:count]))
    last_reply = None if reply is None else hash((scope, gists[reply]))
    return Anchors(hash((scope, said)), hash((scope, "question", said[-1:])), last_reply)


def _answer(scope: bytes, gist: int) -> int:
    return hash((scope, "answer", gist))
