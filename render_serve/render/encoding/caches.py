"""The IDs of pieces of text, and of the beginnings of prompts, that were encoded before."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from render_serve.protocol.rendered import Segment

# What `getsizeof` leaves out: the allocator's headers, and a slot in a table that has just grown.
_ENTRY_OVERHEAD = 144
_SCOPE_OVERHEAD = 512
_NOTHING: dict[str, bytes] = {}
_PROBES = 64
_SAMPLE = 64
_PREFIX_OVERHEAD = 1024
_SEGMENT_OVERHEAD = 384
_ID_BYTES = 4 + 7  # Packed, and as JSON.


class PieceCache:
    """Maps a text to its packed IDs, within a scope. Scopes share nothing.

    There are two generations of half the size each. When the young one is full, the old one is
    dropped; a hit in the old one moves to the young one. Unlike an LRU list, this needs no
    bookkeeping on most hits, and memory is freed in the order in which it was taken.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[Hashable, dict[str, bytes]] = {}
        self._old: dict[Hashable, dict[str, bytes]] = {}
        self._used = 0
        self._lock = threading.Lock()

    def get(self, scope: Hashable, texts: list[str]) -> list[bytes | None]:
        found = list(map(self._young.get(scope, _NOTHING).get, texts))
        if (old := self._old.get(scope)) and None in found:
            moved = {}
            for at, text in enumerate(texts):
                if found[at] is None and (ids := old.get(text)) is not None:
                    found[at] = moved[text] = ids
            self.put(scope, moved.items())
        return found

    def put(self, scope: Hashable, entries: Iterable[tuple[str, bytes]]) -> None:
        # A caller's salt is part of the scope, and may be long.
        scope_bytes = _SCOPE_OVERHEAD + 4 * len(repr(scope))
        largest = self._generation_bytes // 4 - scope_bytes
        with self._lock:
            table = self._young.get(scope)
            for text, ids in entries:
                size = sys.getsizeof(text) + len(ids) + _ENTRY_OVERHEAD
                if size > largest:
                    continue
                if self._used + size + scope_bytes > self._generation_bytes:
                    self._old, self._young, self._used, table = self._young, {}, 0, None
                if table is None:
                    table = self._young[scope] = {}
                    self._used += scope_bytes
                table[text] = ids
                self._used += size


class Prefix(NamedTuple):
    """The segments that a prompt began with, and what else their IDs depend on."""

    segments: tuple[Segment, ...]
    chars: int  # Their length.
    following: str  # The next few characters, which start with an added token.
    literal: Sequence[tuple[int, int]]  # The ranges in them that were encoded as plain text.

    def begins(self, text: str, literal: Sequence[tuple[int, int]]) -> bool:
        at = 0
        for piece in (*(segment.text or "" for segment in self.segments), self.following):
            if not text.startswith(piece, at):
                return False
            at += len(piece)
        return [span for span in literal if span[0] < at] == self.literal


class PrefixCache:
    """An LRU cache in which a growing conversation has one entry, which is replaced as it grows.

    An entry is filed under a short sample from near its end, taken at a multiple of `step`. So a
    look-up hashes only a few samples, and confirms a find by comparing the whole prefix.
    """

    def __init__(self, max_bytes: int, step: int) -> None:
        self._step = step
        self._max_bytes = max_bytes
        self._entries: OrderedDict[object, tuple[Prefix, int]] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def find(
        self, salt: str | None, text: str, literal: Sequence[tuple[int, int]]
    ) -> Prefix | None:
        """A known prefix that ends near the end of `text`."""
        ends = range(len(text), 0, -self._step) if self._entries else range(0)
        for end in ends[:_PROBES]:
            entry = self._entries.get(key := self._key(salt, text, end))
            if entry is not None and entry[0].begins(text, literal):
                with self._lock:
                    if key in self._entries:
                        self._entries.move_to_end(key)
                return entry[0]
        return None

    def put(self, salt: str | None, text: str, prefix: Prefix, replaces: Prefix | None) -> None:
        """Both prefixes are those of `text`."""
        size = _PREFIX_OVERHEAD + sys.getsizeof(salt) + len(prefix.literal) * _ENTRY_OVERHEAD
        for segment in prefix.segments:
            size += _SEGMENT_OVERHEAD + sys.getsizeof(segment.text) + len(segment.ids) * _ID_BYTES
        if size > self._max_bytes // 2:
            return
        key = self._key(salt, text, prefix.chars)
        with self._lock:
            for stale in (key, replaces and self._key(salt, text, replaces.chars)):
                self._used -= self._entries.pop(stale, (None, 0))[1]
            self._entries[key] = prefix, size
            self._used += size
            while self._used > self._max_bytes:
                self._used -= self._entries.popitem(last=False)[1][1]

    def _key(self, salt: str | None, text: str, end: int) -> object:
        end -= end % self._step
        return salt, end, text[max(0, end - _SAMPLE) : end]
