"""Lets each stage go on from where it stopped in the conversation's previous turn.

A stage reuses a result only if the inputs that gave it are the same, so a wrong guess at the
previous turn costs time and changes nothing. The check is quick because a body's known items are
the previous turn's own objects, and so is all that was made from them. Outside a `Turn`, every
function here simply does the whole work.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

from render_serve.protocol.conversation import InlineImage
from render_serve.render import budget

T = TypeVar("T")
C = TypeVar("C")

Slot: TypeAlias = tuple[object, int]

# A request may run a stage several times, as for control-token text. Later runs are not kept.
_RUNS = 3
# Checkpoints stand this far before the end, since clients edit their last few messages.
_LAGS = (6, 3, 0)
_CHECKPOINTS = 16


class Turn:
    """What the stages kept in the previous turn, which is shared and never changed, and now."""

    def __init__(self, earlier: Mapping[Slot, Any]) -> None:
        self.earlier = earlier
        self.kept: dict[Slot, Any] = {}
        self.held = 0  # Bytes in `kept`, apart from a copy of the messages for each run.
        self.runs = 1
        self._alike: list[tuple[str, str, int]] = []

    def claim(self, stage: object) -> Slot | None:
        for run in range(_RUNS):
            if (stage, run) not in self.kept:
                self.kept[stage, run] = None
                self.runs = max(self.runs, run + 1)
                return stage, run
        return None

    def shared_chars(self, old: str, new: str, known: int = 0) -> int:
        """How many leading characters are equal. Stages ask about the same two prompts."""
        for one, other, count in self._alike:
            if one is old and other is new:
                return count
        size, end = 1024, min(len(old), len(new))
        while known < end and old[known : known + size] == new[known : known + size]:
            known, size = known + size, 2 * size
        while size := size // 2:
            if old[known : known + size] == new[known : known + size]:
                known += size
        self._alike.append((old, new, min(known, end)))
        return min(known, end)


current: ContextVar[Turn | None] = ContextVar("turn", default=None)


def within(turn: Turn | None, work: Callable[[], T]) -> T:
    if turn is None:
        return work()
    token = current.set(turn)
    try:
        return work()
    finally:
        current.reset(token)


def apart(work: Callable[[], T]) -> T:
    """For a probe in mid-request, which must not take the places that the request's stages keep."""
    token = current.set(None)
    try:
        return work()
    finally:
        current.reset(token)


def hold(size: int) -> None:
    """Counts memory that a stage's result takes, if that is kept."""
    if turn := current.get():
        turn.held += size


def unchanged_chars(stage: object, text: str) -> int:
    """How much of `text` begins the one that this stage had in the previous turn."""
    if (turn := current.get()) is None or (slot := turn.claim(stage)) is None:
        return 0
    turn.kept[slot] = text
    return turn.shared_chars(turn.earlier.get(slot, ""), text)


def same(one: Any, other: Any) -> bool:
    """Whether no template can tell them apart: `==` would overlook key order, and 1 for 1.0."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, str | int | InlineImage):
        return bool(one == other)
    try:
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(same, one, other))
        if isinstance(one, dict):
            return list(one) == list(other) and all(map(same, one.items(), other.items()))
    except RecursionError:
        return False
    return isinstance(one, float) and repr(one) == repr(other)


def shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many leading items are the same."""
    for at in itertools.compress(itertools.count(), map(operator.is_not, one, other)):
        if not same(one[at], other[at]):
            return at
    return min(len(one), len(other))


class _Checkpoint(NamedTuple):
    stop: int  # The items before this were worked on,
    made: int  # which gave this many results,
    carry: Any
    spent: int  # and took this much of the request's budget.
    held: int


class _Trail(NamedTuple):
    items: Sequence[Any]
    context: Any
    results: list[Any]
    checkpoints: list[_Checkpoint]


def fold(
    stage: object,
    items: Sequence[Any],
    context: Any,
    carry: C,
    step: Callable[[int, int, C], tuple[list[T], C]],
    *,
    can_cut: Callable[[int], bool] | None = None,
    holds: Callable[[C], bool] | None = None,
) -> tuple[list[T], C]:
    """`step(0, len(items), carry)`, but done in stretches, of which the known ones are skipped.

    `step` gives the results for `items[start:stop]` and a new carry, and changes neither those nor
    the old carry later. It may depend only on `context`, and on what `holds` confirms of a carry.
    `can_cut` says whether a stretch may start at an index.
    """
    turn, count = current.get(), len(items)
    if turn is None or (slot := turn.claim(stage)) is None:
        return step(0, count, carry)
    results: list[T] = []
    checkpoints: list[_Checkpoint] = []
    start, spent, held = 0, budget.spent(), turn.held
    trail: _Trail | None = turn.earlier.get(slot)
    if trail is not None and same(trail.context, context):
        known, checkpoints = shared(trail.items, items), trail.checkpoints[-_CHECKPOINTS:]
        while checkpoints:
            last = checkpoints[-1]
            if (
                last.stop <= known
                and (can_cut is None or last.stop == count or can_cut(last.stop))
                and (not last.spent or last.spent <= budget.left())
                and (holds is None or holds(last.carry))
            ):
                start, results, carry = last.stop, trail.results[: last.made], last.carry
                turn.held += last.held
                if last.spent:
                    budget.spend(last.spent, "the messages")
                break
            checkpoints.pop()
    for lag in _LAGS:
        stop = max(count - lag, min(count - 1, 1))  # Others may share the first message.
        if lag and can_cut is not None and stop > start and not can_cut(stop):
            stop -= 1
            if stop <= start or not can_cut(stop):
                continue
        if stop > start or not (lag or checkpoints):
            made, carry = step(start, stop, carry)
            results += made
            used = budget.spent() - spent, turn.held - held
            checkpoints.append(_Checkpoint(stop, len(results), carry, *used))
            start = stop
    turn.kept[slot] = _Trail(items, context, results, checkpoints)
    return results, carry


def once(
    stage: object, context: Any, work: Callable[[], T], holds: Callable[[T], bool] | None = None
) -> T:
    """`work()`, or what it gave in the previous turn for the same context."""
    if current.get() is None:
        return work()
    nothing: Any = None
    return fold(stage, (), context, nothing, lambda *_: ([], work()), holds=holds)[1]  # type: ignore[no-any-return]
