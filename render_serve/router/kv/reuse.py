"""How much of a prompt an engine reuses, given its cache groups and tiers. The rules are vLLM's.

Positions count blocks of the first full-attention group, and `blocks` are the prompt's hashes.
Smaller blocks of other groups are checked only where they end with one of these.
"""

import math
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
    host, storage = places.tiers[HOST].groups.get, places.tiers[STORAGE].groups
    chunk, main = places.chunk if places.chunked else 1, places.main
    if not chunk:
        return start, 0
    held: _Groups = host
    if storage:  # An engine fetches from storage whatever the host lacks.
        held = lambda block, _: host(block, 0) | storage.get(block, 0)  # noqa: E731
    first = end = start - start % chunk
    for block in blocks[first + chunk - 1 :: chunk]:
        if not held(block, 0) & main:
            break
        end += chunk
    if end > start and places.needs:
        rules, align = _rules(places.needs, size, chunk)
        if any(
            need.window == RECURRENT for need in places.needs
        ):  # A state cannot go back a token.
            end = min(end, (length - 1) // size)
        end = _settle(blocks, held, rules, align, start, end)
    tokens = end * size - start * size
    if any(need.window != WHOLE_PREFIX for need in places.needs):
        tokens = min(tokens, length - 1 - start * size)
    if tokens < chunk * size:  # vLLM never loads less than a chunk.
        return start, 0
    if not storage:
        return end, HOST_CREDIT
    near = [host(block, 0) & main != 0 for block in blocks[first + chunk - 1 : end : chunk]]
    return end, STORAGE_CREDIT + (HOST_CREDIT - STORAGE_CREDIT) * sum(near) / len(near)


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
