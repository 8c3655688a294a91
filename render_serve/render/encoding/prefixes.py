"""Remembers the work done on the beginning of a long sequence that comes back with more on it."""

import sys
import threading
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

S = TypeVar("S", str, bytes)

# The shares of `--cache-size` for the IDs of known prompts, and for those IDs as JSON.
TEXT_SHARE = 1 / 4
JSON_SHARE = 1 / 8

_PROBES = 64
_SAMPLE = 64
_ENTRY_OVERHEAD = 1024


def room(cache_bytes: int, share: float) -> int:
    """What may be stored in a share. The other half goes to holes between blocks in the heap."""
    return int(cache_bytes * share / 2)


class Known(NamedTuple, Generic[S]):
    prefix: S
    result: bytes


class PrefixCache(Generic[S]):
    """An LRU cache in which a growing sequence has one entry, which is replaced as it grows.

    An entry is filed under a short sample from near its end, taken at a multiple of `step`. So a
    look-up hashes only a few samples, and confirms a find by comparing the whole prefix.
    """

    def __init__(self, max_bytes: int, step: int = 1024) -> None:
        self.step = step
        self._max_bytes = max_bytes
        self._entries: OrderedDict[object, tuple[Known[S], int]] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def find(self, salt: str | None, sequence: S) -> Known[S] | None:
        """A known prefix that ends near the end of `sequence`."""
        if self._entries:
            last = len(sequence) - len(sequence) % self.step
            for end in range(last, max(0, last - _PROBES * self.step), -self.step):
                entry = self._entries.get((salt, end, sequence[max(0, end - _SAMPLE) : end]))
                if entry is not None and sequence.startswith(entry[0].prefix):
                    with self._lock:
                        if (key := self._key(salt, entry[0].prefix)) in self._entries:
                            self._entries.move_to_end(key)
                    return entry[0]
        return None

    def put(self, salt: str | None, known: Known[S], replaces: Known[S] | None) -> None:
        size = _ENTRY_OVERHEAD + sum(map(sys.getsizeof, (salt, *known)))
        if size > self._max_bytes // 2:
            return
        key = self._key(salt, known.prefix)
        with self._lock:
            for stale in (key, replaces and self._key(salt, replaces.prefix)):
                self._used -= self._entries.pop(stale, (None, 0))[1]
            self._entries[key] = known, size
            self._used += size
            while self._used > self._max_bytes:
                self._used -= self._entries.popitem(last=False)[1][1]

    def _key(self, salt: str | None, prefix: S) -> object:
        end = len(prefix) - len(prefix) % self.step
        return salt, end, prefix[max(0, end - _SAMPLE) : end]
