"""Which worker holds how much of a prompt. No I/O: events and the clock are passed in."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import numpy as np

from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.router.kv.events import Cleared, Event, Handle, Removed, Stored
from render_serve.router.kv.predictions import Predictions, PromptKeys

# How long a finished prompt stands in for events that may still be on their way.
EVENT_LAG_S = 1.0
# Smaller blocks, such as SGLang's single tokens, are joined: a lookup costs one hash for each.
_SMALLEST_BLOCK = 16


class WorkerCache:
    """One worker's part of the index."""

    def __init__(self, bit: int) -> None:
        self.bit = bit
        self.following = False  # Whether its events are being read.
        self.capacity: int | None = None  # In tokens.
        self.block_size = 0  # Learned from its events, so that it cannot be set wrong.
        self.group: int | None = None
        # Our hash for each of its blocks. None: no prompt of ours can match it.
        self.hashes: dict[Handle, int | None] = {}
        self.tails: dict[Handle, bytes] = {}  # For small blocks: the tokens since that hash.
        self.lost_at = -math.inf  # When it last stored blocks that could not be indexed.
        self.sent = Predictions()
        self.sent_as_text = Predictions()

    def predictions(self, keys: PromptKeys) -> Predictions:
        return self.sent_as_text if keys.as_text else self.sent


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
        return cache.following and self._clock() - cache.lost_at > self._ttl_s

    def overlaps(self, keys: PromptKeys, caches: Sequence[WorkerCache]) -> list[int]:
        """For each cache, how many of the prompt's first tokens it holds."""
        masks: dict[int, int] = defaultdict(int)
        for cache in caches:
            if cache.hashes and not keys.as_text:
                masks[cache.block_size] |= cache.bit
        found: dict[int, int] = {}
        for block_size, mask in masks.items():
            found |= self._walk(keys.blocks(block_size), block_size, mask)
        marks = keys.marks
        return [
            max(found.get(cache.bit, 0), cache.predictions(keys).overlap(marks)) for cache in caches
        ]

    def sharers(self, keys: PromptKeys, caches: Sequence[WorkerCache], tokens: int) -> int:
        """How many running requests begin with the prompt's first `tokens` tokens."""
        if not (marks := keys.marks_within(tokens)):
            return 0
        return sum(cache.predictions(keys).running(keys.marks[marks - 1]) for cache in caches)

    def _walk(self, hashes: Iterable[int], block_size: int, mask: int) -> dict[int, int]:
        """Follows the prompt for all workers at once, noting where each drops out."""
        holders, found = self._holders, {}
        for depth, block in enumerate([*hashes, -1]):
            if (left := mask & holders.get(block, 0)) != mask:
                gone, mask = mask ^ left, left
                while gone:
                    bit = gone & -gone
                    found[bit] = depth * block_size
                    gone ^= bit
                if not mask:
                    break
        return found

    def book(self, cache: WorkerCache, keys: PromptKeys) -> None:
        """The prompt counts as held from now until `release`."""
        cache.predictions(keys).hold(keys.marks)

    def release(self, cache: WorkerCache, keys: PromptKeys, computed: bool) -> None:
        if computed:
            cache.predictions(keys).remember(keys.marks, self._clock())
        cache.predictions(keys).release(keys.marks)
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
        self._remove(cache, list(cache.hashes))
        cache.group = None
        cache.lost_at = self._clock() if lost else -math.inf

    def apply(self, cache: WorkerCache, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Cleared):
                self.clear(cache)
            elif cache.group not in (None, event.group):
                continue
            elif isinstance(event, Removed):
                self._remove(cache, event.handles)
            else:
                self._store(cache, event)

    def _store(self, cache: WorkerCache, event: Stored) -> None:
        small = _SMALLEST_BLOCK % event.block_size == 0
        block_size = _SMALLEST_BLOCK if small else event.block_size
        if block_size != cache.block_size and cache.hashes:
            self.drop_events(cache, lost=True)
        orphan = event.parent is not None and event.parent not in cache.hashes
        if orphan or self.blocks + len(event.handles) > self._max_blocks:
            cache.lost_at = self._clock()
            return
        cache.block_size, cache.group = block_size, event.group
        if event.parent is None:
            parent, tail = root_hash(event.cache_salt), b""
        elif (known := cache.hashes[event.parent]) is not None:
            parent, tail = known, cache.tails.get(event.parent, b"")
        else:
            parent, tail, event = 0, b"", event._replace(foreign_from=0)
        tokens = np.concatenate([np.frombuffer(tail, np.uint32), event.token_ids])
        chain = [parent, *block_hashes(tokens, block_size, parent)]
        end, holders = len(tail) // 4, self._holders
        for position, handle in enumerate(event.handles):
            end += event.block_size
            if handle in cache.hashes:
                continue
            self.blocks += 1
            if event.foreign_from is not None and position >= event.foreign_from:
                cache.hashes[handle] = None
                continue
            block = cache.hashes[handle] = chain[end // block_size]
            if rest := end % block_size:
                cache.tails[handle] = tokens[end - rest : end].tobytes()
            else:
                holders[block] = holders.get(block, 0) | cache.bit

    def _remove(self, cache: WorkerCache, handles: Iterable[Handle]) -> None:
        holders = self._holders
        for handle in handles:
            if handle not in cache.hashes:
                continue
            self.blocks -= 1
            block = cache.hashes.pop(handle)
            if block is None or cache.tails.pop(handle, b""):
                continue
            if others := holders.get(block, 0) & ~cache.bit:
                holders[block] = others
            else:
                holders.pop(block, None)
