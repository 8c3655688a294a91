"""A reply's content or its reasoning: trims it beside markers, and knows where it quotes."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

MAX_HELD_SPACE = 64
_FENCE, _NEVER_CLOSED = 3, 1024
_RUNS = re.compile(r"`+|[^`]+")
_ENDS_SENTENCE, _OPENS_QUOTE = ".!?\u3002\uff01\uff1f", "\"'([*\u201c\u2018\u00ab\u300c\uff08"

# Where the text has got to: between sentences, right after a word, within a sentence, or in code.
Place: TypeAlias = Literal["apart", "joined", "sentence", "code"]


@dataclass(slots=True)
class Prose:
    """Without a `cut`, nothing is trimmed."""

    trailing: str = ""
    leading: str | None = None  # Whitespace since a cut. None once text has followed.
    last: str = ""  # The last character that is no whitespace.
    code: int = 0  # How many backticks opened the code that the text is in.
    ticks: int = 0  # How many it ends with.
    quotes_markup: bool = False  # It has named an opening tag, so a closing one is text too.

    def cut(self) -> None:
        """Notes that a marker has interrupted the text."""
        self.leading, self.code, self.ticks = "", 0, 0

    def take(self, text: str) -> str:
        """Returns what can be sent now."""
        if self.code or self.ticks or not self.last or "`" in text:
            self._follow_code(text)
        if self.leading is not None:
            body = text.lstrip()
            self.leading = (self.leading + text[: len(text) - len(body)])[-MAX_HELD_SPACE:]
            if not body:
                return ""
            _, newline, indent = self.leading.rpartition("\n")
            separator = (self.trailing or "\n") if self.last else ""
            self.trailing = separator + (indent if newline else "")
            self.leading, text = None, body
        body = text.rstrip()
        if body:
            ready, self.trailing, self.last = self.trailing + body, text[len(body) :], body[-1]
        else:
            ready, self.trailing = "", self.trailing + text
        if len(self.trailing) > MAX_HELD_SPACE:
            ready += self.trailing[:-MAX_HELD_SPACE]
            self.trailing = self.trailing[-MAX_HELD_SPACE:]
        return ready

    def finish(self) -> str:
        text, self.trailing = self.trailing, ""
        return text if self.leading is None else ""

    def place(self) -> Place:
        if self._code_after_ticks():
            return "code"
        is_new = self.leading is not None or not self.last or "\n" in self.trailing
        if is_new or self.last in _ENDS_SENTENCE:
            return "apart"
        return "sentence" if self.trailing or self.last in _OPENS_QUOTE else "joined"

    def _code_after_ticks(self) -> int:
        if not self.code:
            return self.ticks
        return 0 if self.ticks == self.code < _NEVER_CLOSED else self.code

    def _follow_code(self, text: str) -> None:
        if not self.last and text.lstrip().startswith(("{", "[")):
            self.code = _NEVER_CLOSED  # An answer in JSON, whose strings may hold any tag.
        for run in _RUNS.findall(text):
            if run[0] == "`":
                self.ticks = min(self.ticks + len(run), _NEVER_CLOSED - 1)
            else:
                self.code, self.ticks = self._code_after_ticks(), 0
                if self.code < _FENCE and "\n" in run:
                    self.code = 0
