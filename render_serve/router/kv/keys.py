"""A prompt's chained hashes, computed once and only for the block sizes that are asked for."""

from bisect import bisect_right
from functools import cached_property

from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.protocol.rendered import TokenIds

# Predictions are kept for marks: close together at the start of a prompt, then far apart, so
# that short prompts are told apart and long ones are cheap to book.
_FINE, _COARSE, _FINE_MARKS = 16, 128, 32


def marked_tokens(marks: int) -> int:
    """How many tokens the first `marks` marks of a prompt cover."""
    fine = min(marks, _FINE_MARKS)
    return fine * _FINE + (marks - fine) * _COARSE


def mark_spans(marks: int) -> list[int]:
    """How many tokens each of the first `marks` marks adds."""
    return [_FINE] * min(marks, _FINE_MARKS) + [_COARSE] * (marks - _FINE_MARKS)


class PromptKeys:
    """With `as_text`, the worker will make its own IDs, so the hashes match none of its events."""

    def __init__(self, token_ids: TokenIds, cache_salt: str | None, as_text: bool = False) -> None:
        self.length = len(token_ids)
        self.as_text = as_text
        self._token_ids = token_ids
        self._root = root_hash(cache_salt) ^ as_text
        self._blocks: dict[int, list[int]] = {}

    def blocks(self, block_size: int) -> list[int]:
        if block_size not in self._blocks:
            self._blocks[block_size] = block_hashes(self._token_ids, block_size, self._root)
        return self._blocks[block_size]

    def marks_past(self, tokens: int) -> list[int]:
        """The marks that end after the prompt's first `tokens` tokens."""
        return self.marks[self.marks_within(tokens) :]

    def marks_within(self, tokens: int) -> int:
        return bisect_right(range(1, len(self.marks) + 1), tokens, key=marked_tokens)

    @cached_property
    def marks(self) -> list[int]:
        cut = marked_tokens(_FINE_MARKS)
        marks = block_hashes(self._token_ids[:cut], _FINE, self._root)
        if self.length > cut:
            marks += block_hashes(self._token_ids[cut:], _COARSE, marks[-1])
        return marks
