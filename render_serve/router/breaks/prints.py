"""What is kept of a prompt's tokens: enough to find where another leaves them, and no text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as _digest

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
    digest: int
    blocks: bytes  # Four bytes for each whole block.
    stem: int  # A digest of all but the ending.


def compare(
    token_ids: TokenIds, images: Sequence[ImageSpan], earlier: Print | None
) -> tuple[Print, Fork | None]:
    """No fork if either prompt begins with the other, as far as can be told."""
    ids = token_ids.copy() if images else np.ascontiguousarray(token_ids)
    for image in images:  # Images of one size have the same tokens.
        ids[image.start] ^= hash(image.file.digest) & 0xFFFF_FFFF
    holds = earlier is not None and _digest(ids[: earlier.length].data) == earlier.digest
    known = earlier.blocks if earlier and holds else b""
    new = ids[len(known) // 4 * BLOCK : len(ids) // BLOCK * BLOCK]
    # Multiply and shift, which hashes every block in one pass.
    hashes = (new.view("<u8").reshape(-1, BLOCK // 2) @ _FACTORS).view("<u4")[1::2]
    own = Print(len(ids), _digest(ids.data), known + hashes.tobytes(), _digest(ids[:-ENDING].data))
    if earlier is None or holds:
        return own, None
    count = min(len(own.blocks), len(earlier.blocks)) // 4
    differing = np.flatnonzero(hashes[:count] != np.frombuffer(earlier.blocks, "<u4", count))
    start = (int(differing[0]) if len(differing) else count) * BLOCK
    end, ending = min(start + BLOCK, earlier.length, own.length), earlier.length - ENDING
    if start < ending < end and _digest(ids[:ending].data) == earlier.stem:
        start = ending
    return own, Fork(start, end) if start < end else None
