"""How much of a prompt an engine reuses, given its cache groups and tiers. The rules are vLLM's.

Positions count blocks of the first full-attention group, and `blocks` are the prompt's hashes.
Smaller blocks of other groups are checked only where they end with one of these.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from render_serve.router.kv.events import GPU, HOST, RECURRENT, STORAGE, WHOLE_PREFIX
from render_serve.router.kv.places import Need, Places

# What a token is worth there, beside one on the GPU. The weights are Dynamo's.
HOST_CREDIT, STORAGE_CREDIT = 0.75, 0.25

_Groups: TypeAlias = Callable[[int, int], int]  # From a hash and 0, the groups that hold it.


class _Rule(NamedTuple):
    groups: int
    step: int  # From one block or chunk of theirs to the next.
    reach: int  # How far back from the resumed position they are needed.


def resumable(places: Places, blocks: Sequence[int], size: int, end: int) -> int:
    """The last position up to `end` at which every other group on the GPU can resume."""
    rules, align = _rules(places.needs, size, 0)
    return _settle(blocks, places.tiers[GPU].groups.get, rules, align, 0, end)


def loadable(
    places: Places, blocks: Sequence[int], size: int, start: int, length: int
) -> tuple[int, float]:
    """How far loading takes a prompt of `length` tokens from `start`, and what that is worth."""
    host, storage = places.tiers[HOST], places.tiers[STORAGE]
    if not (chunk := places.chunk if places.chunked else 1):
        return start, 0
    bit, on_host, in_storage = host.bit, host.holders.get, storage.holders.get
    first, chunks, far = start // chunk, 0, []
    for block in blocks[first * chunk + chunk - 1 :: chunk]:
        if not on_host(block, 0) & bit:
            if not in_storage(block, 0) & bit:
                break
            far.append(chunks)
        chunks += 1
    end = (first + chunks) * chunk
    tokens = (end - start) * size
    if chunks and places.needs:
        windows = {need.window for need in places.needs}
        if RECURRENT in windows:  # A state cannot go back by a token.
            end = min(end, (length - 1) // size)

        def held(block: int, _: int) -> int:
            return host.groups.get(block, 0) | storage.groups.get(block, 0)

        end = _settle(blocks, held, *_rules(places.needs, size, chunk), start, end)
        tokens = min(end * size, length - (windows != {WHOLE_PREFIX})) - start * size
    if tokens < chunk * size:  # vLLM never loads less than a chunk.
        return start, 0
    chunks = -(-end // chunk) - first
    return end, HOST_CREDIT - (HOST_CREDIT - STORAGE_CREDIT) * bisect_left(far, chunks) / chunks


@lru_cache(64)
def _rules(needs: tuple[Need, ...], size: int, chunk: int) -> tuple[list[_Rule], int]:
    """With the step that they have in common. `chunk` is 0 on the GPU."""
    rules = []
    for groups, block_size, window in needs:
        unit = block_size * (chunk or 1)
        # The window ends with the token to be computed, but is offloaded as if it did not.
        units = max(-(-(window - (not chunk)) // unit), 1)
        rules.append(_Rule(groups, math.lcm(unit, size) // size, -(-units * unit // size)))
    return rules, math.lcm(*(rule.step for rule in rules))


def _settle(
    blocks: Sequence[int], held: _Groups, rules: list[_Rule], align: int, start: int, end: int
) -> int:
    """Each rule moves the end back to where it is met, until none does."""
    end, before = end - end % align, None
    while end != before:
        before = end
        for groups, step, reach in rules:
            at, stop = end, max(end - reach, start)
            while at > stop:
                if held(blocks[at - 1], 0) & groups == groups:
                    at -= step
                else:
                    at = end = at - 1 - (at - 1) % align
                    stop = end - reach if end - reach > start else start
        if len(rules) == 1:
            break
    return max(end, start)
