"""Cuts a long stretch of ordinary text where that provably changes no ID.

The expression is reduced to its atoms (the parts that match one character) and to which atom
may be tried straight after which. If no atom that matches the left character leads to one that
matches the right character, then every attempt that reaches the cut fails there, just as it
would at the end of the text. With no anchor or look-behind, the right side cannot tell either.

A cut lies between two characters. It is followed through the pipeline: each step must treat the
two sides apart, until one splits the text there, or until a BPE model that has no token across
it. A step that is not understood allows no cut.
"""

import functools
import re
import unicodedata
from typing import NamedTuple

from tokenizers import Regex
from tokenizers.models import BPE
from tokenizers.normalizers import Replace

from render_serve.render.encoding.stages import Stages, Step
from render_serve.render.patterns import search

_ESCAPE = r"\\(?:[pP]\{\^?\w+\}|x\{\w+\}|x\w\w|u\w{4}|[sSdDwWrntf]|[^\w])"
_CLASS = r"\[\^?(?:\\.|[^\[\]\\]|\[\^?(?:\\.|[^\[\]\\])+\])+\]"
_ATOM = re.compile(rf"{_CLASS}|{_ESCAPE}|[^\\\[\](){{}}|?*+^$]", re.DOTALL)
_GROUP = re.compile(r"\((?:\?(:|i:|!|=)|(?!\?))")
_REPEAT = re.compile(r"[?*+]|\{(\d+)(?:,\d*)?\}")
# None of these composes with the character before it, in any normal form.
_CANDIDATE = re.compile('[a-z0-9а-я\u4e00-\u9fa5][ \n",，。]')
_TRIES = 8
_BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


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


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> SplitPattern | None:
    try:
        return SplitPattern(source)
    except Unsupported:
        return None


class Cutter:
    def __init__(self, stages: Stages, chunk_chars: int) -> None:
        self._stages = stages
        self._chunk_chars = chunk_chars
        self._normalizers = stages.normalizers
        # SentencePiece's Prepend puts back the very space that the cut then leaves out.
        self._skip = 0
        match stages.normalizers:
            case [
                {"type": "Prepend", "prepend": mark},
                {"type": "Replace", "pattern": {"String": " "}, "content": content},
            ] if mark == content:
                self._normalizers, self._skip = stages.normalizers[1:], 1
        self._is_safe = functools.lru_cache(maxsize=8192)(self._prove)

    def cut(self, text: str) -> list[str]:
        """Chunks whose IDs, joined, are the text's. Appending changes only the last of them."""
        chunks: list[str] = []
        start, at, failures = 0, self._chunk_chars, 0
        while (pair := search(_CANDIDATE, text, at, 2)) and (at := pair.end()) < len(text):
            if self._is_safe(pair[0]):
                chunks.append(text[start : at - 1])
                start = at - 1 + self._skip
            elif (failures := failures + 1) % _TRIES:
                continue
            at += self._chunk_chars
        chunks.append(text[start:])
        return chunks

    def _prove(self, pair: str) -> bool:
        if (self._skip or self._stages.first_gap_differs) and pair[1] != " ":
            return False
        for step in self._normalizers:
            if (changed := _normalize(step, pair)) is None:
                return False
            pair = changed
        left, right = pair[0], pair[1]
        for step in self._stages.pre_tokenizers:
            if step["type"] == "Metaspace":
                if right not in (" ", step["replacement"]):
                    return False
                right = step["replacement"]
                splits = True if step["split"] else None
            else:
                splits = _splits(step, left, right)
            if splits is not None:
                return splits
        return right == "▁" and self._no_token_spans(left)

    def _no_token_spans(self, left: str) -> bool:
        model = self._stages.backend.model
        return (
            isinstance(model, BPE)
            and not (model.ignore_merges or model.continuing_subword_prefix)
            and not model.end_of_word_suffix
            and None not in (model.token_to_id(left), model.token_to_id("▁"))
            and left not in self._before_mark
        )

    @functools.cached_property
    def _before_mark(self) -> frozenset[str]:
        vocabulary = self._stages.backend.get_vocab(with_added_tokens=False)
        return frozenset(re.findall("(.)(?=▁)", "\n".join(vocabulary)))


def _normalize(step: Step, pair: str) -> str | None:
    match step:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            return pair if unicodedata.is_normalized(form, pair) else None
        case {"type": "Lowercase"}:
            return pair
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return pair.replace(" ", "▁")
    return None


def _splits(step: Step, left: str, right: str) -> bool | None:
    """True if the step splits at the cut, None if it passes it on unharmed, else False."""
    match step:
        case {"type": "WhitespaceSplit"}:
            return True if right in " \n" else None
        case {"type": "Digits"}:
            return True if left.isdigit() else None
        case {"type": "ByteLevel", "use_regex": True, "add_prefix_space": adds_space}:
            return (right == " " or not adds_space) and bool(_regex(_BYTE_LEVEL, left, right))
        case {"type": "Split", "pattern": {"Regex": source}, "behavior": "Isolated"}:
            return _regex(source, left, right)
        case {"type": "Split", "pattern": {"String": str(text)}, "invert": False}:
            passes = step["behavior"] == "MergedWithPrevious" and len(text) == 1
            return None if passes and text not in (left, right) else False
    return False


def _regex(source: str, left: str, right: str) -> bool | None:
    pattern = _parse(source)
    if pattern is None or not pattern.is_blind(left, right):
        return False
    return True if pattern.starts_match(right) or pattern.starts_match(left) else None
