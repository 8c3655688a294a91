"""Searches long text in steps, because `re` holds the GIL until a search ends.

A pattern here must not look around, and no match of it may be longer than `longest`.
"""

import re
from collections.abc import Iterator

from render_serve.render import hurry

STEP_CHARS = 1 << 16  # At worst 3 ms, in a text where a match could start at every character.


def search(pattern: re.Pattern[str], text: str, at: int, longest: int) -> re.Match[str] | None:
    """What `pattern.search(text, at)` gives."""
    while (stop := at + STEP_CHARS) < len(text):
        match = pattern.search(text, at, stop + longest)
        if match and match.start() < stop:
            return match
        hurry.expect(0)
        at = stop
    return pattern.search(text, at)


def matches(pattern: re.Pattern[str], text: str, longest: int) -> Iterator[re.Match[str]]:
    """What `pattern.finditer(text)` gives."""
    at = 0
    while (stop := at + STEP_CHARS) < len(text):
        start, at = at, stop
        for match in pattern.finditer(text, start, stop + longest):
            if match.start() >= stop:
                break
            at = max(stop, match.end())
            yield match
        hurry.expect(0)
    yield from pattern.finditer(text, at)
