"""What an encoder returns, and the packed form in which IDs are kept."""

import array
from typing import NamedTuple

from render_serve.protocol.rendered import TokenIds


class Encoded(NamedTuple):
    ids: TokenIds  # May be read-only.
    cached_tokens: int = 0


def pack(ids: list[int]) -> bytes:
    return array.array("I", ids).tobytes()
