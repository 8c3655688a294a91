"""The encoder that does the work for each piece of text only once."""

import bisect
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from render_serve.protocol.rendered import Segment
from render_serve.render import deadline, turns
from render_serve.render.beginnings import Beginnings
from render_serve.render.encoding.added_tokens import SPACES, Gap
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
_BEGINNINGS_SHARE_IF_WHOLE = 7 / 8  # Then few pieces are kept.
_CUT_TRIES = 8
_HEADER_TOKENS = 3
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
        self._whole = fast.encode_whole if fast and fast.knows_tokens else None
        share = _BEGINNINGS_SHARE_IF_WHOLE if self._whole else _BEGINNINGS_SHARE
        self._cache = PieceCache(int(cache_bytes * (1 - share)))
        self.beginnings = Beginnings(int(cache_bytes * share * 3 / 4), chunk_chars)
        self._chunk_chars = chunk_chars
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
            [i if i is None else Segment(np.array([i], np.uint32)) for i in stages.frame(add)]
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
            return [self._segment(text, literal, len(text) > self._chunk_chars // 2, salt, tally)]
        if (turn := turns.current.get()) and (slot := turn.claim(self)):  # The model may change.
            old, known = turn.earlier.get(slot) or ("", None)
            known = known and known.before(turn.shared_chars(old, text), text, literal)
            prefix, last = self._extend(known, text, literal, salt, tally)
            turn.kept[slot] = text, prefix
            turn.held += prefix.size if prefix else 0
        else:
            found = itertools.islice(self.beginnings.find(salt, text), _PROBES)
            fitting = ((at, seen) for at, seen in found if not seen or seen.begins(text, literal))
            place, known = next(fitting, (None, None))
            prefix, last = self._extend(known, text, literal, salt, tally)
            if prefix and prefix is not known:
                new_place = self.beginnings.place(salt, text, prefix.chars)
                if known or self.beginnings.admits(new_place, came_back=place is not None):
                    self.beginnings.put(new_place, prefix, prefix.size, place)
        return [*prefix.segments, last] if prefix else [last]

    def _extend(
        self, known: Prefix | None, text: str, literal: Ranges, salt: str | None, tally: _Tally
    ) -> tuple[Prefix | None, Segment]:
        """The beginning to keep, and the rest of the text."""
        segments, start = ([*known.segments], known.chars) if known else ([], 0)
        tally.cached_bytes = sum([segment.ids.nbytes for segment in segments])
        cuts = self._cuts(text, start, literal) if len(text) - start > self._long else []
        for begin, end in itertools.pairwise((start, *cuts, len(text))):
            ranges = literal and clip(literal, Gap(begin, end))
            segments.append(self._segment(text[begin:end], ranges, not begin, salt, tally))
        if cuts:
            earlier = [span for span in literal if span[0] < begin]
            known = Prefix(tuple(segments[:-1]), begin, text[begin : begin + self._margin], earlier)
        return known, segments[-1]

    def _cuts(self, text: str, start: int, literal: Ranges) -> list[int]:
        """Places near the end and all the way back, since a template may rewrite earlier turns."""
        cuts, pattern = [], self._stages.raw_tokens.pattern
        end = len(text) - self._margin - self._unsettled
        while end > start:
            deadline.expect(0)
            begin = max(end - self._chunk_chars, start + 1)
            found = [
                m for m in pattern.finditer(text, begin, end + self._margin) if m.start() <= end
            ]
            # Before a turn's header, so that the margin holds none of the text that may change.
            for _ in range(_HEADER_TOKENS):
                if len(found) > 1 and found[-1].start() - found[-2].end() < self._margin:
                    found.pop()
            usable = (m for m in found[: -_CUT_TRIES - 1 : -1] if self._is_cut(m, literal))
            if match := next(usable, None):
                cuts.append(match.start())
            end = match.start() - 2 * self._worthwhile if match else begin - 1
        return cuts[::-1]

    def _is_cut(self, match: re.Match[str], literal: Ranges) -> bool:
        """Whether a token starts here that the text on neither side has a say in."""
        added, text, cut = self._stages.raw_tokens, match.string, match.start()
        rule = added.rules[match[0]]
        if rule.single_word or text[cut] in SPACES or (rule.lstrip and text[cut - 1] in SPACES):
            return False
        at = max(cut - added.longest, 0)
        while (earlier := added.pattern.search(text, at, match.endpos)) and earlier.start() < cut:
            # A token may end right here, as in an image's run, unless it looks at what follows.
            if earlier.end() + added.rules[earlier[0]].single_word > cut:
                return False
            at = earlier.start() + 1
        return not overlaps(literal, cut, cut + self._margin)

    def _segment(
        self, text: str, literal: Ranges, may_be_shared: bool, salt: str | None, tally: _Tally
    ) -> Segment:
        """Cutting a text into pieces and looking them up takes longer than fastokens does over it.

        So that is done only for how prompts begin, which many have in common.
        """
        packed = None
        if self._whole and not (may_be_shared or literal) and len(text) <= 4 * self._worthwhile:
            packed = self._whole(text)
        if packed is None:
            packed = b"".join(self._parts(self._split(text, literal), literal, salt, tally))
        return Segment(np.frombuffer(packed, np.uint32), text)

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
