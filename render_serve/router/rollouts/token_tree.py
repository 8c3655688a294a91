"""The sampled sequences, as a forest in which a turn holds only what it added to the one before."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, TypeVar

from render_serve.protocol.rendered import Segment
from render_serve.router.rollouts.transcript import Marks

T = TypeVar("T")

MAX_ALIKE = 1024  # Replies under one key. A look-up compares them all.
_TURN_BYTES = 1536
_MARKS_BYTES = 384
_SEGMENT_BYTES = 1024
_ID_BYTES = 4 + 7 + 1  # Packed, as JSON, and in block hashes.


class Trail(NamedTuple):
    """The marks of the assistant's messages as the tokens hold them, the latest first."""

    marks: Marks
    binds_ids: bool  # The model wrote the call IDs, so results must bear the same.
    earlier: "Trail | None"
    wording: bytes | None = None  # Of a message that was rendered, and not sampled.


@dataclass(slots=True, eq=False, kw_only=True)
class Turn:
    key: bytes  # The chain up to its own message.
    hints: Sequence[bytes]  # Other hashes, by which a miss can be explained.
    parent: "Turn | None"
    segments: Sequence[Segment]  # Those after its parent's. The last one was sampled.
    tokens: bytes  # A digest of all its IDs.
    trail: Trail
    new_marks: int  # How much of the trail is not its parent's.
    open_text: bytes | None  # A digest of its exact text, if the model could go on with it.
    children: int = 0
    claims: int = 0  # Requests that go on from it.
    is_held: bool = False
    most_bytes: int = 0  # With its parents, as if they shared no segment.

    def lineage(self) -> "Iterator[Turn]":
        """Itself, its parent, and so on."""
        turn: Turn | None = self
        while turn is not None:
            yield turn
            turn = turn.parent

    def all_segments(self) -> list[Segment]:
        return [segment for turn in [*self.lineage()][::-1] for segment in turn.segments]

    @property
    def size(self) -> int:
        """Without its segments, which it may share."""
        return _TURN_BYTES + self.new_marks * _MARKS_BYTES + 8 * len(self.segments)


class TokenTree:
    """Only the event loop changes it. Other threads may call `alike` and `has_hint`.

    A turn is dropped only after all that go on from it, so what is counted is what is held.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = self.turns = self.dropped = 0
        self._by_key: dict[bytes, tuple[Turn, ...]] = {}
        self._hints: Counter[bytes] = Counter()
        self._uses: Counter[Segment] = Counter()
        self._leaves: OrderedDict[Turn, None] = OrderedDict()  # The longest unused first.

    def alike(self, key: bytes) -> Sequence[Turn]:
        """The oldest first."""
        return self._by_key.get(key, ())

    def has_hint(self, hint: bytes) -> bool:
        return hint in self._hints

    def touch(self, turn: Turn) -> None:
        if turn in self._leaves:
            self._leaves.move_to_end(turn)

    def add(self, turn: Turn) -> bool:
        """False if it cannot fit even alone. Nothing else then has to go for it."""
        # Its parents may have gone while it was generated.
        missing = [*takewhile(lambda each: not each.is_held, turn.lineage())]
        for each in reversed(missing):
            self._hold(each)
        if turn.most_bytes > self.max_bytes and _size_with_parents(turn) > self.max_bytes:
            for each in missing:
                self._drop(each)
            return False
        while self.bytes > self.max_bytes:
            self._drop(next(iter(self._leaves)))
            self.dropped += 1
        return True

    def _hold(self, turn: Turn) -> None:
        turn.is_held = True
        above = turn.parent.most_bytes if turn.parent else 0
        turn.most_bytes = above + turn.size + sum(map(_size, turn.segments))
        self.turns += 1
        self.bytes += turn.size + sum(_size(s) for s in {*turn.segments} if s not in self._uses)
        self._uses.update(turn.segments)
        self._hints.update(turn.hints)
        self._by_key[turn.key] = (*self.alike(turn.key)[1 - MAX_ALIKE :], turn)
        self._leaves[turn] = None
        if turn.parent is not None:
            turn.parent.children += 1
            self._leaves.pop(turn.parent, None)

    def _drop(self, turn: Turn) -> None:
        turn.is_held = False
        self.turns -= 1
        self.bytes -= turn.size + sum(map(_size, _release(self._uses, turn.segments)))
        _release(self._hints, turn.hints)
        if others := tuple(other for other in self.alike(turn.key) if other is not turn):
            self._by_key[turn.key] = others
        else:
            self._by_key.pop(turn.key, None)
        del self._leaves[turn]
        if (parent := turn.parent) is not None:
            parent.children -= 1
            if not parent.children:  # It is older than the turn that just went.
                self._leaves[parent] = None
                self._leaves.move_to_end(parent, last=False)


def _release(counts: Counter[T], keys: Sequence[T]) -> list[T]:
    """Returns those that nothing holds any more."""
    freed = []
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
            freed.append(key)
    return freed


def _size(segment: Segment) -> int:
    # Not `getsizeof`, which grows once something has asked the text for its UTF-8.
    text = segment.text or ""
    return _SEGMENT_BYTES + len(segment.ids) * _ID_BYTES + len(text) * (1 if text.isascii() else 8)


def _size_with_parents(turn: Turn) -> int:
    return sum(map(_size, {*turn.all_segments()})) + sum(each.size for each in turn.lineage())
