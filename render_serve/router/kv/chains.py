"""Hashes a prompt's blocks, but for those that its segments have kept from an earlier turn."""

from array import array
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from render_serve.fingerprint.blocks import block_hashes
from render_serve.protocol.rendered import Segment, SegmentHashes, TokenIds

Chain: TypeAlias = "array[int]"

# What a segment keeps: this many chains, in a byte for each of its IDs and a few more.
_CHAINS, _SPARE_BYTES = 4, 64
_STRIDE = 32  # The fewest blocks that are hashed before it is asked whether more are wanted.


class Chains:
    def __init__(self, token_ids: TokenIds, root: int, segments: Sequence[Segment]) -> None:
        """`token_ids` must begin with the IDs of `segments`."""
        self._token_ids = token_ids
        self._segments = segments
        self._kept: list[SegmentHashes] = []
        before, end = root, 0
        for segment in segments:
            kept = segment.hashes
            if kept is None or kept.before != before:
                after = xxh3_64_intdigest(segment.ids.tobytes(), before)
                kept = segment.hashes = SegmentHashes(before, after, end + len(segment.ids), {})
            self._kept.append(kept)
            before, end = kept.after, kept.end

    def get(
        self, size: int, start: int, parent: int, held: Callable[[int], object] | None = None
    ) -> Chain:
        """`block_hashes` of the tokens from `start` on. `parent` must follow from those before.

        It may end early, somewhere after a block that is not `held`.
        """
        name, token_ids = (size, start), self._token_ids
        parts = [kept.chains.get(name) for kept in self._kept]
        known = parts.index(None) if None in parts else len(parts)
        chain = array("Q", b"".join(parts[:known]))  # type: ignore[arg-type]

        def extend(end: int) -> bool:
            while (at := start + len(chain) * size) + size <= end:
                if held and chain and not held(chain[-1]):
                    return False
                stop = min(end, at + size * max(_STRIDE, len(chain) // 2)) if held else end
                chain.fromlist(
                    block_hashes(token_ids[at:stop], size, chain[-1] if chain else parent)
                )
            return True

        for segment, kept in zip(self._segments[known:], self._kept[known:], strict=True):
            # Adapters and salts take a shared first segment from each other, and no later one.
            if (part := kept.chains.get(name)) is not None:
                chain.frombytes(part)
                continue
            first = len(chain)
            if not extend(kept.end):
                return chain
            packed, chains = chain[first:].tobytes(), kept.chains
            room = len(segment.ids) + _SPARE_BYTES - sum(map(len, chains.values()))
            if len(chains) < _CHAINS and len(packed) <= room:
                chains[name] = packed
        extend(len(token_ids))
        return chain
