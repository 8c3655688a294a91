"""How a model spells calls and reasoning. Parsers and grammars are both made from this.

Every text is as the model writes it, whitespace included.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

NAME, ID, INDEX, ARGUMENTS = "$name", "$id", "$index", "$arguments"
JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SLOT = re.compile(r"(\$(?:name|id|index|arguments))")
_SEAM = re.compile(r"\n|(?<=[>`}])\s*(?=<)|(?<=[>\]\s])(?=\[\s*$)|(?<=^\])|(?<=^\})|(?<=\[)(?=\{)")
_TAG = re.compile(r"<[^<>\s]{2}|\[/?[A-Z_]{3,}\]")


class Tags(NamedTuple):
    """Each argument is `key`, its name, one of `values`, its value and `end`.

    A string stands bare, and any other value as JSON.
    """

    key: str
    values: Mapping[str, str]  # For each of `JSON_TYPES`. Most formats have one text for all.
    end: str
    between: str = ""
    raw: tuple[str, str] = ("", "")  # What may stand around a string, such as XML's CDATA.


class Literals(NamedTuple):
    """Arguments such as `(key="text", more=[1])`, with names that have no quotes."""

    brackets: str  # The two around all of them.
    assign: str
    between: str
    quote: str  # A quote of one character has Python's escapes, and a longer one has none.


class CallSyntax(NamedTuple):
    """A turn's calls are `begin`, a `form` for each with `between` them, and `end`."""

    form: str  # With slots: `NAME` and `ARGUMENTS`, and perhaps the call's `ID` or `INDEX`.
    arguments: Tags | Literals | None = None  # None for a JSON object.
    begin: str = ""
    between: str = ""
    end: str = ""
    in_prompt: bool = False  # The prompt ends with all that stands before the first slot.
    no_call: str = ""  # What the model then writes to answer in words.

    @property
    def parts(self) -> list[str]:
        """The form's texts and slots in turn. The first and the last are texts."""
        return _SLOT.split(self.form)


class ReasoningFormat(NamedTuple):
    open: str
    close: str
    answer: str = ""  # What the model writes before its answer, and after it.
    answer_end: str = ""
    turn_end: str = ""  # What it writes last in any turn.


def markers_of(text: str) -> list[str]:
    """`text` in the pieces between which a model may put any whitespace, or lose one."""
    return [marker for piece in _SEAM.split(text.strip()) if (marker := piece.strip())]


def is_tag(marker: str) -> bool:
    """Whether it is unlikely in prose, as a bracket or a word is not."""
    return _TAG.search(marker) is not None
