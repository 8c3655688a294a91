"""Compares texts without cutting a marker or a word in two."""

import re
from collections.abc import Iterable

_TAG = r"<[^<>\s][^<>\n]*>|\[/?[A-Z][A-Z_ ]{2,}\]"
# Some formats spell a marker as a label between two tokens. A role is no such label.
_LABEL = re.compile(r"<\|\w+\|>(?!assistant)[a-z_]+<\|\w+\|>")


def squeezed(text: str) -> str:
    return "".join(text.split())


def after(start: str, text: str) -> str | None:
    """What follows `start` in `text`, however the two are spaced. None if it starts otherwise."""
    at = 0
    for char in squeezed(start):
        while text[at : at + 1].isspace():
            at += 1
        if text[at : at + 1] != char:
            return None
        at += 1
    return text[at:]


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((at for at, (a, b) in pairs if a != b), len(other))]


def is_label(marker: str) -> bool:
    return _LABEL.fullmatch(marker) is not None


class Markup:
    """A marker is one of `tokens`, or anything that looks like a tag."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        own = sorted((t for t in tokens if t.strip() and not t.isalnum()), key=len, reverse=True)
        self._marker = re.compile("|".join([_LABEL.pattern, *map(re.escape, own), _TAG]))
        self._unit = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)

    def markers(self, text: str) -> list[re.Match[str]]:
        return list(self._marker.finditer(text))

    def units(self, text: str) -> list[str]:
        return self._unit.findall(text)

    def shared_start(self, one: str, other: str) -> str:
        return "".join(_shared(self.units(one), self.units(other)))

    def shared_end(self, one: str, other: str) -> str:
        return "".join(reversed(_shared(self.units(one)[::-1], self.units(other)[::-1])))

    def past_shared_start(self, one: str, text: str) -> str:
        """`text` from where it parts from `one`, whitespace aside."""
        ours, theirs = ([u for u in self.units(t) if not u.isspace()] for t in (one, text))
        return after("".join(_shared(ours, theirs)), text) or ""

    def split_repeat(self, lead: str, gap: str, tail: str) -> tuple[str, str, str]:
        """The opener, the closer and the separator of two items.

        `lead` stands before the first item, `gap` between the two and `tail` after the second.
        """
        opener = self.shared_end(lead, gap).lstrip()
        rest = gap.removesuffix(opener)
        closer = self.shared_start(rest, tail)
        return opener, closer, rest.removeprefix(closer)
