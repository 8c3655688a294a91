"""Finds stop strings in text that arrives in pieces."""

import re
from collections.abc import Sequence


class StopFilter:
    """Passes text on, but for an ending that may turn out to begin a stop string."""

    __slots__ = ("_first", "_include", "_longest", "_stops", "held", "met")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        """`stops` holds at least one string, and no empty one."""
        self._stops = stops
        self._include = include
        self._longest = max(map(len, stops))
        self._first = re.compile(f"[{re.escape(''.join(sorted({stop[0] for stop in stops})))}]")
        self.held = ""
        self.met: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        seen, text = len(self.held), self.held + text
        if self._first.search(text) is None:
            self.held = ""
            return text
        # The stop that ends first wins, as it would if the text came one character at a time.
        hits = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if hits and may_stop:
            end, start = min(hits)
            self.held, self.met = "", text[start:end]
            return text[: end if self._include else start]
        for candidate in self._first.finditer(text, max(0, len(text) - self._longest + 1)):
            ending = text[candidate.start() :]
            if any(stop.startswith(ending) for stop in self._stops):
                self.held = ending
                return text[: candidate.start()]
        self.held = ""
        return text

    def finish(self) -> str:
        text, self.held = self.held, ""
        return text
