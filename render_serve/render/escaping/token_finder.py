"""Finds control tokens in text, and text that would become one on its way to the model.

JSON escapes are decoded, a template may erase a word, and a tokenizer may normalise characters.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import Unigram

from render_serve.render import budget
from render_serve.render.patterns import any_of, matches, search

# Keys and values of a tool that templates read, and that a mark would therefore upset.
_SCHEMA_WORDS = frozenset(
    (
        *("type", "function", "name", "description", "parameters", "properties", "required"),
        *("items", "enum", "string", "number", "integer", "boolean", "array", "object"),
    )
)
_BYTES_PER_PLACE = 2048  # It gets a mark in each copy of the prompt, and then a range.
# Besides capitals, what normalisers are known to turn into a character of a token, or to erase.
_FOLDED = "＜［｜é \u212a\x01\u200b"
_BYTES_PER_ORIGIN = 64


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


class TextEdits(NamedTuple):
    """What a template does to the text of users and tools."""

    erases: Sequence[str] = ()
    decodes_json: bool = False
    brackets_keys: bool = False  # It writes <key> for a key of a schema.


class Rewrite:
    """Replaces each of some strings, and can say where each character then came from."""

    def __init__(self, table: Mapping[str, str], pattern: re.Pattern[str] | None = None) -> None:
        self._table = table
        self._pattern = pattern or any_of(table)

    def changes(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def apply(self, text: str) -> str:
        return self._pattern.sub(self._new, text)

    def trace(self, text: str, origins: Sequence[int]) -> tuple[str, list[int]]:
        """A replacement's origin is that of the last character that it replaces."""
        budget.require(len(text) * _BYTES_PER_ORIGIN, "control-token text")
        traced: list[int] = []
        done = 0
        for match in self._pattern.finditer(text):
            traced += origins[done : match.start()]
            done = match.end()
            traced += [origins[done - 1]] * len(self._new(match))
        return self.apply(text), [*traced, *origins[done:]]

    def _new(self, match: re.Match[str]) -> str:
        return self._table.get(match[0]) or self._table.get(match[0].lower(), "")


def json_escapes(tokens: Iterable[str]) -> Rewrite:
    """Decodes the escapes that stand for a character of one of `tokens`."""
    table: dict[str, str] = {}
    for char in set("".join(tokens)):
        forms = {json.dumps(char)[1:-1], f"\\u{ord(char):04x}", char.replace("/", "\\/")}
        table |= dict.fromkeys(forms - {char}, char)
    rests = any_of(form[1:] for form in table).pattern
    return Rewrite(table, re.compile(rf"\\(?ai:{rests})"))


def stages(text: str, rewrites: Sequence[Rewrite]) -> Iterator[str]:
    """`text` after each of the rewrites that changes it."""
    for rewrite in rewrites:
        if (changed := rewrite.apply(text)) != text:
            yield (text := changed)


def hidden_places(finder: TokenFinder, text: str, rewrites: Sequence[Rewrite]) -> set[int]:
    """Where in `text` the tokens start that the rewrites would bring out."""
    places: set[int] = set()
    if finder.in_any(list(stages(text, rewrites))):
        origins: Sequence[int] = range(len(text))
        for rewrite in rewrites:
            text, origins = rewrite.trace(text, origins)
            places.update(origins[place] for place in finder.places(text))
    return places


class Folding:
    """Finds the tokens that a tokenizer looks for only after it has normalised the text."""

    def __init__(self, tokens: Collection[str], normalize: Callable[[str], str]) -> None:
        # Between digits, a character is safe from what a normaliser does at the ends of a text.
        lead = len(normalize("0"))
        self._fold = functools.lru_cache(1 << 16)(lambda char: normalize(f"0{char}0")[lead:-1])
        folded = {"".join(map(self._fold, token)) for token in tokens} - {""}
        self._pattern = any_of(folded)
        alphabet = {"", *"".join(folded)}
        self.matters = bool(folded) and any(
            self._fold(char) != char and self._fold(char) in alphabet
            for char in {*_FOLDED, *"".join(folded).upper()}
        )

    def places(self, text: str) -> set[int]:
        table = {char: new for char in set(text) if (new := self._fold(char)) != char}
        folded = text.translate(str.maketrans(table))
        if not self._pattern.search(folded):
            return set()
        budget.require(len(folded) * _BYTES_PER_ORIGIN, "control-token text")
        origins = [i for i, char in enumerate(text) for _ in table.get(char, char)]
        return {origins[match.start()] for match in self._pattern.finditer(folded)}


def folding_of(backend: Tokenizer | None, control_tokens: Collection[str]) -> Folding | None:
    """None unless the tokenizer's normaliser can make one of `control_tokens`."""
    if backend is None or backend.normalizer is None:
        return None
    pieces = isinstance(backend.model, Unigram)  # Its special tokens are ordinary pieces too.
    added = backend.get_added_tokens_decoder().values()
    late = [t.content for t in added if (t.normalized or pieces) and t.content in control_tokens]
    folding = Folding(late, backend.normalizer.normalize_str)
    return folding if folding.matters else None
