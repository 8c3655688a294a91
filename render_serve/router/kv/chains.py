"""Hashes a prompt's blocks, but for those that its segments have kept from an earlier turn."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from render_serve.fingerprint.blocks import block_hashes, images_by_block
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import Segment, SegmentHashes, TokenIds

Chain: TypeAlias = "array[int]"

# What a segment keeps: this many chains, in a byte for each of its IDs and a few more.
_CHAINS, _SPARE_BYTES = 4, 64
_STRIDE = 32  # The fewest blocks that are hashed before it is asked whether more are wanted.
_START, _END = attrgetter("start"), attrgetter("end")


class Chains:
    def __init__(
        self,
        token_ids: TokenIds,
        root: int,
        segments: Sequence[Segment],
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """`token_ids` must begin with the IDs of `segments`."""
        self._token_ids = token_ids
        self._segments = segments
        self._images = images
        self._kept: list[SegmentHashes] = []
        before, end, coming = root, 0, list(reversed(images))
        for segment in segments:
            # A segment serves all images of one size, and the hashes that it keeps only one.
            while coming and coming[-1].start < end + len(segment.ids):
                image = coming.pop()
                name = f"{image.start} {image.end} {image.file.digest}"
                before = xxh3_64_intdigest(name.encode(), before)
            kept = segment.hashes
            if kept is None or kept.before != before:
                after = xxh3_64_intdigest(segment.ids.tobytes(), before)
                kept = segment.hashes = SegmentHashes(before, after, end + len(segment.ids), {})
            self._kept.append(kept)
            before, end = kept.after, kept.end

    def hash(self, size: int, start: int, stop: int, parent: int) -> list[int]:
        """`block_hashes` of the tokens `[start:stop]`, with their images. Nothing is kept."""
        digests = None
        if images := self._images:
            near = bisect_right(images, start, key=_END), bisect_left(images, stop, key=_START)
            digests = images_by_block(images[slice(*near)], size, start)
        return block_hashes(self._token_ids[start:stop], size, parent, digests)

    def get(
        self, size: int, start: int, parent: int, held: Callable[[int], object] | None = None
    ) -> Chain:
        """`block_hashes` of the tokens from `start` on. `parent` must follow from those before.

        It may end early, somewhere after a block that is not `held`.
        """
        name = size, start
        parts = [kept.chains.get(name) for kept in self._kept]
        known = parts.index(None) if None in parts else len(parts)
        chain = array("Q", b"".join(parts[:known]))  # type: ignore[arg-type]

        def extend(end: int) -> bool:
            while (at := start + len(chain) * size) + size <= end:
                if held and chain and not held(chain[-1]):
                    return False
                stop = min(end, at + size * max(_STRIDE, len(chain) // 2)) if held else end
                chain.fromlist(self.hash(size, at, stop, chain[-1] if chain else parent))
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
        extend(len(self._token_ids))
        return chain
