"""What is kept for texts and bodies that are likely to come back longer."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_SAMPLE = 64
_ENTRY_OVERHEAD = 1024
# Newcomers that are only noted for each one that is kept, while those of their kind go unused.
_PASSED_OVER = 7
# A newcomer that is used earns two others a place, so keeping resumes soon after a flood.
_EARNED, _MOST_EARNED = 2, 32


class Place(NamedTuple):
    salt: str | None
    offset: int
    sample: Hashable


@dataclass(slots=True)
class _Entry:
    value: Any  # None notes that something was seen.
    size: int
    came_back: bool  # Before it was kept.
    used: bool = False


class Beginnings:
    """An LRU cache in which a growing conversation has one entry, which is replaced as it grows.

    An entry is filed under a short sample from near its end, taken at a multiple of `step`. So a
    look-up hashes only a few samples, and the caller confirms a find by comparing the whole.
    """

    def __init__(self, max_bytes: int, step: int) -> None:
        self.has_salts = False
        self.step = step
        self._max_bytes = max_bytes
        self._entries: OrderedDict[object, _Entry] = OrderedDict()
        self._used = 0
        self._to_pass_over = {False: 0, True: 0}
        self._earned = 0
        self._lock = threading.Lock()

    def place(self, salt: str | None, data: str | bytes, end: int, start: int = 0) -> Place:
        """Where to file what is known of `data[start:end]`."""
        end -= (end - start) % self.step
        return Place(salt, end - start, data[max(start, end - _SAMPLE) : end])

    def find(
        self, salt: str | None, data: str | bytes, start: int = 0
    ) -> Iterator[tuple[Place, Any]]:
        """What may be known of a beginning of `data[start:]`, longest first. None: it was seen."""
        entries, step = self._entries, self.step
        for offset in range((len(data) - start) // step * step, 0, -step) if entries else ():
            end = start + offset
            key = salt, offset, data[end - _SAMPLE if offset > _SAMPLE else start : end]
            if (entry := entries.get(key)) is not None:
                with self._lock:
                    if not entry.used and entry.value is not None:
                        self._earned = min(self._earned + _EARNED, _MOST_EARNED)
                    entry.used = True
                    if key in entries:
                        entries.move_to_end(key)
                yield Place(*key), entry.value

    def admits(self, place: Place, came_back: bool) -> bool:
        """Whether to keep a newcomer. If not, it is noted, to be known when it comes back.

        Prompts that never return would push out those that do. And with more conversations than
        fit, each would be dropped just before its next turn.
        """
        if self._earned > 0 and not came_back:
            self._earned -= 1
            return True
        self._to_pass_over[came_back] -= 1
        if passed_over := self._to_pass_over[came_back] >= 0:
            self.put(place, None, 0)
        return not passed_over

    def put(self, place: Place, value: Any, size: int, replaces: Place | None = None) -> None:
        size += _ENTRY_OVERHEAD + sys.getsizeof(place.salt)
        with self._lock:
            if value is None and place in self._entries:
                return
            stale = [self._entries.pop(at) for at in {place, replaces} if at in self._entries]
            self._used -= sum([entry.size for entry in stale])
            if size > self._max_bytes // 2:
                return
            self.has_salts |= place.salt is not None
            grew = any(entry.value is not None for entry in stale)
            self._entries[place] = _Entry(value, size, replaces is not None, grew)
            self._used += size
            while self._used > self._max_bytes:
                dropped = self._entries.popitem(last=False)[1]
                self._used -= dropped.size
                if dropped.value is not None:
                    self._to_pass_over[dropped.came_back] = 0 if dropped.used else _PASSED_OVER
