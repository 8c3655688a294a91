"""The IDs of pieces of text that were encoded before."""

import sys
import threading
from collections.abc import Hashable, Iterable

# What `getsizeof` leaves out: the allocator's headers, and a slot in a table that has just grown.
_ENTRY_OVERHEAD = 144
_SCOPE_OVERHEAD = 512
_NOTHING: dict[str, bytes] = {}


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
