"""What a worker holds besides its first full-attention group on the GPU: other groups and tiers.

An engine gives a prefix one handle in every group and tier, and these events seldom carry tokens.
So a block is filed under its handle, and takes our hash from that group's block of the same handle.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from render_serve.router.kv.events import GPU, HOST, STORAGE, Handle, Sparse
from render_serve.router.kv.predictions import subtract

HASH = 2**64 - 1
# A block may be evicted before its copy in the next tier is announced. This many are remembered.
_EVICTED = 4096

# For each tier and block hash, a bit for each worker.
Holders: TypeAlias = tuple[dict[int, int], dict[int, int], dict[int, int]]


class Need(NamedTuple):
    """What some groups must hold before the point where a prompt is resumed."""

    groups: int  # A bit for each.
    block_size: int
    window: int  # As in `Sparse`.


class Tier:
    """An entry is as in `WorkerCache.hashes`, or 0 while our hash is unknown."""

    def __init__(self, bit: int, holders: dict[int, int]) -> None:
        self.bit = bit
        self.main = 0  # The bit of the first full-attention group.
        self.handles: dict[Handle, int] = {}  # The entry, then 64 bits for groups. Oldest first.
        # By our hash, the workers that have that group's block in this tier. They share one
        # dictionary, so that a long prefix is fetched into the CPU's cache once and not for each.
        self.holders = holders
        self.groups: dict[int, int] = {}  # By our hash, a bit for each other group.

    def add(self, handle: Handle, groups: int, entry: int) -> None:
        old = self.handles.pop(handle, 0)
        if old >> 64 != entry:
            self._file(old >> 64, 0)
        groups |= old & HASH
        self.handles[handle] = entry << 64 | groups
        self._file(entry, groups)

    def remove(self, handle: Handle, groups: int) -> int:
        """Returns the entry."""
        if not (old := self.handles.get(handle, 0)) & groups:
            return 0
        if left := old & HASH & ~groups:
            self.handles[handle] = old & ~groups
        else:
            del self.handles[handle]
        self._file(old >> 64, left)
        return old >> 64

    def _file(self, entry: int, groups: int) -> None:
        if not (block := entry & HASH):
            return
        if others := groups & ~self.main:
            self.groups[block] = others
        else:
            self.groups.pop(block, None)
        workers = self.holders.pop(block, 0) & ~self.bit
        if groups & self.main:
            self.holders[block] = workers | self.bit if workers else self.bit
        elif workers:
            self.holders[block] = workers


class Places:
    def __init__(self, hashes: Mapping[Handle, int], bit: int, holders: Holders) -> None:
        self._hashes = hashes
        self.tiers = Tier(bit, {}), Tier(bit, holders[HOST]), Tier(bit, holders[STORAGE])
        self._copies: dict[tuple[Handle, int], int] = {}  # In a group on the GPU, beyond the first.
        self._evicted: OrderedDict[Handle, int] = OrderedDict()
        self._shapes: dict[int, tuple[int, int] | None] = {}
        self.needs: tuple[Need, ...] = ()
        self.offloads = False
        # Whether it offloads as vLLM does, and names a chunk by its last block.
        self.chunked = False
        self.chunk = 0  # In blocks: the greatest common divisor of the ends of its chunks.

    def set_main(self, group: int) -> None:
        """Which group `hashes` has. Until that is known, no block has a hash of ours."""
        for tier in self.tiers:
            tier.main = 1 << group

    def size(self) -> int:
        return sum([len(tier.handles) for tier in self.tiers]) + len(self._evicted)

    def entry(self, handle: Handle) -> int:
        if entry := self._hashes.get(handle) or self._evicted.get(handle):
            return entry
        for tier in self.tiers:
            if entry := tier.handles.get(handle, 0) >> 64:
                return entry
        return 0

    def learn(self, event: Sparse) -> None:
        """Notes what the event's group needs.

        One with blocks of two sizes keeps states in mid-block, at places that no event tells. It
        would seem to hold nothing, so it is left out.
        """
        shape = event.block_size, event.window
        if (known := self._shapes.get(event.group, ())) in (shape, None):
            return
        self._shapes[event.group] = None if known else shape
        alike: dict[tuple[int, int], int] = {}
        for group, each in self._shapes.items():
            if each:
                alike[each] = alike.get(each, 0) | 1 << group
        self.needs = tuple(Need(groups, *each) for each, groups in alike.items())

    def store(self, handles: Iterable[Handle], group: int, copies: bool) -> None:
        tier = self.tiers[GPU]
        for handle in handles:
            if not tier.handles.get(handle, 0) >> group & 1:
                tier.add(handle, 1 << group, self.entry(handle))
            elif copies:
                self._copies[handle, group] = self._copies.get((handle, group), 0) + 1

    def offload(self, handle: Handle, group: int, tier: int, entry: int) -> None:
        self.offloads = True
        self._add(self.tiers[tier], handle, 1 << group, entry)

    def identify(self, handles: Sequence[Handle]) -> None:
        """These blocks have just entered `hashes`."""
        for tier in self.tiers:
            for handle in filter(tier.handles.__contains__, handles) if tier.handles else ():
                self._add(tier, handle, 0, self._hashes[handle])

    def remember(self, handles: Iterable[Handle]) -> None:
        """These blocks are about to leave `hashes`."""
        offloaded = self.tiers[HOST].handles
        for handle in handles if self.offloads else ():
            if handle not in offloaded and handle in self._hashes:
                self._keep(handle, self._hashes[handle])

    def remove(self, handles: Iterable[Handle], group: int, tier: int) -> None:
        remove, copies = self.tiers[tier].remove, self._copies if tier == GPU else {}
        for handle in handles:
            if copies and (handle, group) in copies:
                subtract(copies, [(handle, group)])
            elif (entry := remove(handle, 1 << group)) and tier == HOST and not self.entry(handle):
                self._keep(handle, entry)

    def shed(self, count: int) -> None:
        """Forgets up to `count` blocks that are not on the GPU, the least valuable first."""
        while count and self._evicted:
            self._evicted.popitem(last=False)
            count -= 1
        for tier in (self.tiers[STORAGE], self.tiers[HOST]):
            for handle in list(islice(tier.handles, count)):
                tier.remove(handle, HASH)
                count -= 1

    def sheddable(self) -> int:
        return self.size() - len(self.tiers[GPU].handles)

    def _add(self, tier: Tier, handle: Handle, groups: int, entry: int) -> None:
        tier.add(handle, groups, entry)
        if entry and self.chunk != 1 and tier.handles[handle] & tier.main:
            self.chunk = math.gcd(self.chunk, (entry >> 128) + 1)

    def _keep(self, handle: Handle, entry: int) -> None:
        self._evicted[handle] = entry
        self._evicted.move_to_end(handle)
        if len(self._evicted) > _EVICTED:
            self._evicted.popitem(last=False)
