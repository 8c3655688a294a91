"""A reply's content or its reasoning: trims it beside markers, and knows where it quotes."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

MAX_HELD_SPACE = 64
_FENCE, _MAX_RUN, _RECENT = 3, 1024, slice(-5, None)
_RUNS = re.compile(r"`+|~+|\n|[^`~\n]+")
_ENDS_SENTENCE, _OPENS_QUOTE = ".!?\u3002\uff01\uff1f", "\"'([*|>\u201c\u2018\u00ab\u300c\uff08"
_NO_END = re.compile(r"(?:(?:^|\n) *\d+|\be\.g|\bi\.e)\.\Z")  # A list's number, or an abbreviation.

# Where the text has got to: between sentences, right after a word, within a sentence, or in code.
Place: TypeAlias = Literal["apart", "joined", "sentence", "code"]


@dataclass(slots=True)
class Prose:
    """Without a `cut`, nothing is trimmed."""

    trailing: str = ""
    leading: str | None = None  # Whitespace since a cut. None once text has followed.
    last: str = ""  # The few characters before `trailing`.
    code: str = ""  # The backticks or tildes that opened the code that the text is in.
    ticks: str = ""  # Those that it ends with.
    line: Literal["first", "blank", "text"] = "first"  # Of the code, up to `ticks`.
    is_json: bool = False  # It began with a bracket, so a tag in it may be within a string.
    quotes_markup: bool = False  # It has named an opening tag, so a closing one is text too.

    def cut(self) -> None:
        """Notes that a marker has interrupted the text."""
        self.leading, self.code, self.ticks, self.is_json = "", "", "", False

    def take(self, text: str) -> str:
        """Returns what can be sent now."""
        if self.code or self.ticks or not self.last or "`" in text or "~" in text:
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
            ready = self.trailing + body
            self.last = (self.last + ready)[_RECENT]
            if body == text:
                self.trailing = ""
                return ready
            self.trailing = text.removeprefix(body)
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
        _, newline, indent = self.trailing.rpartition("\n")
        in_json = self.is_json and (not newline or self.last.endswith(tuple(",:[{")))
        if in_json or self._code_before("\n"):
            return "code"
        if self.leading is not None or not self.last:
            return "apart"
        if newline:
            return "sentence" if indent.startswith(("    ", "\t")) else "apart"
        if self.last[-1] in _ENDS_SENTENCE:
            return "sentence" if _NO_END.search(self.last) else "apart"
        return "sentence" if self.trailing or self.last[-1] in _OPENS_QUOTE else "joined"

    def opens_span(self) -> bool:
        """Whether the text ends with a backtick that opens code within a line."""
        return self.ticks == "`" and not self.code

    def _code_before(self, char: str) -> str:
        """`code`, once `char` has ended `ticks`. A block closes at a line's start or its end."""
        code, ticks = self.code, self.ticks
        if not code:
            return ticks if len(ticks) >= _FENCE or "`" in ticks else ""
        if self.line == "first":
            return "" if ticks == code else code
        stands_alone = char in "\r\n" or (self.line == "blank" and char.isspace())
        return "" if stands_alone and ticks.startswith(code) else code

    def _follow_code(self, text: str) -> None:
        if not self.last and text.lstrip().startswith(("{", "[")):
            self.is_json = True
        for run in _RUNS.findall(text):
            if self.ticks and self.ticks[0] != run[0]:
                goes_on = self.code and self.line != "first"
                self.code, self.ticks = self._code_before(run[0]), ""
                self.line = "text" if goes_on else "first"
            if run[0] in "`~":
                self.ticks = (self.ticks + run)[:_MAX_RUN]
            elif run == "\n":
                self.code, self.line = self.code if len(self.code) >= _FENCE else "", "blank"
            elif self.line == "blank" and not run.isspace():
                self.line = "text"
