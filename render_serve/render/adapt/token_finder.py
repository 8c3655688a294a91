"""Finds control tokens in text, and the pieces of text from which one could be put together."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix

from render_serve.render import budget
from render_serve.render.searching import matches, search

# Keys and values of a tool that templates read, and that a mark would therefore upset.
_SCHEMA_WORDS = frozenset(
    (
        *("type", "function", "name", "description", "parameters", "properties", "required"),
        *("items", "enum", "string", "number", "integer", "boolean", "array", "object"),
    )
)
_BYTES_PER_PLACE = 2048  # It gets a mark in each copy of the prompt, and then a range.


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


class TokenFinder:
    def __init__(self, tokens: Collection[str], *, bare_words: bool = False) -> None:
        """With `bare_words`, a word of a schema such as "filename" counts for <filename>."""
        self._bare_words = bare_words
        # One pattern for each first character, which memchr can rule out for most texts.
        self._by_first = {
            first: any_of(group) for first, group in groupby(sorted(tokens), lambda t: t[0])
        }
        self._longest = max(map(len, tokens), default=0)
        self._beginnings = {token[:n] for token in tokens for n in range(1, len(token))}
        self._firsts, self._lasts = tuple(self._by_first), tuple({token[-1] for token in tokens})
        self._cores = {token[1:-1].lower() for token in tokens if len(token) > 2}
        self._core = any_of(self._cores)

    def in_any(self, texts: Collection[str]) -> bool:
        """Whether `places` would find anything in one of `texts`."""
        for first, pattern in self._by_first.items():
            for text in texts:
                if first in text and (
                    search(pattern, text, 0, self._longest) or self._open_end(text, first) >= 0
                ):
                    return True
        return False

    def in_any_word(self, words: Collection[str]) -> bool:
        """Whether `word_places` would find anything in one of `words`."""
        likely = {word for edge in self._firsts + self._lasts for word in words if edge in word}
        likely.update(
            word for word in words if len(word) < self._longest and _lower(word) in self._cores
        )
        return any(map(self.word_places, likely))

    def places(self, text: str) -> set[int]:
        """The index of the first character of each token, whole or begun."""
        places = set()
        for first, pattern in self._by_first.items():
            if first in text:
                at = 0
                while match := search(pattern, text, at, self._longest):
                    budget.spend(_BYTES_PER_PLACE, "control-token text")
                    places.add(match.start())
                    at = match.start() + 1  # Tokens may overlap.
                places.add(self._open_end(text, first))
        return places - {-1}

    def word_places(self, word: str) -> set[int]:
        """For a string of a schema, which a template may put in brackets or in another case."""
        places = self.places(word)
        if word.isidentifier() and (not self._bare_words or word in _SCHEMA_WORDS):
            return places
        for match in matches(self._core, _lower(word), self._longest):
            start, stop = match.span()
            opens = start == 0 or word.endswith(self._firsts, 0, start)
            if opens and (stop == len(word) or word.startswith(self._lasts, stop)):
                budget.spend(_BYTES_PER_PLACE, "control-token text")
                places.add(start)
        return places

    def covering(self, text: str, index: int) -> Iterator[tuple[int, int]]:
        """The span of a token that covers the character at `index`, if one does."""
        for start in range(index, max(index - self._longest, -1), -1):
            pattern = self._by_first.get(text[start])
            if pattern and (match := pattern.match(text, start)) and match.end() > index:
                yield match.span()
                return

    def _open_end(self, text: str, first: str) -> int:
        """Where `text` ends in the start of a token that the next part could finish, or -1."""
        text = text.rstrip()
        at = text.find(first, -self._longest)
        while at >= 0 and text[at:] not in self._beginnings:
            at = text.find(first, at + 1)
        return at


def _lower(text: str) -> str:
    """Keeps the length, although one capital has two lower-case characters."""
    lowered = text.lower()
    return lowered if len(lowered) == len(text) else text.replace("İ", "i").lower()
