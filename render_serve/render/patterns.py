"""Patterns for many words at once, and searches of long text in steps.

`re` holds the GIL until a search ends. A pattern that is searched in steps must not look around,
and no match of it may be longer than `longest`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix

from render_serve.render import deadline

STEP_CHARS = 1 << 16  # At worst 3 ms, in a text where a match could start at every character.


def search(pattern: re.Pattern[str], text: str, at: int, longest: int) -> re.Match[str] | None:
    """What `pattern.search(text, at)` gives."""
    while (stop := at + STEP_CHARS) < len(text):
        match = pattern.search(text, at, stop + longest)
        if match and match.start() < stop:
            return match
        deadline.expect(0)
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
        deadline.expect(0)
    yield from pattern.finditer(text, at)


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `words`. As a trie, so that its cost does not grow with them."""
    return re.compile(_trie(sorted(set(words))))


def _trie(words: Sequence[str]) -> str:
    if len(words) < 2:
        return re.escape(words[0]) if words else "(?!)"
    stem = commonprefix(list(words))  # noqa: RUF071  These are not paths.
    rests = [word[len(stem) :] for word in words]
    branches = (_trie(list(group)) for first, group in groupby(rests, lambda w: w[:1]) if first)
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'' if rests[0] else '?'}"
