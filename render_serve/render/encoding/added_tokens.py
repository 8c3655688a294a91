"""Finds added tokens in text by the rules of `tokenizers`."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from render_serve.render import budget, patterns

# Unicode's White_Space. Python's own idea of a space also takes in U+001C to U+001F.
SPACES = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
_SPACE_RUN = re.compile(f"[{SPACES}]*")
_AT_ONCE_CHARS = 1 << 19
_BYTES_PER_MATCH = 512  # The token and the gap before it are in several lists each.


class Rule(NamedTuple):
    token_id: int
    lstrip: bool
    rstrip: bool
    single_word: bool


class Gap(NamedTuple):
    """A stretch of ordinary text, which is never empty."""

    start: int
    stop: int


def token_finder(tokens: Iterable[AddedToken]) -> Tokenizer:
    """A tokenizer that knows only `tokens`. Every stretch between them is token 0."""
    finder = Tokenizer(WordLevel({"": 0}, unk_token=""))
    finder.add_tokens(list(tokens))
    return finder


@functools.lru_cache(maxsize=4096)
def _is_word_character(character: str) -> bool:
    # Asked of the library, whose Unicode tables and definition are not Python's.
    finder = token_finder([AddedToken("ab", single_word=True)])
    return 1 not in finder.encode("ab" + character).ids


class AddedTokens:
    """One set of added tokens. Matches are leftmost, then longest, and never overlap."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = {text: rule for text, rule in rules.items() if text}
        self.pattern = re.compile(f"({patterns.any_of(self.rules).pattern})")
        self.longest = max(map(len, self.rules), default=0)

    def is_in(self, text: str) -> bool:
        return patterns.search(self.pattern, text, 0, self.longest) is not None

    def matches(self, text: str) -> Iterator[re.Match[str]]:
        most = budget.left() // _BYTES_PER_MATCH
        for count, match in enumerate(patterns.matches(self.pattern, text, self.longest)):
            if count > most:
                budget.refuse("the prompt's special tokens")
            yield match

    def cut(self, text: str) -> list[str]:
        """The gaps, which may be empty, with the text of a token between each two."""
        if len(text) <= _AT_ONCE_CHARS:
            return self.pattern.split(text)
        texts: list[str] = []
        done = 0
        for match in self.matches(text):
            texts += text[done : match.start()], match[0]
            done = match.end()
        return [*texts, text[done:]]

    def split(
        self, text: str, is_literal: Callable[[int, int], bool] | None = None
    ) -> Iterator[int | Gap]:
        """Token IDs and the gaps between them.

        `is_literal` is asked once about each token's span, in order, and may turn it down.
        """
        done = 0
        for match in self.matches(text):
            start, stop = match.span()
            rule = self.rules[match[0]]
            if rule.single_word and (
                (start > 0 and _is_word_character(text[start - 1]))
                or (stop < len(text) and _is_word_character(text[stop]))
            ):
                continue
            if is_literal is not None and is_literal(start, stop):
                continue
            if rule.lstrip and done < start:
                start = done + len(text[done:start].rstrip(SPACES))
            if rule.rstrip:
                spaces = _SPACE_RUN.match(text, max(stop, done))
                stop = spaces.end() if spaces else stop
            if rule.lstrip and stop <= done:  # All spaces, and the token before took them.
                continue
            if done < start:
                yield Gap(done, start)
            yield rule.token_id
            done = stop
        if done < len(text):
            yield Gap(done, len(text))
