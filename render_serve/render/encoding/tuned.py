"""The encoder that does the work for each piece of text only once."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from render_serve.render import hurry
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.cache import PieceCache
from render_serve.render.encoding.cuts import Cutter
from render_serve.render.encoding.encoded import Encoded, pack
from render_serve.render.encoding.fast import FastPieces
from render_serve.render.encoding.stages import Ranges, Stages, clip

CHUNK_CHARS = 2048
# Results are converted while the GIL is held, so one call to a library gets only this many pieces.
_BATCH = 128
_CUTTING_SECONDS_PER_CHAR = 3e-9
_pack_one = struct.Struct("=I").pack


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
        self._cache = PieceCache(cache_bytes)
        self._cutter = Cutter(stages, chunk_chars)
        self._long = 2 * chunk_chars
        rules = stages.raw_tokens.rules
        self._packed = {text: _pack_one(rule.token_id) for text, rule in rules.items()}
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
        hurry.expect(len(text) * _CUTTING_SECONDS_PER_CHAR)
        gaps, tokens, escaped = self._split(text, literal)
        tally = _Tally()
        alone = int(self._stages.first_gap_differs)
        ids = self._gaps(gaps[:1], _Scope(cache_salt, True), tally) if alone else []
        ids += self._gaps(gaps[alone:], _Scope(cache_salt, False), tally)
        for at, ranges in escaped.items():
            # The ranges matter only if an added token turned up inside the gap.
            if np.isin(np.frombuffer(ids[at], np.uint32), self._added_ids).any():
                ids[at] = pack(self._stages.encode_gap(gaps[at], at == 0, ranges))
        parts = [b""] * (len(ids) + len(tokens))
        parts[::2], parts[1::2] = ids, tokens
        packed = b"".join(parts)
        if len(frame := self._frames[add_special_tokens]) > 1:
            packed = b"".join(packed if part is None else part for part in frame)
        return Encoded(np.frombuffer(packed, np.uint32), tally.cached_bytes // 4)

    def _split(
        self, text: str, literal: Ranges
    ) -> tuple[list[str], list[bytes], dict[int, Ranges]]:
        """The gaps, which may be empty, the tokens between them, and each gap's ranges."""
        if not (literal or self._has_flags):
            parts = self._stages.raw_tokens.pattern.split(text)
            return parts[::2], list(map(self._packed.__getitem__, parts[1::2])), {}
        gaps, tokens, escaped = [""], list[bytes](), dict[int, Ranges]()
        for part in self._stages.split(text, literal):
            if isinstance(part, Gap):
                gaps[-1] = text[part.start : part.stop]
                if literal and (ranges := clip(literal, part)):
                    escaped[len(tokens)] = ranges
            else:
                tokens.append(_pack_one(part))
                gaps.append("")
        return gaps, tokens, escaped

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
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            done = self.fast.encode(batch) if self.fast else {}
            if len(done) < len(batch):
                rest = [text for text in batch if text not in done]
                ids = self._stages.encode_bare(rest, scope.first)
                done.update(zip(rest, map(pack, ids), strict=True))
            self._cache.put(key or scope, done.items())
            fresh.update(done)
        return fresh
