"""The encoder that does the work for each piece of text only once."""

import bisect
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from render_serve.protocol.rendered import Segment
from render_serve.render import deadline, turns
from render_serve.render.beginnings import Beginnings, Place
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.caches import PieceCache, Prefix
from render_serve.render.encoding.cuts import Cutter
from render_serve.render.encoding.fast import FastPieces
from render_serve.render.encoding.stages import Encoded, Ranges, Stages, clip, overlaps, pack

CHUNK_CHARS = 2048
# Results are converted while the GIL is held, so one call to a library gets only this many pieces.
_BATCH = 128
_BATCH_CHARS = 1 << 18
_CUTTING_SECONDS_PER_CHAR = 3e-9
_SECONDS_PER_RANGE = 2e-5
_pack_one = struct.Struct("=I").pack

# Of `--cache-size`, for known beginnings. They may fill 3/4 of it: the rest is holes in the heap.
_BEGINNINGS_SHARE = 1 / 2
_PROBES = 4  # Known beginnings that are compared with one text.

# A text's gaps, where each one stops, and the packed tokens between them.
_Split: TypeAlias = tuple[list[str], list[int], list[bytes]]


def _touched(starts: list[int], stops: list[int], ranges: Ranges) -> set[int]:
    """The indexes of those sorted, disjoint spans that overlap one of the ranges."""
    return {
        at
        for start, stop in ranges
        for at in range(bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop))
    }


def _segment(packed: bytes, text: str | None = None) -> Segment:
    return Segment(np.frombuffer(packed, np.uint32), text)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(texts), _BATCH):
        batch = texts[start : start + _BATCH]
        yield from ([text] for text in batch) if sum(map(len, batch)) > _BATCH_CHARS else [batch]


class _Scope(NamedTuple):
    salt: str | None
    first: bool  # The piece starts the text, and the tokenizer treats such a piece differently.


class _Tally:
    cached_bytes = 0


class TunedEncoder:
    """Cuts text as the tokenizer would, and keeps the pieces' IDs. See `Encoder`."""

    def __init__(
        self,
        stages: Stages,
        cache_bytes: int,
        fast: FastPieces | None,
        chunk_chars: int = CHUNK_CHARS,
    ) -> None:
        self.fast = fast
        self._stages = stages
        self._cache = PieceCache(int(cache_bytes * (1 - _BEGINNINGS_SHARE)))
        self.beginnings = Beginnings(int(cache_bytes * _BEGINNINGS_SHARE * 3 / 4), chunk_chars)
        self._worthwhile = 4 * chunk_chars
        # The end of a prompt may be written differently once it is history.
        self._unsettled = chunk_chars // 8
        self._cutter = Cutter(stages, chunk_chars)
        self._long = 2 * chunk_chars
        rules = stages.raw_tokens.rules
        self._packed = {text: _pack_one(rule.token_id) for text, rule in rules.items()}
        # A known prefix is cut before a token, and reaches this far past the cut. So no text that
        # follows can change an earlier token.
        self._margin = stages.raw_tokens.longest + 1
        self._has_flags = any(r.lstrip or r.rstrip or r.single_word for r in rules.values())
        self._added_ids = np.array(list(stages.backend.get_added_tokens_decoder()), np.uint32)
        self._frames = [
            [i if i is None else _segment(_pack_one(i)) for i in stages.frame(add)]
            for add in (False, True)
        ]

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        literal: Sequence[tuple[int, int]] = (),
        cache_salt: str | None = None,
    ) -> Encoded:
        deadline.expect(len(text) * _CUTTING_SECONDS_PER_CHAR + len(literal) * _SECONDS_PER_RANGE)
        tally = _Tally()
        segments = self._segments(text, literal, cache_salt, tally)
        if len(frame := self._frames[add_special_tokens]) > 1:
            segments = [s for part in frame for s in (segments if part is None else [part])]
        ids = segments[0].ids if len(segments) == 1 else np.concatenate([s.ids for s in segments])
        return Encoded(ids, tally.cached_bytes // 4, segments)

    def _segments(
        self, text: str, literal: Ranges, salt: str | None, tally: _Tally
    ) -> list[Segment]:
        """A known beginning is not even cut into pieces."""
        if len(text) <= self._worthwhile:
            parts = self._parts(self._split(text, literal), literal, salt, tally)
            return [_segment(b"".join(parts), text)]
        if (turn := turns.current.get()) and (slot := turn.claim("segments")):
            old, known = turn.earlier.get(slot) or ("", None)
            known = known and known.before(turn.shared_chars(old, text), text, literal)
            prefix, last = self._extend(known, text, literal, salt, tally)
            turn.kept[slot] = text, prefix
            turn.held += prefix.size if prefix else 0
        else:
            place, known = self._find(text, literal, salt)
            prefix, last = self._extend(known, text, literal, salt, tally)
            if prefix and prefix is not known and (known or self.beginnings.admits()):
                new_place = self.beginnings.place(salt, text, prefix.chars)
                self.beginnings.put(new_place, prefix, prefix.size, place)
        return [*prefix.segments, last] if prefix else [last]

    def _find(
        self, text: str, literal: Ranges, salt: str | None
    ) -> tuple[Place, Prefix] | tuple[None, None]:
        found = itertools.islice(self.beginnings.find(salt, text), _PROBES)
        return next((each for each in found if each[1].begins(text, literal)), (None, None))

    def _extend(
        self, known: Prefix | None, text: str, literal: Ranges, salt: str | None, tally: _Tally
    ) -> tuple[Prefix | None, Segment]:
        """The beginning to keep, and the rest of the text."""
        head, start = (known.segments, known.chars) if known else ((), 0)
        tally.cached_bytes = size = sum([segment.ids.nbytes for segment in head])
        rest, ranges = text[start:], literal and clip(literal, Gap(start, len(text)))
        split = self._split(rest, ranges)
        parts = self._parts(split, ranges, salt, tally)
        # Only a prompt that has come back once is kept whole: most never do.
        if len(rest) <= self._worthwhile or not (
            known or tally.cached_bytes > (size + sum(map(len, parts))) // 2
        ):
            return known, _segment(b"".join(parts), rest)
        done = cut = 0
        for at in self._cuts(rest, split, ranges):
            stop = split[1][at]
            head = (*head, _segment(b"".join(parts[done : 2 * at + 1]), rest[cut:stop]))
            done, cut = 2 * at + 1, stop
        if cut:
            earlier = [span for span in literal if span[0] < start + cut]
            known = Prefix(head, start + cut, rest[cut : cut + self._margin], earlier)
        return known, _segment(b"".join(parts[done:]), rest[cut:])

    def _cuts(self, text: str, split: _Split, literal: Ranges) -> list[int]:
        """Gaps after which a token starts that would be one at the start of a text too.

        They lie ever further apart from the end on, since a template may rewrite the last turns.
        """
        (gaps, stops, tokens), added = split, self._stages.raw_tokens
        cuts, distance = [], self._unsettled
        at = len(tokens)
        while (at := bisect.bisect(stops, len(text) - self._margin - distance, 0, at) - 1) >= 0:
            cut = stops[at]
            if gaps[at] and not overlaps(literal, cut, cut + self._margin):
                match = added.pattern.match(text, cut)
                if (
                    match
                    and self._packed[match[0]] == tokens[at]
                    and not added.rules[match[0]].single_word
                ):
                    cuts.append(at)
                    distance = max(4 * (len(text) - cut), 2 * self._worthwhile)
        return cuts[::-1]

    def _split(self, text: str, literal: Ranges) -> _Split:
        if not (literal or self._has_flags):  # Every match is a token.
            texts = self._stages.raw_tokens.cut(text)
            stops = list(itertools.accumulate(map(len, texts)))[::2]
            return texts[::2], stops, list(map(self._packed.__getitem__, texts[1::2]))
        gaps, stops, tokens = [""], [0], []
        for part in self._stages.split(text, literal):
            if isinstance(part, Gap):
                gaps[-1], stops[-1] = text[part.start : part.stop], part.stop
            else:
                tokens.append(_pack_one(part))
                gaps.append("")
                stops.append(stops[-1])
        return gaps, stops, tokens

    def _parts(
        self, split: _Split, literal: Ranges, salt: str | None, tally: _Tally
    ) -> list[bytes]:
        """The packed IDs of each gap and each token, in order."""
        gaps, stops, tokens = split
        ids = self._gaps_in_order(gaps, salt, tally)
        starts = [stop - len(gap) for gap, stop in zip(gaps, stops, strict=True)] if literal else []
        for at in _touched(starts, stops, literal) if literal else ():
            # The ranges matter only if an added token turned up inside the gap.
            if np.isin(np.frombuffer(ids[at], np.uint32), self._added_ids).any():
                ranges = clip(literal, Gap(starts[at], stops[at]))
                ids[at] = pack(self._stages.encode_gap(gaps[at], at == 0, ranges))
        parts = [b""] * (len(ids) + len(tokens))
        parts[::2], parts[1::2] = ids, tokens
        return parts

    def _gaps_in_order(self, gaps: list[str], salt: str | None, tally: _Tally) -> list[bytes]:
        """The IDs of a text's gaps, of which any may be empty."""
        if not self._stages.first_gap_differs:
            return self._gaps(gaps, _Scope(salt, False), tally)
        first = self._gaps(gaps[:1], _Scope(salt, True), tally)
        return first + self._gaps(gaps[1:], _Scope(salt, False), tally)

    def _gaps(self, gaps: list[str], scope: _Scope, tally: _Tally) -> list[bytes]:
        found = self._cache.get(scope, gaps)
        tally.cached_bytes += sum(map(len, filter(None, found)))
        missing = dict.fromkeys(gap for gap, ids in zip(gaps, found, strict=True) if ids is None)
        fresh: dict[str, bytes] = {}
        whole: list[str] = []
        for gap in missing:
            if self._stages.holds_normalized_token(gap):
                fresh[gap] = self._gap_with_tokens(gap, scope, tally)
            elif len(gap) > self._long and len(chunks := self._cutter.cut(gap)) > 1:
                fresh[gap] = b"".join(self._chunks(chunks, scope, tally))
            else:
                whole.append(gap)
        fresh.update(self._encode_new(whole, scope))
        return [fresh[gap] if ids is None else ids for gap, ids in zip(gaps, found, strict=True)]

    def _gap_with_tokens(self, gap: str, scope: _Scope, tally: _Tally) -> bytes:
        if self._stages.normalizers or scope.first:
            packed = pack(self._stages.encode_gap(gap, scope.first))
        else:
            parts = list(self._stages.normalized_tokens.split(gap))
            cut = [self._cutter.cut(gap[p.start : p.stop]) for p in parts if isinstance(p, Gap)]
            ids = iter(self._chunks(list(itertools.chain(*cut)), scope, tally))
            joined = (b"".join(itertools.islice(ids, len(chunks))) for chunks in cut)
            packed = b"".join(next(joined) if isinstance(p, Gap) else _pack_one(p) for p in parts)
            if len(gap) > self._long:
                return packed
        self._cache.put(scope, [(gap, packed)])
        return packed

    def _chunks(self, chunks: list[str], scope: _Scope, tally: _Tally) -> list[bytes]:
        # A chunk can hold what would be an added token but for the text around it, so chunks of
        # such tokenizers are kept apart from gaps.
        key = (*scope, "chunk") if self._stages.normalized_tokens.rules else scope
        found = self._cache.get(key, chunks)
        tally.cached_bytes += sum(map(len, filter(None, found)))
        pairs = list(zip(chunks, found, strict=True))
        missing = dict.fromkeys(chunk for chunk, ids in pairs if ids is None)
        fresh = self._encode_new(list(missing), scope, key)
        return [fresh[chunk] if ids is None else ids for chunk, ids in pairs]

    def _encode_new(
        self, texts: list[str], scope: _Scope, key: tuple[object, ...] | None = None
    ) -> dict[str, bytes]:
        fresh: dict[str, bytes] = {}
        for batch in _batches(texts):
            done = self.fast.encode(batch) if self.fast else {}
            if len(done) < len(batch):
                rest = [text for text in batch if text not in done]
                ids = self._stages.encode_bare(rest, scope.first)
                done.update(zip(rest, map(pack, ids), strict=True))
            self._cache.put(key or scope, done.items())
            fresh.update(done)
        return fresh
