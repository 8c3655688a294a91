"""Which worker holds how much of a prompt. No I/O: events and the clock are passed in."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count

from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.router.kv.events import Cleared, Event, Handle, Removed, Stored, Unusable
from render_serve.router.kv.pages import BLOCK, Pages
from render_serve.router.kv.predictions import Predictions, PromptKeys, marks_within, subtract

# How long a finished prompt stands in for events that may still be on their way.
EVENT_LAG_S = 1.0
_HASH = 2**64 - 1


class WorkerCache:
    """One worker's part of the index."""

    def __init__(self, bit: int) -> None:
        self.bit = bit
        self.following = False  # Whether its events are being read.
        self.capacity: int | None = None  # In tokens.
        self.page_size = 0  # Learned from its events, so that it cannot be set wrong.
        self.pages: Pages | None = None  # If those are so small that they must be joined.
        self.group: int | None = None  # Which of its caches is indexed.
        self.unusable = False  # Whether it has stored blocks of a kind that is not indexed.
        self.recurrent = False  # Whether one such kind is the state of recurrent layers.
        # The adapter that prompts without one run under. Set it before any event is applied.
        self.own_adapter: str | None = None
        self.names_adapters = False  # Whether its events are known to.
        self.muddled = False  # Whether they may have passed an adapter's blocks off as the base's.
        self.block_size = BLOCK  # What is indexed: a page, or pages that were joined.
        # For each of its blocks: how many come before it, our hash of its parent (0 if it has
        # none), and our hash of it. They share an integer, which the collector need not visit.
        self.hashes: dict[Handle, int] = {}
        self.copies: dict[Handle, int] = {}  # Beyond the first.
        # Further handles for one hash of ours. With a drafter, theirs also cover the next token.
        self.twins: dict[int, int] = {}
        # For each hash, the blocks that follow it less those that have it, unless that is 0.
        self.balance: dict[int, int] = {}
        # Blocks that are gone though one that follows is not, and how many come before each.
        self.holes: dict[int, int] = {}
        self.lost_at = -math.inf  # When it last stored blocks that could not be indexed.
        self.sent = Predictions()
        self.sent_as_text = Predictions()

    @property
    def from_events(self) -> bool:
        """False too if all its events are left out, as with a model that has only windows."""
        return self.following and not self.muddled and (self.group is not None or not self.unusable)

    def root(self, event: Stored) -> int:
        """Our hash of the parent of a prompt's first block."""
        if event.adapter == self.own_adapter:
            return root_hash(event.cache_salt)
        return root_hash(event.cache_salt, event.adapter or "")  # No prompt's adapter is "".

    def predictions(self, keys: PromptKeys) -> Predictions:
        return self.sent_as_text if keys.as_text else self.sent

    def may_have_hole(self, hashes: Sequence[int]) -> bool:
        """False if it holds every one of these blocks that comes before one that it holds."""
        count = len(hashes)
        return len(self.holes) > count // 8 or any(
            depth < count and hashes[depth] == block for block, depth in self.holes.items()
        )


class KvIndex:
    """Holds at most `max_blocks` blocks from events, and a quarter as many predicted marks."""

    def __init__(self, max_blocks: int, ttl_s: float, clock: Callable[[], float]) -> None:
        self._max_blocks = max_blocks
        self._ttl_s = ttl_s
        self._clock = clock
        self._caches: list[WorkerCache] = []
        self._holders: dict[int, int] = {}  # For each block hash, one bit for each worker.
        self.blocks = 0

    def add(self) -> WorkerCache:
        taken = {cache.bit for cache in self._caches}
        cache = WorkerCache(next(1 << n for n in count() if 1 << n not in taken))
        self._caches.append(cache)
        return cache

    def discard(self, cache: WorkerCache) -> None:
        self.clear(cache)
        self._caches.remove(cache)

    def is_precise(self, cache: WorkerCache) -> bool:
        """Whether events alone say what the worker holds. Otherwise predictions are kept too."""
        return cache.from_events and self._clock() - cache.lost_at > self._ttl_s

    def wants_reports(self, cache: WorkerCache) -> bool:
        """Whether to ask the worker to report the blocks that a request reuses.

        Only once its events show no recurrent layers. With those, vLLM may reuse part of a block,
        and its scheduler then raises an exception in writing the report.
        """
        return cache.group is not None and not cache.recurrent and not self.is_precise(cache)

    def hits(self, keys: PromptKeys, caches: Sequence[WorkerCache]) -> list[int]:
        """For each cache, how many of the prompt's tokens the engine will not compute.

        It always computes the last token, for its logits, and so the whole of that token's block.
        """
        last = max(keys.length - 1, 0)
        return [
            (tokens := overlap if overlap < last else last) - tokens % (cache.page_size or BLOCK)
            for overlap, cache in zip(self.overlaps(keys, caches), caches, strict=True)
        ]

    def overlaps(self, keys: PromptKeys, caches: Sequence[WorkerCache]) -> list[int]:
        """For each cache, how many of the prompt's first tokens it holds."""
        marks = keys.marks
        if keys.as_text:
            return [cache.sent_as_text.overlap(marks) for cache in caches]
        masks: dict[int, int] = {}
        for cache in caches:
            if cache.hashes and not cache.muddled:
                masks[cache.block_size] = masks.get(cache.block_size, 0) | cache.bit
        overlaps = [cache.sent.overlap(marks) for cache in caches]
        if not masks:
            return overlaps
        places = {cache.bit: at for at, cache in enumerate(caches)}
        for block_size, mask in masks.items():
            hashes = keys.blocks(block_size, partial(self._held, mask))
            holed = sum([c.bit for c in caches if c.holes and c.may_have_hole(hashes)])
            ends = self._search(hashes, mask & ~holed) + self._walk(hashes, mask & holed)
            for blocks, bits in ends:
                tokens = blocks * block_size
                while bits and tokens:
                    bits ^= (bit := bits & -bits)
                    if overlaps[at := places[bit]] < tokens:
                        overlaps[at] = tokens
        return overlaps

    def sharers(self, keys: PromptKeys, caches: Sequence[WorkerCache], tokens: int) -> int:
        """How many running requests begin with the prompt's first `tokens` tokens."""
        if not (count := marks_within(min(tokens, keys.length))):
            return 0
        return sum([cache.predictions(keys).running(keys.marks, count) for cache in caches])

    def _held(self, mask: int, block: int) -> int:
        return mask & self._holders.get(block, 0)

    def _walk(self, hashes: Iterable[int], mask: int) -> list[tuple[int, int]]:
        """Follows the prompt for all workers at once. Returns numbers of blocks, and their bits."""
        holders, ends, depth = self._holders, [], 0
        for block in hashes if mask else ():
            if (left := mask & holders.get(block, 0)) != mask:
                ends.append((depth, mask ^ left))
                if not (mask := left):
                    break
            depth += 1
        return [*ends, (depth, mask)]

    def _search(self, hashes: Sequence[int], mask: int) -> list[tuple[int, int]]:
        """The same by bisection, for workers that have no hole in this prompt."""
        holders, ends, spans = self._holders, [], [(0, len(hashes), mask)]
        for low, high, bits in spans if mask else ():
            while low < high:
                middle = (low + high) // 2
                if not (further := bits & holders.get(hashes[middle], 0)):
                    high = middle
                    continue
                if further != bits:
                    spans.append((low, middle, bits ^ further))
                low, bits = middle + 1, further
            ends.append((low, bits))
        return ends

    def book(self, cache: WorkerCache, keys: PromptKeys) -> None:
        """The prompt counts as held from now until `release`."""
        cache.predictions(keys).hold(keys)
        if (keys.adapter or cache.own_adapter) and not cache.names_adapters:
            cache.muddled |= keys.length >= cache.page_size

    def release(self, cache: WorkerCache, keys: PromptKeys, computed: bool) -> None:
        cache.predictions(keys).release(keys, self._clock() if computed else None)
        self.expire(cache)

    def expire(self, cache: WorkerCache) -> None:
        now, share = self._clock(), self._max_blocks // (8 * len(self._caches) or 1)
        ttl_s = min(EVENT_LAG_S, self._ttl_s) if self.is_precise(cache) else self._ttl_s
        cache.sent.forget(now - ttl_s, share, cache.capacity)
        cache.sent_as_text.forget(now - self._ttl_s, share, cache.capacity)

    def clear(self, cache: WorkerCache) -> None:
        """The worker's cache is empty."""
        self.drop_events(cache)
        cache.sent.forget(math.inf)
        cache.sent_as_text.forget(math.inf)

    def drop_events(self, cache: WorkerCache, lost: bool = False) -> None:
        """Forgets what events said. With `lost`, nothing will say it again."""
        self._start_over(cache, page_size=0)
        cache.group = None
        cache.lost_at = self._clock() if lost else -math.inf

    def apply(self, cache: WorkerCache, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Cleared):
                self.clear(cache)
            elif isinstance(event, Unusable):
                cache.unusable = True
                cache.recurrent |= event.recurrent
            elif cache.group not in (None, event.group):
                continue
            elif isinstance(event, Removed):
                self._remove(cache, event)
            # A smaller size marks the start of a block, which vLLM may store for a hybrid model.
            elif event.block_size >= cache.page_size and not self._store(cache, event):
                cache.lost_at = self._clock()

    def _start_over(self, cache: WorkerCache, page_size: int) -> None:
        self.blocks -= len(cache.pages or ())
        cache.pages, cache.page_size = None, page_size
        cache.copies.clear()
        self._remove(cache, Removed(list(cache.hashes)))
        if 0 < page_size < BLOCK and BLOCK % page_size == 0:
            cache.pages = Pages(page_size)
        cache.block_size = page_size if page_size and cache.pages is None else BLOCK

    def _store(self, cache: WorkerCache, event: Stored) -> bool:
        """False if the blocks have an unknown parent, or there is no room for them."""
        if event.block_size > cache.page_size:
            self._start_over(cache, event.block_size)
        cache.group, pages = event.group, cache.pages
        if event.names_adapters:
            cache.names_adapters, cache.muddled = True, False
        # The pages of a joined block take about as much memory as its entry, and count as another.
        needed = len(event.handles) if pages is None else 2 * (len(event.token_ids) // BLOCK + 2)
        if self.blocks + needed > self._max_blocks:
            return False
        if pages is not None:
            self.blocks -= len(pages)
            joined = pages.store(event)
            self.blocks += len(pages)
            if joined is None:
                return False
            event = joined
        hashes, holders = cache.hashes, self._holders
        if event.parent is None:
            depth, parent, seed = 0, 0, cache.root(event)
        elif (entry := hashes.get(event.parent)) is None:
            return False
        else:
            depth = (entry >> 128) + 1
            parent = seed = entry & _HASH
        blocks = block_hashes(event.token_ids, event.block_size, seed)
        bit, storing = cache.bit, False
        for handle, block in zip(event.handles, blocks, strict=True):
            if (handle not in hashes) != storing:  # Between new blocks, the balance stays.
                storing = not storing
                self._shift(cache, parent, depth - 1, 1 if storing else -1)
            if storing:
                self.blocks += 1
                hashes[handle] = (depth << 64 | parent) << 64 | block
                if (others := holders.get(block, 0)) & bit:
                    cache.twins[block] = cache.twins.get(block, 0) + 1
                holders[block] = others | bit if others else bit
                if cache.holes:
                    cache.holes.pop(block, None)
            elif event.copies:
                cache.copies[handle] = cache.copies.get(handle, 0) + 1
            depth, parent = depth + 1, block
        if storing:
            self._shift(cache, parent, depth - 1, -1)
        return True

    def _remove(self, cache: WorkerCache, event: Removed) -> None:
        if (pages := cache.pages) is not None:
            self.blocks -= len(pages)
            event = pages.remove(event)
            self.blocks += len(pages)
        hashes, holders = cache.hashes, self._holders
        parent = depth = 0  # Of the block that went last. The parent's balance is yet to fall.
        due = False
        for handle in event.handles:
            if handle in cache.copies:
                subtract(cache.copies, [handle])
            elif (entry := hashes.pop(handle, None)) is not None:
                self.blocks -= 1
                if (block := entry & _HASH) in cache.twins:
                    subtract(cache.twins, [block])
                elif others := holders.pop(block) ^ cache.bit:
                    holders[block] = others
                # A prompt goes from its end, and then the two changes cancel.
                if not due or block != parent or block in cache.balance:
                    if due:
                        self._shift(cache, parent, depth - 1, -1)
                    self._shift(cache, block, entry >> 128, 1)
                parent, depth, due = entry >> 64 & _HASH, entry >> 128, True
        if due:
            self._shift(cache, parent, depth - 1, -1)

    def _shift(self, cache: WorkerCache, block: int, depth: int, more: int) -> None:
        """Changes a block's balance. The parent of a first block is 0, and is no hole."""
        if balance := cache.balance.pop(block, 0) + more:
            cache.balance[block] = balance
        if balance > 0 and block and not self._held(cache.bit, block):
            cache.holes[block] = depth
        elif cache.holes:
            cache.holes.pop(block, None)
