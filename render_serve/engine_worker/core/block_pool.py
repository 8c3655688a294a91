"""Hands out KV blocks, and keeps full ones as a prefix cache.

Cached blocks form a tree. Whoever holds a block also holds its ancestors and releases them last,
so the least recently used block is always a leaf and eviction never strands a descendant.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from struct import iter_unpack
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from render_serve.fingerprint.blocks import block_hashes, images_by_block, root_hash
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds

# For each image that a block overlaps: its digest, and its start less the block's.
BlockImages: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class CachedBlock:
    block: int
    hash: int
    tokens: bytes  # Native uint32.
    salt: str | None
    parent: "CachedBlock | None" = field(repr=False)
    images: BlockImages = ()
    adapter: str | None = None
    children: "set[CachedBlock]" = field(default_factory=set, repr=False)


class CacheEvent(NamedTuple):
    stored: bool  # False: removed.
    entry: CachedBlock


@dataclass(slots=True, eq=False)
class BlockTable:
    """One sequence's claim on the pool. Its owner appends to `tokens`; the pool does the rest."""

    tokens: "array[int]"  # Type code "I".
    salt: str | None = None
    images: dict[int, BlockImages] = field(default_factory=dict)  # By the block's index.
    adapter: str | None = None
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    hashes: list[int] = field(default_factory=list)  # Of the full blocks seen so far.
    shared: int = 0  # How many leading blocks are in the cache.
    matched: list[CachedBlock] = field(default_factory=list)  # The last match, while it waits.
    # For sliding caches: the indexes of the blocks whose pages it holds, and the block counts
    # after which a later prompt is likely to go on.
    window: range = range(0)
    checkpoints: tuple[int, ...] = ()


Prefix: TypeAlias = list[CachedBlock]


class BlockPool:
    pages: npt.NDArray[np.int32] | None = None  # Each block's place in the sliding caches, if any.

    def __init__(self, num_blocks: int, block_size: int, caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._caching = caching
        self._holders = [0] * num_blocks
        # A stack, so that a lightly used cache touches little memory.
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and not held, oldest first.
        self._by_hash: dict[int, CachedBlock] = {}
        self._by_block: dict[int, CachedBlock] = {}
        self.events: list[CacheEvent] | None = None  # Set it to a list to record changes.

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of the cache that sequences hold."""
        return 1 - self.available / self.num_blocks

    def new_table(
        self,
        token_ids: TokenIds,
        salt: str | None,
        images: Sequence[ImageSpan] = (),
        adapter: str | None = None,
    ) -> BlockTable:
        """An empty one. Any thread may ask."""
        tokens = array("I", token_ids.astype(np.uint32, copy=False).tobytes())
        table = BlockTable(tokens, salt, adapter=adapter)
        for image in images:
            for index in images_by_block([image], self.block_size):
                key = (image.file.digest, image.start - index * self.block_size)
                table.images[index] = (*table.images.get(index, ()), key)
        return table

    def cached(self) -> list[CachedBlock]:
        """The whole cache, parents first."""
        return list(self._by_hash.values())

    def match(self, table: BlockTable, limit: int) -> Prefix:
        """The cached blocks that hold the table's first tokens, `limit` tokens at most."""
        return self._walk(table, limit)

    def _walk(self, table: BlockTable, limit: int) -> Prefix:
        """A prompt may ask on every step until it fits, so this goes on from the last answer."""
        prefix, wanted = table.matched, limit // self.block_size
        while prefix and self._by_hash.get(prefix[-1].hash) is not prefix[-1]:
            prefix.pop()
        prefix += self._following(table, prefix[-1] if prefix else None, len(prefix), wanted)
        return prefix[:wanted]

    def cost(self, table: BlockTable, prefix: Prefix) -> int:
        """How far `available` falls if an empty table acquires `prefix` and then grows."""
        held = bisect_left(prefix, True, key=lambda entry: self._holders[entry.block] == 0)
        return -(-len(table.tokens) // self.block_size) - held

    def fits(self, table: BlockTable, prefix: Prefix, spare: int) -> bool:
        """Whether an empty table can start from `prefix`, and leave `spare` blocks to others."""
        return self.cost(table, prefix) + spare <= self.available

    def acquire(self, table: BlockTable, prefix: Prefix) -> None:
        """Starts an empty table with a prefix that was just matched."""
        table.blocks.fromlist([entry.block for entry in prefix])
        self._hold(table.blocks)
        table.shared = len(prefix)
        table.matched.clear()

    def grow(self, table: BlockTable) -> bool:
        """Gives the table room for all its tokens, or returns False and changes nothing."""
        missing = -(-len(table.tokens) // self.block_size) - len(table.blocks)
        if missing > 0 and missing > self.available:
            return False
        for _ in range(missing):
            if not self._empty:
                self._make_room()
            block = self._empty.pop()
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def cover(self, table: BlockTable, end: int) -> int:
        """Gives a grown table room in the sliding caches too, and says up to which token."""
        return end

    def slide(self, table: BlockTable, computed: int) -> None:
        """Takes back what the sliding layers need no more, after this many tokens."""

    def share(self, table: BlockTable, length: int, *, computed: bool) -> None:
        """Caches the full blocks among the table's first `length` tokens.

        Where the cache has one already, the table swaps its copy for that one, but only once it
        is `computed`: nobody may write to a block that others read.
        """
        if not self._caching or length // self.block_size <= table.shared:
            return
        hashes, size = self._hashes(table), self.block_size
        parent = self._by_block[table.blocks[table.shared - 1]] if table.shared else None
        for index in range(table.shared, length // self.block_size):
            own = table.blocks[index]
            entry = self._by_hash.get(hashes[index])
            if entry is None:
                tokens = table.tokens[index * size : (index + 1) * size].tobytes()
                images = table.images.get(index, ())
                entry = CachedBlock(
                    own, hashes[index], tokens, table.salt, parent, images, table.adapter
                )
                self._store(entry)
            elif computed and self._following(table, parent, index, index + 1):
                self._swap(table, index, entry)
            else:
                return
            parent = entry
            table.shared = index + 1

    def release(self, table: BlockTable) -> None:
        self._drop(reversed(table.blocks))
        del table.blocks[:]
        table.shared = 0

    def truncate(self, table: BlockTable, keep: int) -> int:
        """Evicts what follows the table's first `keep` tokens, except blocks in use.

        Continuations of the evicted blocks go too. Returns the number of blocks freed.
        """
        first = keep // self.block_size
        subtree = self._walk(table, len(table.tokens))[first : first + 1]
        for entry in subtree:
            subtree.extend(entry.children)
        idle = [entry for entry in reversed(subtree) if entry.block in self._idle]
        for entry in idle:
            self._evict(entry)
        return len(idle)

    def _hashes(self, table: BlockTable) -> list[int]:
        start = len(table.hashes) * self.block_size
        if self._caching and len(table.tokens) - start >= self.block_size:
            parent = table.hashes[-1] if table.hashes else root_hash(table.salt, table.adapter)
            fresh = np.frombuffer(table.tokens[start:], np.uint32)
            digests = {
                at: [digest for digest, _ in images]
                for at in range(len(fresh) // self.block_size if table.images else 0)
                if (images := table.images.get(len(table.hashes) + at))
            }
            table.hashes += block_hashes(fresh, self.block_size, parent, digests)
        return table.hashes

    def _following(
        self, table: BlockTable, parent: CachedBlock | None, first: int, end: int
    ) -> Prefix:
        """The cached blocks that go on from `parent` as the table's blocks `[first:end]` do.

        Each hash hit is confirmed. The parent was before, so that covers the whole prefix.
        """
        found: Prefix = []
        size, images, hashes = self.block_size, table.images, self._hashes(table)[first:end]
        tokens = iter_unpack(
            f"{4 * size}s", table.tokens[first * size : (first + len(hashes)) * size]
        )
        for index, entry, (own,) in zip(count(first), map(self._by_hash.get, hashes), tokens):
            if entry is None or entry.parent is not parent or entry.tokens != own:
                break
            if parent is None and (entry.salt, entry.adapter) != (table.salt, table.adapter):
                break
            if (entry.images or images) and entry.images != images.get(index, ()):
                break
            found.append(parent := entry)
        return found

    def _swap(self, table: BlockTable, index: int, entry: CachedBlock) -> None:
        self._hold([entry.block])
        self._drop([table.blocks[index]])
        table.blocks[index] = entry.block

    def _hold(self, blocks: Iterable[int]) -> None:
        """Takes cached blocks."""
        holders, idle = self._holders, self._idle
        for block in blocks:
            if not holders[block]:
                del idle[block]
            holders[block] += 1

    def _drop(self, blocks: Iterable[int]) -> None:
        holders, idle, cached = self._holders, self._idle, self._by_block
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block in cached:
                idle[block] = None
            else:
                self._empty.append(block)

    def _store(self, entry: CachedBlock) -> None:
        self._by_hash[entry.hash] = self._by_block[entry.block] = entry
        if entry.parent:
            entry.parent.children.add(entry)
        if self.events is not None:
            self.events.append(CacheEvent(True, entry))

    def _make_room(self) -> None:
        self._evict(self._by_block[next(iter(self._idle))])

    def _evict(self, entry: CachedBlock) -> None:
        del self._by_hash[entry.hash], self._by_block[entry.block], self._idle[entry.block]
        self._empty.append(entry.block)
        if entry.parent:
            entry.parent.children.remove(entry)
        if self.events is not None:
            self.events.append(CacheEvent(False, entry))
