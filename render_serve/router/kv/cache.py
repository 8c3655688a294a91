"""One worker's part of the index, and how each event changes it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.router.kv.chains import Chain
from render_serve.router.kv.events import (
    GPU,
    GROUPS,
    Handle,
    Offloaded,
    Removed,
    Sparse,
    Stored,
)
from render_serve.router.kv.pages import BLOCK, Pages
from render_serve.router.kv.places import HASH, Holders, Places
from render_serve.router.kv.predictions import Predictions, PromptKeys, subtract
from render_serve.router.kv.reuse import loadable, resumable


class Finished(NamedTuple):
    """A prompt with images, for whose blocks events have yet to vouch."""

    time: float
    marks: Chain
    last_block: int


class WorkerCache:
    """Its first full-attention group on the GPU lies in `hashes`, and all else in `places`."""

    def __init__(self, bit: int, holders: Holders) -> None:
        self.bit = bit
        self._all_holders, self._holders = holders, holders[GPU]  # Shared by all workers.
        self.counted = 0  # What the index has counted for it, which is no less than its size.
        self.following = False  # Whether its events are being read.
        self.capacity: int | None = None  # In tokens.
        self.page_size = 0  # Learned from its events, so that it cannot be set wrong.
        self.pages: Pages | None = None  # If those are so small that they must be joined.
        self.group: int | None = None  # Which of its caches `hashes` has.
        self.unusable = False  # Whether it has stored blocks that serve no prefix alone.
        self.recurrent = False  # Whether some of those are the states of recurrent layers.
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
        self.places: Places | None = None  # Only with other groups or tiers.
        self._report = False, GROUPS  # The last answer of `is_report`, and for which group.
        self.lost_at = -math.inf  # When it last stored blocks that could not be indexed.
        self.sent = Predictions()
        self.sent_as_text = Predictions()
        # Events may have an image under a name of the engine's own. Then a prompt that the worker
        # has just computed is missing from `hashes`, and is predicted in their place.
        self.finished: list[Finished] = []
        self.unnamed = Predictions()

    @property
    def from_events(self) -> bool:
        """False too if all its events are left out, as with a model that has only windows."""
        return self.following and not self.muddled and (self.group is not None or not self.unusable)

    def predictions(self, keys: PromptKeys) -> Predictions:
        return self.sent_as_text if keys.as_text else self.sent

    def may_have_hole(self, hashes: Sequence[int]) -> bool:
        """False if it holds every one of these blocks that comes before one that it holds."""
        count = len(hashes)
        return len(self.holes) > count // 8 or any(
            depth < count and hashes[depth] == block for block, depth in self.holes.items()
        )

    def reuse(self, hashes: Sequence[int], held: int, length: int) -> tuple[int, int]:
        """A prompt's hit and its discounted worth, if `hashes` has its first `held` blocks."""
        places, size, last = self.open_places(), self.block_size, max(length - 1, 0)
        near = min(held * size, last)
        start, near = near // size, near - near % self.page_size
        if start and places.needs:
            start = resumable(places, hashes, size, start)
            near = start * size
        end, credit = loadable(places, hashes, size, start, length) if places.offloads else (0, 0)
        if end <= start:
            return near, near
        hit = min(end * size, last)
        if not places.chunked:  # vLLM computes only the last token of a prompt that it has loaded.
            hit -= hit % self.page_size
        return hit, near + round(credit * (hit - near))

    def size(self) -> int:
        """What it counts for against the index's limit."""
        places = 0 if self.places is None else self.places.size()
        return len(self.hashes) + len(self.pages or ()) + places

    def start_over(self, page_size: int) -> None:
        joins = 0 < page_size < BLOCK and BLOCK % page_size == 0
        if self.page_size or joins or not page_size:  # Other groups may be heard of first.
            self.close_places()
        self.pages, self.page_size = Pages(page_size) if joins else None, page_size
        self.copies.clear()
        self._remove(list(self.hashes))
        self.block_size = page_size if page_size and not joins else BLOCK

    def learn(self, event: Stored) -> None:
        """Takes the event's group and page size for those of `hashes`."""
        if event.block_size > self.page_size:
            self.start_over(event.block_size)
        self.group = event.group
        if self.places is not None:
            self.places.set_main(event.group)
        if event.names_adapters:
            self.names_adapters, self.muddled = True, False

    def open_places(self) -> Places:
        if self.places is None:
            self.places = Places(self.hashes, self.bit, self._all_holders)
            if self.group is not None:
                self.places.set_main(self.group)
        return self.places

    def close_places(self) -> None:
        if self.places is not None:
            self.places.shed(self.places.sheddable())
            self.places = None

    def is_report(self, event: Sparse, asked: bool) -> bool:
        """Whether a hybrid model's event only reports what was reused. It must be shown them all.

        That looks like a store from a prompt's start, and even lists the window's blocks that are
        gone. Unless reports were `asked` for, it is one only if every group could resume there. A
        request has an event for each group in turn, and the first decides, before it has effect.
        """
        report, group = self._report
        if not event.from_start:
            report = False
        elif event.group <= group:
            report = asked or (bool(self.open_places().needs) and self._resumes_after(event))
        self._report = report, event.group
        return report

    def store_sparse(self, event: Sparse, report: bool) -> None:
        handles = event.handles
        if report:
            handles = handles[min((1 - event.window) // event.block_size, -1) :]
        self.open_places().store(self._names(handles), event.group, copies=not report)

    def offload(self, event: Offloaded) -> None:
        content = event.content
        if content and not self.page_size:
            self.learn(content)
        places, handles = self.open_places(), self._names(event.handles)
        places.chunked, entries = event.chunked, list(map(places.entry, handles))
        # Tokens are the last resort, since vLLM's come without their salt and images.
        if content and not all(entries) and content.block_size == self.block_size:
            hashed = self._entries(content, places)[-len(entries) :] or entries
            entries = [known or new for known, new in zip(entries, hashed, strict=True)]
        for handle, entry in zip(handles, entries, strict=True):
            if entry or self.pages is None:  # Most small pages end no block.
                places.offload(handle, event.group, event.tier, entry)

    def store(self, event: Stored) -> bool:
        """False if the blocks have an unknown parent."""
        if (pages := self.pages) is not None:
            if (joined := pages.store(event)) is None:
                return False
            event = joined
        hashes, holders = self.hashes, self._holders
        if event.parent is None:
            depth, parent, seed = 0, 0, self._root(event)
        elif (entry := hashes.get(event.parent)) is None:
            return False
        else:
            depth = (entry >> 128) + 1
            parent = seed = entry & HASH
        blocks = _hashes(event, seed)
        bit, storing = self.bit, False
        for handle, block in zip(event.handles, blocks, strict=True):
            if (handle not in hashes) != storing:  # Between new blocks, the balance stays.
                storing = not storing
                self._shift(parent, depth - 1, 1 if storing else -1)
            if storing:
                hashes[handle] = (depth << 64 | parent) << 64 | block
                if (others := holders.get(block, 0)) & bit:
                    self.twins[block] = self.twins.get(block, 0) + 1
                holders[block] = others | bit if others else bit
                if self.holes:
                    self.holes.pop(block, None)
            elif event.copies:
                self.copies[handle] = self.copies.get(handle, 0) + 1
            depth, parent = depth + 1, block
        if storing:
            self._shift(parent, depth - 1, -1)
        if self.places is not None:
            self.places.identify(event.handles)
        return True

    def remove(self, event: Removed) -> None:
        if event.tier != GPU or event.group != self.group:
            if self.places is not None and event.group < GROUPS:
                self.places.remove(self._names(event.handles), event.group, event.tier)
            return
        if self.pages is not None:
            event = self.pages.remove(event)
        if self.places is not None:
            self.places.remember(event.handles)
        self._remove(event.handles)

    def _remove(self, handles: Sequence[Handle]) -> None:
        hashes, holders = self.hashes, self._holders
        parent = depth = 0  # Of the block that went last. The parent's balance is yet to fall.
        due = False
        for handle in handles:
            if handle in self.copies:
                subtract(self.copies, [handle])
            elif (entry := hashes.pop(handle, None)) is not None:
                if (block := entry & HASH) in self.twins:
                    subtract(self.twins, [block])
                elif others := holders.pop(block) ^ self.bit:
                    holders[block] = others
                # A prompt goes from its end, and then the two changes cancel.
                if not due or block != parent or block in self.balance:
                    if due:
                        self._shift(parent, depth - 1, -1)
                    self._shift(block, entry >> 128, 1)
                parent, depth, due = entry >> 64 & HASH, entry >> 128, True
        if due:
            self._shift(parent, depth - 1, -1)

    def _shift(self, block: int, depth: int, more: int) -> None:
        """Changes a block's balance. The parent of a first block is 0, and is no hole."""
        if balance := self.balance.pop(block, 0) + more:
            self.balance[block] = balance
        if balance > 0 and block and not self.bit & self._holders.get(block, 0):
            self.holes[block] = depth
        elif self.holes:
            self.holes.pop(block, None)

    def _root(self, event: Stored) -> int:
        """Our hash of the parent of a prompt's first block."""
        if event.adapter == self.own_adapter:
            return root_hash(event.cache_salt)
        return root_hash(event.cache_salt, event.adapter or "")  # No prompt's adapter is "".

    def _names(self, handles: Sequence[Handle]) -> Sequence[Handle]:
        """As `hashes` would have them."""
        return handles if self.pages is None else list(map(hash, handles))

    def _entries(self, event: Stored, places: Places) -> list[int]:
        """What `hashes` would hold for these blocks. Empty if their parent is unknown."""
        if event.parent is None:
            first, seed = 0, self._root(event)
        elif entry := places.entry(event.parent):
            first, seed = (entry >> 128) + 1, entry & HASH
        else:
            return []
        blocks = _hashes(event, seed)
        return [depth << 128 | block for depth, block in enumerate(blocks, first)]

    def _resumes_after(self, event: Sparse) -> bool:
        step = max(self.block_size // event.block_size, 1)
        span = max(event.block_size // self.block_size, 1)  # Only the last of these is known.
        entries = map(self.hashes.get, self._names(event.handles[step - 1 :: step]))
        blocks = [(entry or 0) & HASH for entry in entries for _ in range(span)]
        end = len(blocks)
        return (
            0 not in blocks
            and 0 < resumable(self.open_places(), blocks, self.block_size, end) == end
        )


def _hashes(event: Stored, parent: int) -> list[int]:
    digests: dict[int, list[str]] = {}
    for block, digest, _ in event.images:
        digests.setdefault(block, []).append(digest)
    return block_hashes(event.token_ids, event.block_size, parent, digests)
