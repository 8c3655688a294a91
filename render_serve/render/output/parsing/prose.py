"""Trims the whitespace that only sets markers off from text."""

from dataclasses import dataclass

MAX_HELD_SPACE = 64


@dataclass(slots=True)
class Prose:
    """One channel of a reply: its content or its reasoning. Without a `cut`, nothing is trimmed."""

    trailing: str = ""
    leading: str | None = None  # Whitespace since a cut. None once text has followed.
    started: bool = False

    def cut(self) -> None:
        """Notes that a marker has interrupted the text."""
        self.leading = ""

    def take(self, text: str) -> str:
        """Returns what can be sent now."""
        if self.leading is not None:
            body = text.lstrip()
            self.leading = (self.leading + text[: len(text) - len(body)])[-MAX_HELD_SPACE:]
            if not body:
                return ""
            _, newline, indent = self.leading.rpartition("\n")
            separator = (self.trailing or "\n") if self.started else ""
            self.trailing = separator + (indent if newline else "")
            self.leading, text = None, body
        body = text.rstrip()
        if body:
            ready, self.trailing = self.trailing + body, text[len(body) :]
            self.started = True
        else:
            ready, self.trailing = "", self.trailing + text
        if len(self.trailing) > MAX_HELD_SPACE:
            ready += self.trailing[:-MAX_HELD_SPACE]
            self.trailing = self.trailing[-MAX_HELD_SPACE:]
        return ready

    def finish(self) -> str:
        text, self.trailing = self.trailing, ""
        return text if self.leading is None else ""
