"""Finds how much of a prompt a record's file already holds, from hashes alone."""

import os
from bisect import bisect_left

from xxhash import xxh3_128_digest

from render_serve.protocol.rendered import TokenIds

_BLOCK = 128  # Tokens. A prompt that leaves an earlier one inside a block repeats that block.


class WrittenPrefixes:
    """It knows a sequence at the end of each block, at the end of its prompt and at its own end."""

    def __init__(self) -> None:
        # Bytes and numbers only, which the garbage collector never has to visit.
        self._lines: dict[bytes, int] = {}  # By a prefix's hash: the first line that had it.
        self._tails: dict[bytes, int] = {}  # Bit N: a known prefix ends N tokens past this block.
        self._secret = os.urandom(16)  # So that no caller can plan a collision.

    def __len__(self) -> int:
        return len(self._lines) + len(self._tails)

    def add(self, scope: bytes, prompt: TokenIds, sampled: TokenIds, line: int) -> tuple[int, int]:
        """Returns an earlier line and how many of the prompt's tokens it starts with, or zeros."""
        data, lines, step = prompt.tobytes() + sampled.tobytes(), self._lines, 4 * _BLOCK
        digest = xxh3_128_digest(self._secret + scope)
        chain = [digest]
        for at in range(0, len(data) - step + 1, step):
            chain.append(digest := xxh3_128_digest(digest + data[at : at + step]))

        def digest_of(length: int) -> bytes:
            block, tail = divmod(length, _BLOCK)
            return (
                xxh3_128_digest(chain[block] + data[block * step : 4 * length])
                if tail
                else chain[block]
            )

        known = bisect_left(chain, True, 1, key=lambda digest: digest not in lines) - 1
        block = min(known, len(prompt) // _BLOCK)
        length, room = block * _BLOCK, min(len(prompt) - block * _BLOCK, _BLOCK)
        tails = self._tails.get(chain[block], 0) & ((2 << room) - 1)
        while tails:
            tail = tails.bit_length() - 1
            if digest_of(length + tail) in lines:
                length += tail
                break
            tails ^= 1 << tail
        base = lines[digest_of(length)] if length else 0

        lines.update(dict.fromkeys(chain[known + 1 :], line))
        for end in (len(prompt), len(prompt) + len(sampled)):
            block, tail = divmod(end, _BLOCK)
            if tail:
                lines.setdefault(digest_of(end), line)
                self._tails[chain[block]] = self._tails.get(chain[block], 0) | 1 << tail
        return base, length
