"""The IDs of pieces of text, and of the beginnings of prompts, that were encoded before."""

import itertools
import sys
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from render_serve.protocol.rendered import Segment

# What `getsizeof` leaves out: the allocator's headers, and a slot in a table that has just grown.
_ENTRY_OVERHEAD = 144
_SCOPE_OVERHEAD = 512
_NOTHING: dict[str, bytes] = {}
_PREFIX_OVERHEAD = 1024
_SEGMENT_OVERHEAD = 1280
_ID_BYTES = 4 + 7 + 1  # Packed, as JSON, and in block hashes.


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

    def before(self, end: int, text: str, literal: Sequence[tuple[int, int]]) -> "Prefix | None":
        """As much of it as holds for `text`, which has the same characters up to `end`."""
        for old, new in itertools.zip_longest(self.literal, literal, fillvalue=(end, end)):
            if old != new:
                end = min(end, old[0], new[0])
                break
        count, chars, margin = len(self.segments), self.chars, len(self.following)
        while count and chars + margin > end:
            count -= 1
            chars -= len(self.segments[count].text or "")
        if not count:
            return None
        earlier = [span for span in self.literal if span[0] < chars]
        return Prefix(self.segments[:count], chars, text[chars : chars + margin], earlier)

    @property
    def size(self) -> int:
        size = _PREFIX_OVERHEAD + len(self.literal) * _ENTRY_OVERHEAD
        for segment in self.segments:
            size += _SEGMENT_OVERHEAD + sys.getsizeof(segment.text) + len(segment.ids) * _ID_BYTES
        return size
