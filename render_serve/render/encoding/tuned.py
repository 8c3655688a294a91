"""The encoder that does the work for each piece of text only once."""

import bisect
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from render_serve.render import hurry
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.cache import PieceCache
from render_serve.render.encoding.cuts import Cutter
from render_serve.render.encoding.encoded import Encoded, pack
from render_serve.render.encoding.fast import FastPieces
from render_serve.render.encoding.prefixes import JSON_SHARE, TEXT_SHARE, Known, PrefixCache, room
from render_serve.render.encoding.stages import Ranges, Stages, clip

CHUNK_CHARS = 2048
# Results are converted while the GIL is held, so one call to a library gets only this many pieces.
_BATCH = 128
_BATCH_CHARS = 1 << 18
_CUTTING_SECONDS_PER_CHAR = 3e-9
_SECONDS_PER_RANGE = 2e-5
_pack_one = struct.Struct("=I").pack

# Where each gap starts and stops, and the packed tokens between the gaps.
_Spans: TypeAlias = tuple[list[int], list[int], list[bytes]]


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
        self._cache = PieceCache(int(cache_bytes * (1 - TEXT_SHARE - JSON_SHARE)))
        self._prefixes = PrefixCache[str](room(cache_bytes, TEXT_SHARE), (chunk_chars + 1) // 2)
        self._worthwhile = 4 * chunk_chars
        # The end of a prompt may be written differently once it is history.
        self._unsettled = chunk_chars // 8
        self._cutter = Cutter(stages, chunk_chars)
        self._long = 2 * chunk_chars
        rules = stages.raw_tokens.rules
        self._packed = {text: _pack_one(rule.token_id) for text, rule in rules.items()}
        # A known prefix is cut before a token, and reaches this far past the cut. So no text that
        # follows can make an earlier token longer.
        self._margin = stages.raw_tokens.longest
        self._has_flags = any(r.lstrip or r.rstrip or r.single_word for r in rules.values())
        self._added_ids = np.array(list(stages.backend.get_added_tokens_decoder()), np.uint32)
        self._frames = [
            [None if i is None else _pack_one(i) for i in stages.frame(add)]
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
        hurry.expect(len(text) * _CUTTING_SECONDS_PER_CHAR + len(literal) * _SECONDS_PER_RANGE)
        tally = _Tally()
        if literal or self._has_flags:
            packed = self._encode_by_rules(text, literal, cache_salt, tally)
        else:
            packed = self._encode_simply(text, cache_salt, tally)
        if len(frame := self._frames[add_special_tokens]) > 1:
            packed = b"".join(packed if part is None else part for part in frame)
        return Encoded(np.frombuffer(packed, np.uint32), tally.cached_bytes // 4)

    def _encode_simply(self, text: str, salt: str | None, tally: _Tally) -> bytes:
        """Where every match is a token. A known beginning is not even cut into pieces."""
        known = self._prefixes.find(salt, text) if len(text) > self._worthwhile else None
        start, head = (len(known.prefix) - self._margin, known.result) if known else (0, b"")
        tally.cached_bytes += len(head)
        texts = self._stages.raw_tokens.cut(text[start:])
        parts = [b""] * len(texts)
        parts[::2] = self._gaps_in_order(texts[::2], salt, tally)
        parts[1::2] = map(self._packed.__getitem__, texts[1::2])
        packed = b"".join((head, *parts))
        # Only a prompt that has come back once is kept whole: most never do.
        if len(text) - start > self._worthwhile and tally.cached_bytes > len(packed) // 2:
            cut, size = len(text), len(packed)
            for at in range(len(texts) - 1, 0, -1):
                cut, size = cut - len(texts[at]), size - len(parts[at])
                if at % 2 and cut + self._margin + self._unsettled <= len(text):
                    if cut > start:
                        longer = Known(text[: cut + self._margin], packed[:size])
                        self._prefixes.put(salt, longer, known)
                    break
        return packed

    def _encode_by_rules(
        self, text: str, literal: Ranges, salt: str | None, tally: _Tally
    ) -> bytes:
        find = self._flagged_spans if self._has_flags else self._plain_spans
        starts, stops, tokens = find(text, literal)
        gaps = [text[start:stop] for start, stop in zip(starts, stops, strict=True)]
        ids = self._gaps_in_order(gaps, salt, tally)
        for at in _touched(starts, stops, literal):
            # The ranges matter only if an added token turned up inside the gap.
            if np.isin(np.frombuffer(ids[at], np.uint32), self._added_ids).any():
                ranges = clip(literal, Gap(starts[at], stops[at]))
                ids[at] = pack(self._stages.encode_gap(gaps[at], at == 0, ranges))
        parts = [b""] * (len(ids) + len(tokens))
        parts[::2], parts[1::2] = ids, tokens
        return b"".join(parts)

    def _flagged_spans(self, text: str, literal: Ranges) -> _Spans:
        starts, stops, tokens = [0], [0], []
        for part in self._stages.split(text, literal):
            if isinstance(part, Gap):
                starts[-1], stops[-1] = part
            else:
                tokens.append(_pack_one(part))
                starts.append(stops[-1])
                stops.append(stops[-1])
        return starts, stops, tokens

    def _plain_spans(self, text: str, literal: Ranges) -> _Spans:
        """The same for tokens with no flags, at less cost for each."""
        found = list(self._stages.raw_tokens.matches(text))
        refused = _touched([m.start() for m in found], [m.end() for m in found], literal)
        kept = [match for at, match in enumerate(found) if at not in refused]
        starts, stops = [0, *(m.end() for m in kept)], [*(m.start() for m in kept), len(text)]
        return starts, stops, [self._packed[match[0]] for match in kept]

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
