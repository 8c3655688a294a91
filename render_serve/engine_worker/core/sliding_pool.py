"""The block pool of a model whose sliding-window layers keep only their window.

A block of tokens has a page for those layers from when it is written until no window covers it.
The page then stays for as long as there is room, since a prefix is a hit only if its last window
is there. The windows where a later prompt is likely to go on are the last to go: at a sequence's
end, at its prompt's end, and where prompts part.
"""

from collections import OrderedDict

import numpy as np

from render_serve.engine_worker.core.block_pool import BlockPool, BlockTable, CachedBlock, Prefix


def window_pages(window: int, block_size: int) -> int:
    """The most that a decoding sequence holds. It gives one back only as a block fills."""
    return -(-window // block_size) + 2


class SlidingPool(BlockPool):
    def __init__(
        self, num_blocks: int, block_size: int, caching: bool, window: int, own_pages: int = 0
    ) -> None:
        """Without `own_pages`, a page takes the place of a block, so traffic decides the split."""
        super().__init__(num_blocks, block_size, caching)
        self.num_pages = own_pages or num_blocks
        self.pages = self._pages = np.zeros(num_blocks, np.int32)
        self._shared = not own_pages
        self._window = window
        self._span = window_pages(window, block_size)
        self._readers: dict[int, int] = {}  # For each block that has a page.
        self._free = self._empty if self._shared else list(reversed(range(own_pages)))
        # Blocks whose page nobody reads, oldest first.
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.available_pages if self._shared else super().available

    @property
    def available_pages(self) -> int:
        idle = len(self._passed) + len(self._kept) + (len(self._idle) if self._shared else 0)
        return len(self._free) + idle

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self.available_pages / self.num_pages)

    def match(self, table: BlockTable, limit: int) -> Prefix:
        prefix = super().match(table, limit)
        count, first = len(prefix), self._first(len(prefix))
        for index in reversed(range(count)):
            if index < first:
                break
            if prefix[index].block not in self._readers:
                count, first = index, self._first(index)
        return prefix[:count]

    def fits(self, table: BlockTable, prefix: Prefix, spare: int) -> bool:
        first = self._first(len(prefix))
        wanted = min(-(-len(table.tokens) // self.block_size) - first, self._span)
        held = sum(self._readers[entry.block] > 0 for entry in prefix[first:])
        pages = wanted - held + spare
        if self._shared:
            return super().fits(table, prefix, spare + pages)
        return pages <= self.available_pages and super().fits(table, prefix, spare)

    def acquire(self, table: BlockTable, prefix: Prefix) -> None:
        # The match may have gone further, to where only the window's pages are gone.
        forks = (len(path) for path in (prefix, table.matched) if path and path[-1].children)
        table.checkpoints = (len(table.tokens) // self.block_size, *forks)
        table.window = range(self._first(len(prefix)), len(prefix))
        for entry in prefix[table.window.start :]:
            self._read(entry.block)
        # A conversation that has gone on does not come back to the end of an earlier turn.
        parting = len(prefix) + self._span
        for index in reversed(range(len(prefix))):
            entry = prefix[index]
            if len(entry.children) > 1:
                parting = index + 1
            if entry.block in self._kept and index < parting - self._span:
                self._passed[entry.block] = self._kept.pop(entry.block)
        super().acquire(table, prefix)

    def cover(self, table: BlockTable, end: int) -> int:
        held = table.window
        stop = min(-(-end // self.block_size), held.stop + self.available_pages)
        for block in table.blocks[held.stop : stop]:
            if not self._free and self._shared:
                self._make_room()
            elif not self._free:
                self._reclaim()
            self._pages[block], self._readers[block] = self._free.pop(), 1
        table.window = range(held.start, max(held.stop, stop))
        return min(end, table.window.stop * self.block_size)

    def slide(self, table: BlockTable, computed: int) -> None:
        first = max(0, computed - self._window + 1) // self.block_size
        for index in range(table.window.start, first):
            kept = any(0 < end - index <= self._span for end in table.checkpoints)
            self._leave(table.blocks[index], self._kept if kept else self._passed)
        table.window = range(first, table.window.stop)

    def release(self, table: BlockTable) -> None:
        for index in reversed(table.window):
            self._leave(table.blocks[index], self._kept)
        table.window = range(0)
        super().release(table)

    def _first(self, blocks: int) -> int:
        """The earliest block that the token after this many blocks can see."""
        return max(0, blocks * self.block_size - self._window + 1) // self.block_size

    def _swap(self, table: BlockTable, index: int, entry: CachedBlock) -> None:
        own = table.blocks[index]
        if index in table.window and entry.block in self._readers:
            self._read(entry.block)
            self._leave(own, self._passed)
        elif index in table.window:  # So a prefix that was computed again has its window back.
            self._pages[entry.block] = self._pages[own]
            self._readers[entry.block] = self._readers.pop(own)
        super()._swap(table, index, entry)

    def _read(self, block: int) -> None:
        self._readers[block] += 1
        self._passed.pop(block, None)
        self._kept.pop(block, None)

    def _leave(self, block: int, idle: "OrderedDict[int, None]") -> None:
        self._readers[block] -= 1
        if self._readers[block] == 0:
            if block in self._by_block:
                idle[block] = None
            else:
                self._take_page(block)

    def _take_page(self, block: int) -> None:
        del self._readers[block]
        self._passed.pop(block, None)
        self._kept.pop(block, None)
        self._free.append(int(self._pages[block]))

    def _make_room(self) -> None:
        if self._shared and (self._passed or not self._idle):
            self._reclaim()
        else:
            super()._make_room()  # A kept page goes with its block.

    def _reclaim(self) -> None:
        entry: CachedBlock | None = self._by_block[block := next(iter(self._passed or self._kept))]
        self._take_page(block)
        # A tail with no page can never be a hit, and routers must not expect one.
        while entry and not entry.children and entry.block in self._idle:
            if entry.block in self._readers:
                break
            self._evict(entry)
            entry = entry.parent

    def _evict(self, entry: CachedBlock) -> None:
        if entry.block in self._readers:
            self._take_page(entry.block)
        super()._evict(entry)
