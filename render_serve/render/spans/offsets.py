"""Places in a prompt's text to places among its token IDs.

The IDs are spelled out and laid beside the text, so it does not matter how they came about: from a
cache, around escaped text, or from a model's sampling. Usually the two are equal. Where the
tokenizer added a space, dropped some or normalised a letter, they are aligned at what they share.

Both are held as UTF-8 in a Latin-1 string, since a token may be a part of a character.
"""

import bisect
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget, deadline, patterns
from render_serve.render.encoding.added_tokens import SPACES
from render_serve.render.encoding.byte_level import BYTE_OF_CHAR
from render_serve.render.loading.tokenizer import ModelTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FROM_BYTE_LEVEL = {ord(char): byte for char, byte in BYTE_OF_CHAR.items()}
_UNKNOWN = "\xff"  # For an ID that has no token. No UTF-8 holds it.
_WORD_CHARS = 16
# What to align at, in turn: line ends, punctuation, words. Tokenizers add and drop spaces.
_LANDMARKS = tuple(map(re.compile, ("\n", r"[!-/:-@\[-`{-~]", f"[0-9A-Za-z]{{1,{_WORD_CHARS}}}")))
_BYTES_PER_ALIGNED_BYTE = 128  # The matches, if each byte is one.
_BYTES_PER_TOKEN = 80
_BYTES_PER_PLACE = 320
_SECONDS_PER_TOKEN = 2e-7


class Cut(NamedTuple):
    """A place among tokens. The tokens `[before:after]`, usually none, lie across it."""

    before: int
    after: int


class _Stretch(NamedTuple):
    """A part of the text, and the part of the spelling that stands for it."""

    start: int
    end: int
    spelled_start: int
    spelled_end: int


def _as_bytes(text: str) -> str:
    return text if text.isascii() else text.encode(errors="surrogatepass").decode("latin-1")


class Spellings(dict[int, str]):
    """What each ID stands for. Filled as IDs are met, so the vocabulary bounds it."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token_id: int) -> str:
        tokenizer = self.tokenizer
        token = tokenizer.id_to_token(token_id) if token_id < tokenizer.vocab_size else None
        if token is None:
            return _UNKNOWN
        normalizer = tokenizer.backend and tokenizer.backend.normalizer
        if (added := tokenizer.added_tokens.get(token_id)) and added.normalized and normalizer:
            spelling = _as_bytes(normalizer.normalize_str(added.content).replace("▁", " "))
        elif added:
            spelling = _as_bytes(added.content)
        elif isinstance(token, bytes):  # Python code around tiktoken may keep its tokens so.
            spelling = token.decode("latin-1")
        elif self._byte_level and all(char in BYTE_OF_CHAR for char in token):
            spelling = token.translate(_FROM_BYTE_LEVEL)
        elif byte := _BYTE_TOKEN.fullmatch(token):
            spelling = chr(int(byte[1], 16))
        else:
            spelling = _as_bytes(token.replace("▁", " "))
        self[token_id] = spelling
        return spelling

    @functools.cached_property
    def _byte_level(self) -> bool:
        space = self.tokenizer.token_to_id("Ġ")
        return space is not None and self.tokenizer.decode([space]) == " "

    @functools.cached_property
    def frame(self) -> tuple[int, int]:
        """How many IDs `add_special_tokens` puts before a text, and after it."""
        encode = self.tokenizer.pipeline.encode
        bare, framed = (list(encode("a", add_special_tokens=add).ids) for add in (False, True))
        before = framed.index(bare[0]) if bare else 0
        return before, len(framed) - len(bare) - before

    @functools.cached_property
    def markers(self) -> tuple[re.Pattern[str], int]:
        """A pattern for the added tokens, and the length of the longest."""
        added = self.tokenizer.added_tokens.values()
        texts = [_as_bytes(token.content) for token in added if token.content.strip()]
        return patterns.any_of(texts), max(map(len, texts), default=0)

    @functools.cached_property
    def strips(self) -> bool:
        return any(token.lstrip or token.rstrip for token in self.tokenizer.added_tokens.values())


class Offsets:
    """For one prompt. The first `kept` IDs were given, and `text` begins with their decoding.

    `frame` counts the IDs that `add_special_tokens` put before and after those of the text.
    """

    def __init__(
        self,
        text: str,
        ids: TokenIds,
        spellings: Spellings,
        kept: int = 0,
        frame: tuple[int, int] = (0, 0),
    ) -> None:
        size = len(ids) * _BYTES_PER_TOKEN + 3 * budget.utf8_size(text)
        budget.require(size, "the places of the prompt's tokens", "messages")
        is_hosted = spellings.tokenizer.backend is None  # A new ID waits for another process.
        deadline.expect(np.inf if is_hosted else len(ids) * _SECONDS_PER_TOKEN)
        self._chars, self._text = text, _as_bytes(text)
        self._spellings, self._kept, self._skipped = spellings, kept, frame[0]
        self._ids = ids[frame[0] : len(ids) - frame[1]]
        pieces = list(map(spellings.__getitem__, self._ids.tolist()))
        self._spelled = "".join(pieces)
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        self._ends = np.cumsum(lengths)
        self._starts = self._ends - lengths

    def cuts(self, places: Iterable[int], *, spaces_count: bool = False) -> dict[int, Cut]:
        """By each place, which counts characters.

        An added token may swallow the spaces beside it. They are a part of it only with
        `spaces_count`, as in the offsets that `tokenizers` gives.
        """
        chars = sorted(set(places))
        budget.require(len(chars) * _BYTES_PER_PLACE, "the places of the messages", "messages")
        at = chars
        if len(self._text) != len(self._chars):
            stretches = itertools.pairwise([0, *chars])
            at = list(itertools.accumulate(len(_as_bytes(self._chars[a:b])) for a, b in stretches))
        if self._text == self._spelled and not (spaces_count and self._spellings.strips):
            low = high = at
        else:
            found = dict(self._between_markers(at, spaces_count))
            low, high = ([found[place][side] for place in at] for side in (0, 1))
        before = self._ends.searchsorted(low, "right") + self._skipped
        after = self._starts.searchsorted(high, "left") + self._skipped
        return dict(zip(chars, map(Cut, before.tolist(), after.tolist()), strict=True))

    def _between_markers(
        self, places: list[int], spaces_count: bool
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each place, with the first and the last place in the spelling that it may be."""
        whole = _Stretch(0, len(self._text), 0, len(self._spelled))
        gaps = self._gaps(whole, *self._spellings.markers)
        for gap, inside in _grouped(gaps, places):
            bare = self._without_swallowed(gap) if self._spellings.strips else gap
            first, last = gap.spelled_start, gap.spelled_end
            for place in inside:
                if place < gap.start:  # Within the marker before it.
                    yield place, (first - gap.start + place,) * 2
                elif place < bare.start:
                    yield place, (first - spaces_count, first)
                elif place > bare.end:
                    yield place, (last, last + spaces_count)
            rest = [place for place in inside if bare.start <= place <= bare.end]
            yield from self._aligned(bare, rest, _LANDMARKS)

    def _aligned(
        self, stretch: _Stretch, places: list[int], landmarks: Sequence[re.Pattern[str]]
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        if not places:
            return
        start, end, first, last = stretch
        text, spelled = self._text[start:end], self._spelled[first:last]
        if _spaces(spelled) == _spaces(text) + 1:  # The tokenizer's own goes with what follows.
            yield from ((place, (first, first)) for place in places if place == start)
            places, first, spelled = [p for p in places if p > start], first + 1, spelled[1:]
        tail = len(text) if spelled.endswith(text) else _shared(text[::-1], spelled[::-1])
        head = _shared(text[: len(text) - tail], spelled[: len(spelled) - tail])
        middle = _Stretch(start + head, end - tail, first + head, last - tail)
        inner = []
        for place in places:
            if place <= middle.start:
                yield place, (first + place - start,) * 2
            elif place >= middle.end:
                yield place, (last - end + place,) * 2
            else:
                inner.append(place)
        if not (inner and landmarks):
            yield from ((place, (middle.spelled_start, middle.spelled_end)) for place in inner)
            return
        size = (middle.end - middle.start) * _BYTES_PER_ALIGNED_BYTE
        budget.require(size, "a long text that the tokenizer rewrites", "messages")
        gaps = self._gaps(middle, landmarks[0], _WORD_CHARS)
        for gap, inside in _grouped(gaps, inner):
            shift = gap.spelled_start - gap.start
            yield from ((place, (place + shift,) * 2) for place in inside if place < gap.start)
            yield from self._aligned(gap, [p for p in inside if p >= gap.start], landmarks[1:])

    def _gaps(self, stretch: _Stretch, pattern: re.Pattern[str], longest: int) -> list[_Stretch]:
        """What lies around the matches that both sides have, equally often and in one order."""
        start, end, first, last = stretch
        sides = self._text[start:end], self._spelled[first:last]
        ours, theirs = (list(patterns.matches(pattern, side, longest)) for side in sides)
        if (one := [m[0] for m in ours]) != (other := [m[0] for m in theirs]):
            shared = {word for word, _ in Counter(one).items() & Counter(other).items()}
            ours, theirs = ([m for m in side if m[0] in shared] for side in (ours, theirs))
            if [m[0] for m in ours] != [m[0] for m in theirs]:
                return [stretch]
        gaps, done, spelled_done = [], start, first
        for match, twin in zip(ours, theirs, strict=True):
            gaps.append(_Stretch(done, start + match.start(), spelled_done, first + twin.start()))
            done, spelled_done = start + match.end(), first + twin.end()
        return [*gaps, _Stretch(done, end, spelled_done, last)]

    def _without_swallowed(self, gap: _Stretch) -> _Stretch:
        start, end, first, last = gap
        before = int(self._ends.searchsorted(first))
        after = int(self._starts.searchsorted(last, "right")) - 1
        if after < self._kept:  # This text was decoded, so no space is missing from the IDs.
            return gap
        text = self._text[start:end].encode("latin-1").decode(errors="surrogatepass")
        if first and (token := self._added(before)) and token.rstrip:
            text = text.lstrip(SPACES)
            start = end - len(_as_bytes(text))
        if last < len(self._spelled) and (token := self._added(after)) and token.lstrip:
            end = start + len(_as_bytes(text.rstrip(SPACES)))
        return _Stretch(start, end, first, last)

    def _added(self, at: int) -> AddedToken | None:
        return self._spellings.tokenizer.added_tokens.get(int(self._ids[at]))


def _grouped(gaps: list[_Stretch], places: list[int]) -> Iterator[tuple[_Stretch, list[int]]]:
    """Each place goes with the first gap that does not end before it."""
    ends = [gap.end for gap in gaps]
    for at, group in itertools.groupby(places, functools.partial(bisect.bisect_left, ends)):
        deadline.expect(0)
        yield gaps[at], list(group)


def _spaces(text: str) -> int:
    """How many it begins with."""
    return len(text) - len(text.lstrip(" "))


def _shared(one: str, other: str) -> int:
    """How many leading bytes are equal."""
    if not (size := min(len(one), len(other))):
        return 0
    ours, theirs = (np.frombuffer(text.encode("latin-1"), np.uint8, size) for text in (one, other))
    differs = ours != theirs
    return int(differs.argmax()) if differs.any() else size
