"""What is kept of a prompt's tokens: enough to find where another leaves them, and no text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds

BLOCK = 16
ENDING = 8  # The header of the reply, which many templates write otherwise in history.
_FACTORS = np.random.default_rng().integers(1 << 64, size=BLOCK // 2, dtype=np.uint64) | 1


class Fork(NamedTuple):
    """The first token that differs is one of `[start:end]`."""

    start: int
    end: int


class Print(NamedTuple):
    length: int
    blocks: bytes  # Four bytes for each whole block.
    rest: int  # A hash of the tokens after those,
    stem: int  # and one of the block's worth before the ending.


class Prompt:
    def __init__(self, token_ids: TokenIds, images: Sequence[ImageSpan] = ()) -> None:
        ids = self._ids = token_ids.copy() if images else np.ascontiguousarray(token_ids)
        for image in images:  # Images of one size have the same tokens.
            ids[image.start] ^= hash(image.file.digest) & 0xFFFF_FFFF
        length = len(ids)
        pairs = ids[: length - length % BLOCK].view("<u8").reshape(-1, BLOCK // 2)
        # Multiply and shift, which hashes every block in one pass.
        blocks = (pairs @ _FACTORS).view("<u4")[1::2].tobytes()
        self.print = Print(length, blocks, self._rest(length), self._stem(length))

    def fork(self, earlier: Print) -> Fork | None:
        """None if either prompt begins with the other, as far as can be told."""
        length, blocks = self.print.length, self.print.blocks
        if blocks.startswith(earlier.blocks):
            if self._rest(earlier.length) == earlier.rest:
                return None
            same = len(earlier.blocks) // 4
        else:
            count = min(len(blocks), len(earlier.blocks)) // 4
            ours, theirs = (np.frombuffer(each, "<u4", count) for each in (blocks, earlier.blocks))
            differing = np.flatnonzero(ours != theirs)
            same = int(differing[0]) if len(differing) else count
        start, ending = same * BLOCK, earlier.length - ENDING
        if start + BLOCK >= ending > 0 and self._stem(earlier.length) == earlier.stem:
            start = max(start, ending)
        end = min((same + 1) * BLOCK, earlier.length, length)
        return Fork(start, end) if start < end else None

    def _rest(self, length: int) -> int:
        return hash(self._ids[length - length % BLOCK : length].tobytes())

    def _stem(self, length: int) -> int:
        end = max(length - ENDING, 0)
        return hash(self._ids[max(end - BLOCK, 0) : end].tobytes())
