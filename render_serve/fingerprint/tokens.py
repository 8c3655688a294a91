"""Finds where two lists of token IDs part, and shows the text around that place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

Piece: TypeAlias = Callable[[int], str]  # The text of one ID.

_BEFORE, _AFTER = 8, 4
_LONGEST_PIECE = 40


class Excerpt(NamedTuple):
    ids: tuple[int, ...]
    pieces: tuple[str, ...]
    length: int  # Of the whole prompt.

    def __str__(self) -> str:
        if not self.ids:
            return "(the prompt ends here)"
        return f"{' '.join(repr(piece[:_LONGEST_PIECE]) for piece in self.pieces)}  {[*self.ids]}"


class TokenDifference(NamedTuple):
    """Holds prompt text: log it for a probe, never for a user's request."""

    position: int
    before: str
    ours: Excerpt
    theirs: Excerpt

    def lines(self, names: tuple[str, str]) -> list[str]:
        width = max(map(len, names)) + 1
        place = f"after {self.before!r}" if self.position else "at the start"
        return [
            f"token {self.position}, {place}",
            f"  {names[0] + ':':<{width}} {self.ours}",
            f"  {names[1] + ':':<{width}} {self.theirs}",
        ]


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    unequal = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def shown_ids(ids: Sequence[int], at: int) -> Sequence[int]:
    """The IDs whose text is needed to show a difference at `at`."""
    return ids[max(0, at - _BEFORE) : at + _AFTER]


def first_difference(
    ours: Sequence[int], theirs: Sequence[int], our_piece: Piece, their_piece: Piece | None = None
) -> TokenDifference | None:
    at = shared_prefix(ours, theirs)
    if at == len(ours) == len(theirs):
        return None

    def excerpt(ids: Sequence[int], piece: Piece) -> Excerpt:
        shown = tuple(ids[at : at + _AFTER])
        return Excerpt(shown, tuple(map(piece, shown)), len(ids))

    before = "".join(map(our_piece, ours[max(0, at - _BEFORE) : at]))[-2 * _LONGEST_PIECE :]
    return TokenDifference(
        at, before, excerpt(ours, our_piece), excerpt(theirs, their_piece or our_piece)
    )
