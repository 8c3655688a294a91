"""Proves, from a pre-tokenizer's regular expression, that it cannot see across a cut.

The expression is reduced to its atoms (the parts that match one character) and to which atom
may be tried straight after which. If no atom that matches the left character leads to one that
matches the right character, then every attempt that reaches the cut fails there, just as it
would at the end of the text. With no anchor or look-behind, the right side cannot tell either.
"""

import functools
import re
from typing import NamedTuple

from tokenizers import Regex
from tokenizers.normalizers import Replace

_ESCAPE = r"\\(?:[pP]\{\^?\w+\}|x\{\w+\}|x\w\w|u\w{4}|[sSdDwWrntf]|[^\w])"
_CLASS = r"\[\^?(?:\\.|[^\[\]\\]|\[\^?(?:\\.|[^\[\]\\])+\])+\]"
_ATOM = re.compile(rf"{_CLASS}|{_ESCAPE}|[^\\\[\](){{}}|?*+^$]", re.DOTALL)
_GROUP = re.compile(r"\((?:\?(:|i:|!|=)|(?!\?))")
_REPEAT = re.compile(r"[?*+]|\{(\d+)(?:,\d*)?\}")


class Unsupported(Exception):
    """The expression uses syntax that the proof does not cover."""


class _Shape(NamedTuple):
    """A subexpression, as sets of atom numbers. `first` and `last` may hold too many."""

    first: frozenset[int] = frozenset()
    last: frozenset[int] = frozenset()
    alone: frozenset[int] = frozenset()  # Atoms that are a whole match, whatever follows.
    may_be_empty: bool = True
    always_matches: bool = True


class SplitPattern:
    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self._atoms: list[tuple[str, bool]] = []
        self._follows: set[tuple[int, int]] = set()
        self._whole = self._choice(ignore_case=False)
        if self._at < len(source) or self._whole.may_be_empty:
            raise Unsupported(source)

    def is_blind(self, left: str, right: str) -> bool:
        """Whether the matches in a text are those in its two halves, cut between these."""
        return not any(
            self._may_match(a, left) and self._may_match(b, right) for a, b in self._follows
        )

    def starts_match(self, character: str) -> bool:
        """Whether a search that arrives at this character is sure to match there."""
        return any(_matches(*self._atoms[atom], character) for atom in self._whole.alone)

    def _may_match(self, atom: int, character: str) -> bool:
        text, ignore_case = self._atoms[atom]
        # Case folding lets one character, such as ß, stand for several atoms.
        folds = ignore_case and not character.isascii() and character.upper() != character.lower()
        return folds or _matches(text, ignore_case, character)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._at):
            self._at = match.end()
        return match

    def _choice(self, ignore_case: bool) -> _Shape:
        shape = self._sequence(ignore_case)
        while self._source.startswith("|", self._at):
            self._at += 1
            other = self._sequence(ignore_case)
            shape = _Shape(
                shape.first | other.first,
                shape.last | other.last,
                shape.alone | other.alone,
                shape.may_be_empty or other.may_be_empty,
                shape.always_matches or other.always_matches,
            )
        return shape

    def _sequence(self, ignore_case: bool) -> _Shape:
        a, none = _Shape(), frozenset[int]()
        while self._source[self._at : self._at + 1] not in ("", "|", ")"):
            b = self._repeated(self._item(ignore_case))
            self._follows.update((x, y) for x in a.last for y in b.first)
            a = _Shape(
                a.first | (b.first if a.may_be_empty else none),
                b.last | (a.last if b.may_be_empty else none),
                (a.alone if b.always_matches else none) | (b.alone if a.always_matches else none),
                a.may_be_empty and b.may_be_empty,
                a.always_matches and b.always_matches,
            )
        return a

    def _repeated(self, shape: _Shape) -> _Shape:
        repeat = self._take(_REPEAT)
        if repeat is None:
            return shape
        if repeat[0] != "?":
            self._follows.update((x, y) for x in shape.last for y in shape.first)
        least = int(repeat[1] or repeat[0] == "+")
        if least == 0:
            return shape._replace(alone=frozenset(), may_be_empty=True, always_matches=True)
        return shape if least == 1 else shape._replace(alone=frozenset())

    def _item(self, ignore_case: bool) -> _Shape:
        if group := self._take(_GROUP):
            shape = self._choice(ignore_case or group[1] == "i:")
            if not self._source.startswith(")", self._at):
                raise Unsupported(self._source)
            self._at += 1
            looks_ahead = group[1] in ("!", "=")
            return _Shape(first=shape.first, always_matches=False) if looks_ahead else shape
        atom = self._take(_ATOM)
        if atom is None:
            raise Unsupported(self._source)
        self._atoms.append((atom[0], ignore_case))
        only = frozenset([len(self._atoms) - 1])
        return _Shape(only, only, only, may_be_empty=False, always_matches=False)


@functools.lru_cache(maxsize=256)
def _remover(atom: str, ignore_case: bool) -> Replace:
    return Replace(Regex(f"(?i:{atom})" if ignore_case else atom), "")


@functools.lru_cache(maxsize=16384)
def _matches(atom: str, ignore_case: bool, character: str) -> bool:
    # Asked of the library's own engine, so that classes such as \p{L} mean what they mean there.
    return not _remover(atom, ignore_case).normalize_str(character)
