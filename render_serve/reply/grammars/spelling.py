"""Turns the texts of a syntax into nodes, with the added tokens of one vocabulary."""

import re
from collections.abc import Iterable

from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.grammars.nodes import SPACE, Marker, Node, Token

# Templates of one family differ in the whitespace beside their tags, which parsers skip.
_BESIDE_TAG = re.compile(r"(?<=>)\s+|\s+(?=<)")
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")


class Spelling:
    def __init__(self, vocabulary: Vocabulary, texts: Iterable[str]) -> None:
        """`texts` are all that it will be asked to spell, or hold them."""
        joined = "\0".join(texts)
        self._tokens = {
            text: Token(token, text, token in vocabulary.special)
            for token, text in vocabulary.added.items()
            if text in joined and (token in vocabulary.special or len(text.strip()) > 2)
        }
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.ids = frozenset(token.id for token in self._tokens.values())

    def exact(self, text: str) -> Marker:
        return tuple(self._tokens.get(part, part) for part in self._token.split(text) if part)

    def loose(self, text: str) -> list[Node]:
        first, *others = _BESIDE_TAG.split(text)
        return [*self.exact(first), *(n for part in others for n in (SPACE, *self.exact(part)))]

    def first_marker(self, text: str) -> str:
        """The tag or the token that `text` begins with, if any."""
        found = self._token.match(text) or _TAG.match(text)
        return found[0] if found else ""
