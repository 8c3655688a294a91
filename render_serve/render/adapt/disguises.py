"""Text that is not a control token as it was sent, but becomes one on its way to the model.

JSON escapes are decoded, a template may erase a word, and a tokenizer may normalise characters.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import Unigram

from render_serve.render import budget
from render_serve.render.adapt.token_finder import TokenFinder, any_of

# Besides capitals, what normalisers are known to turn into a character of a token, or to erase.
_FOLDED = "＜［｜é \u212a\x01\u200b"
_BYTES_PER_ORIGIN = 64


class Habits(NamedTuple):
    """What a template does to the text of users and tools."""

    erases: Sequence[str] = ()
    decodes_json: bool = False
    brackets_keys: bool = False  # It writes <key> for a key of a schema.


class Rewrite:
    """Replaces each of some strings, and can say where each character then came from."""

    def __init__(self, table: Mapping[str, str], pattern: re.Pattern[str] | None = None) -> None:
        self._table = table
        self._pattern = pattern or any_of(table)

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
