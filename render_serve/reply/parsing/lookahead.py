"""Looks at the text after a marker, to tell structure from text that only resembles it."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import regex

Mark: TypeAlias = Callable[[str], str]  # Puts marks in place of special tokens.

MAX_AHEAD, MAX_FAR = 4096, 32768
_CHARS_PER_TAG = 64  # A look ends early where tags are denser, which bounds its cost.
# One of these follows a reply's last character. No text holds a lone surrogate.
END, STOPPED, CUT = "\udc00", "\udc01", "\udc02"  # By the model, a stop string, or a limit.
ENDINGS = END + STOPPED + CUT


class Undecided(Exception):
    """More text is needed: at least `chars` after the marker."""

    def __init__(self, chars: int) -> None:
        self.chars = chars


def any_of(markers: Iterable[str]) -> str:
    """A pattern for one of `markers`. They are escaped once their marks are known."""
    ordered = sorted({marker for marker in markers if marker}, key=lambda m: (-len(m), m))
    return "(?:" + ("|".join(f"\0{marker}\0" for marker in ordered) or "(?!)") + ")"


@functools.lru_cache(1024)
def _compiled(pattern: str, mark: Mark) -> regex.Pattern[str]:
    # Whitespace is never given back, or a long run of it would take quadratic time.
    parts = pattern.replace(r"\s*", r"\s*+").split("\0")
    parts[1::2] = [regex.escape(mark(marker)) for marker in parts[1::2]]
    return regex.compile("".join(parts), regex.DOTALL)


class Ahead(NamedTuple):
    """Sees a fixed distance, so that a verdict does not depend on how the text is split."""

    marker: str
    text: str
    at: int  # Just after the marker.
    mark: Mark

    @property
    def is_token(self) -> bool:
        """Whether the marker begins with a special token."""
        return "\udd00" <= self.marker[0] <= "\udfff"

    def begins_sentence(self) -> bool:
        """Whether the marker is spoken of. A special token that is would not be seen."""
        return not self.is_token and self.has(r" [a-z]++,? [^\s<{(\[]")

    def match(self, pattern: str) -> regex.Match[str] | None:
        found = _compiled(pattern, self.mark).match(
            self.text, self.at, self.at + MAX_AHEAD, partial=True
        )
        if found is None or not found.partial:
            return found
        self._wait(len(self.text) - self.at + 1)
        return None

    def has(self, pattern: str) -> bool:
        return self.match(pattern) is not None

    def stray(self, opener: str, closer: str, depth: int, chars: int = MAX_AHEAD) -> bool | None:
        """Whether a closer follows that closes nothing. None if the reply ends out of sight."""
        sees_end = self._wait(chars, chars)
        tags = _compiled(f"({opener})|{closer}", self.mark)
        for count, found in enumerate(tags.finditer(self.text, self.at, self.at + chars)):
            depth += 1 if found[1] else -1
            if depth < 0 or count == chars // _CHARS_PER_TAG:
                return depth < 0 or None
        return False if sees_end else None

    def odd(self, chars: int = MAX_AHEAD) -> bool | None:
        """Whether the marker, a quote, comes an odd number of times more. None as for `stray`."""
        if not self._wait(chars, chars):
            return None
        rest, quote = self.text[self.at :], self.marker
        if quote in "'\"":
            rest = rest.replace("\\\\", "").replace(f"\\{quote}", "")
        return rest.count(quote) % 2 == 1

    def _wait(self, chars: int, sight: int = MAX_AHEAD) -> bool:
        """Waits for that many characters, or the reply's end. Returns whether that is in sight."""
        left = len(self.text) - self.at
        if self.text[-1] in ENDINGS:
            return left <= sight
        if left < sight:
            raise Undecided(chars)
        return False
