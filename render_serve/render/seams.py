"""Encodes a prompt whose format has marked places that no token may span."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from render_serve.render import budget
from render_serve.render.encoding.encoder import Encoded, Encoder
from render_serve.render.formats.extension import SEAM

_BYTES_PER_PIECE = 2048  # Each is a call to the encoder.


def encode_apart(
    encoder: Encoder,
    text: str,
    *,
    add_special_tokens: bool,
    literal: Sequence[tuple[int, int]],
    cache_salt: str | None,
) -> Encoded:
    budget.require(text.count(SEAM) * _BYTES_PER_PIECE, "the parts of the messages", "messages")
    ranges = deque(literal)
    results: list[Encoded] = []
    offset = 0
    for piece in text.split(SEAM):
        inside = []
        while ranges and ranges[0][0] < offset + len(piece):
            start, stop = ranges.popleft()
            inside.append((start - offset, stop - offset))
        add = add_special_tokens and not results
        results.append(
            encoder.encode(piece, add_special_tokens=add, literal=inside, cache_salt=cache_salt)
        )
        offset += len(piece) + len(SEAM)
    ids = np.concatenate([result.ids for result in results])
    return Encoded(ids, sum(result.cached_tokens for result in results))
