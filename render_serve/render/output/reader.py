"""Reads one sequence's generated token IDs as reply events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from render_serve.protocol.conversation import Json, ToolChoice
from render_serve.protocol.reply import ReplyEvent


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadOptions:
    parse: bool = True  # False for completions: everything is content.
    tools: Sequence[Json] = ()
    tool_choice: ToolChoice = ToolChoice()
    stop: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    min_tokens: int = 0  # Stop strings that end within this many tokens are ignored.
    skip_special_tokens: bool = True  # In content. Parsers still see their markers.


class ReplyReader(Protocol):
    """Detokenizer, stop strings and parsers in one, at a constant cost for each token."""

    @property
    def stop_string(self) -> str | None:
        """The stop string that was met. The caller then aborts the sequence and finishes."""

    @property
    def tokens_read(self) -> int:
        """Tokens fed so far, up to the one that completed a stop string."""

    def feed(self, token_ids: Sequence[int], *, stopped: bool = False) -> list[ReplyEvent]:
        """With `stopped`, the last ID is the one that ended the sequence: it is never content."""

    def finish(self) -> list[ReplyEvent]:
        """Releases whatever was held back."""

    def save(self) -> str:
        """Opaque state of bounded size, from which another process can go on."""
