"""Which worker holds how much of a prompt. No I/O: events and the clock are passed in."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count

from render_serve.router.kv.cache import Finished, WorkerCache
from render_serve.router.kv.events import (
    GPU,
    RECURRENT,
    WHOLE_PREFIX,
    Cleared,
    Event,
    Offloaded,
    Removed,
    Sparse,
    Stored,
)
from render_serve.router.kv.pages import BLOCK
from render_serve.router.kv.places import Holders
from render_serve.router.kv.predictions import PromptKeys, marks_within

__all__ = ["EVENT_LAG_S", "KvIndex", "WorkerCache"]

# How long a finished prompt stands in for events that may still be on their way.
EVENT_LAG_S = 1.0
_SHED = 1024  # A full index frees up to this many blocks more than it needs, so as to do so seldom.


class KvIndex:
    """Holds at most `max_blocks` blocks from events, and 3/8 as many predicted marks."""

    def __init__(self, max_blocks: int, ttl_s: float, clock: Callable[[], float]) -> None:
        self._max_blocks = max_blocks
        self._ttl_s = ttl_s
        self._clock = clock
        self._caches: list[WorkerCache] = []
        self._all_holders: Holders = {}, {}, {}
        self._holders = self._all_holders[GPU]
        self.blocks = 0

    def add(self) -> WorkerCache:
        taken = {cache.bit for cache in self._caches}
        cache = WorkerCache(next(1 << n for n in count() if 1 << n not in taken), self._all_holders)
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
        """For each cache, how many of the prompt's tokens the engine will not compute."""
        return self.weigh(keys, caches)[0]

    def weigh(self, keys: PromptKeys, caches: Sequence[WorkerCache]) -> tuple[list[int], list[int]]:
        """The `hits`, and the same with a discount on the tokens that must be loaded first.

        An engine always computes the last token, for its logits, and so the whole of its block.
        """
        last, (overlaps, spread) = max(keys.length - 1, 0), self._match(keys, caches)
        hits = [
            (tokens := overlap if overlap < last else last) - tokens % (cache.page_size or BLOCK)
            for overlap, cache in zip(overlaps, caches, strict=True)
        ]
        credits = hits.copy() if spread else hits
        for at, hashes, blocks in spread:
            hit, credit = caches[at].reuse(hashes, blocks, keys.length)
            hits[at], credits[at] = max(hits[at], hit), max(hits[at], credit)
        return hits, credits

    def overlaps(self, keys: PromptKeys, caches: Sequence[WorkerCache]) -> list[int]:
        """For each cache, how many of the prompt's tokens its first group has on the GPU."""
        overlaps, spread = self._match(keys, caches)
        for at, _, blocks in spread:
            overlaps[at] = max(overlaps[at], blocks * caches[at].block_size)
        return overlaps

    def _match(
        self, keys: PromptKeys, caches: Sequence[WorkerCache]
    ) -> tuple[list[int], list[tuple[int, Sequence[int], int]]]:
        """The overlaps, but only as predicted for caches with other groups or tiers.

        For each of those: its position, the prompt's hashes, and how many of them it holds.
        """
        marks = keys.marks
        if keys.as_text:
            return [cache.sent_as_text.overlap(marks) for cache in caches], []
        masks: dict[int, int] = {}
        positions: dict[int, int] = {}
        overlaps: list[int] = []
        with_holes, spread = [], []
        with_places = with_tiers = 0
        for cache in caches:
            if (cache.hashes or cache.places) and not cache.muddled:
                bit, size = cache.bit, cache.block_size
                masks[size] = masks[size] | bit if size in masks else bit
                positions[bit] = len(overlaps)
                if cache.holes:
                    with_holes.append(cache)
                if cache.places:
                    with_places |= bit
                    with_tiers |= cache.places.offloads and bit
            overlaps.append(cache.sent.overlap(marks))
        if keys.images:
            overlaps = [*map(max, overlaps, [cache.unnamed.overlap(marks) for cache in caches])]
        for block_size, mask in masks.items():
            # Of an offloaded chunk only the end is known, so a miss before it says nothing.
            held = None if mask & with_tiers else partial(self._held, mask)
            hashes: Sequence[int] = keys.blocks(block_size, held)
            holed = sum([c.bit for c in with_holes if c.may_have_hole(hashes)]) if with_holes else 0
            ends = self._search(hashes, mask & ~holed)
            if holed:
                ends += self._walk(hashes, mask & holed)
            if with_places:
                for blocks, bits in ends:
                    spread += [(positions[b], hashes, blocks) for b in _each(bits & with_places)]
                ends = [(blocks, bits & ~with_places) for blocks, bits in ends]
            for blocks, bits in ends:
                tokens = blocks * block_size
                while bits and tokens:
                    bits ^= (bit := bits & -bits)
                    if overlaps[at := positions[bit]] < tokens:
                        overlaps[at] = tokens
        return overlaps, spread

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
        now = self._clock()
        cache.predictions(keys).release(keys, now if computed else None)
        if keys.images and computed and not keys.as_text:
            size = cache.block_size
            count = (keys.length - 1) // size
            shown = count * size > keys.images[0].start
            if shown and not self._held(cache.bit, last := keys.blocks(size)[count - 1]):
                cache.finished.append(Finished(now, keys.marks, last))
        self.expire(cache)

    def expire(self, cache: WorkerCache) -> None:
        now, share = self._clock(), self._max_blocks // (8 * len(self._caches) or 1)
        ttl_s = min(EVENT_LAG_S, self._ttl_s) if self.is_precise(cache) else self._ttl_s
        cache.sent.forget(now - ttl_s, share, cache.capacity)
        cache.sent_as_text.forget(now - self._ttl_s, share, cache.capacity)
        while cache.finished and cache.finished[0].time < now - EVENT_LAG_S:
            time, marks, _ = cache.finished.pop(0)
            if cache.from_events:
                cache.unnamed.remember(marks, time)
        if cache.unnamed:
            cache.unnamed.forget(now - self._ttl_s, share, cache.capacity)

    def clear(self, cache: WorkerCache) -> None:
        """The worker's cache is empty."""
        self.drop_events(cache)
        cache.sent.forget(math.inf)
        cache.sent_as_text.forget(math.inf)
        cache.unnamed.forget(math.inf)
        cache.finished.clear()

    def drop_events(self, cache: WorkerCache, lost: bool = False) -> None:
        """Forgets what events said. With `lost`, nothing will say it again."""
        cache.start_over(page_size=0)
        self._count(cache)
        cache.group = None
        cache.lost_at = self._clock() if lost else -math.inf

    def apply(self, cache: WorkerCache, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Removed):
                cache.remove(event)
            elif isinstance(event, Stored) and cache.group in (None, event.group):
                # A smaller size marks the start of a block, which vLLM may store for hybrids.
                if event.block_size >= cache.page_size and not self._store(cache, event):
                    cache.lost_at = self._clock()
            elif isinstance(event, (Stored, Sparse)):
                self._store_beside(cache, _as_sparse(event) if isinstance(event, Stored) else event)
            elif isinstance(event, Offloaded):
                cache.unusable = True
                if self._make_room(cache, len(event.handles)):
                    cache.offload(event)
            elif isinstance(event, Cleared):
                self.clear(cache)
            else:
                cache.unusable = True
        if cache.group is None:  # Without full attention, no block's place in a prompt is known.
            cache.close_places()
        if cache.finished:
            cache.finished = [f for f in cache.finished if not self._held(cache.bit, f.last_block)]
        self._count(cache)

    def _store(self, cache: WorkerCache, event: Stored) -> bool:
        """False if the blocks have an unknown parent, or there is no room for them."""
        if event.block_size > cache.page_size or not cache.names_adapters:
            cache.learn(event)
        # Where one group lacks a prompt's start, the others compute it again and hold it twice.
        if cache.places and (cache.places.needs or cache.recurrent):
            event = event._replace(copies=not self._is_report(cache, _as_sparse(event)))
        # The pages of a joined block take about as much memory as its entry, and count as another.
        joined = cache.pages is not None
        needed = 2 * (len(event.token_ids) // BLOCK + 2) if joined else len(event.handles)
        return self._make_room(cache, needed) and cache.store(event)

    def _store_beside(self, cache: WorkerCache, event: Sparse) -> None:
        cache.unusable = True
        cache.recurrent |= event.window == RECURRENT
        cache.open_places().learn(event)
        report = self._is_report(cache, event)
        if self._make_room(cache, len(event.handles)):
            cache.store_sparse(event, report)
        else:
            cache.lost_at = self._clock()

    def _is_report(self, cache: WorkerCache, event: Sparse) -> bool:
        asked = not cache.recurrent and self._clock() - cache.lost_at <= self._ttl_s
        return cache.is_report(event, asked)

    def _count(self, cache: WorkerCache) -> None:
        size = cache.size()
        self.blocks += size - cache.counted
        cache.counted = size

    def _make_room(self, cache: WorkerCache, needed: int) -> bool:
        """Counts that many more blocks, until the batch ends.

        Offloaded blocks give way, first those of the worker with the most: storage may never
        announce a removal, and would fill the index for good.
        """
        if self.blocks + needed > self._max_blocks:
            self._count(cache)
        while (excess := self.blocks + needed - self._max_blocks) > 0:
            tiered = [(c.places.sheddable(), c) for c in self._caches if c.places]
            if sum([blocks for blocks, _ in tiered]) < excess:
                return False
            _, largest = max(tiered, key=lambda pair: pair[0])
            largest.open_places().shed(excess + min(_SHED, self._max_blocks // 64))
            self._count(largest)
        self.blocks += needed
        cache.counted += needed
        return True


def _each(bits: int) -> Iterator[int]:
    while bits:
        bits ^= (bit := bits & -bits)
        yield bit


def _as_sparse(event: Stored) -> Sparse:
    from_start = event.parent is None
    return Sparse(event.handles, event.group, event.block_size, WHOLE_PREFIX, from_start)
