"""A prompt's chained hashes, and what a worker is expected to hold of the prompts sent to it."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.protocol.rendered import TokenIds

# Predictions are kept for marks: close together at the start of a prompt, then far apart, so
# that short prompts are told apart and long ones are cheap to book.
_FINE, _COARSE, _FINE_MARKS = 16, 128, 32
_Key = TypeVar("_Key")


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


class Predictions:
    """Marks are held while their request runs, and may be remembered for a time after it.

    A mark never outlasts the marks before it, so a binary search finds the longest prefix.
    """

    def __init__(self) -> None:
        self._holds: dict[int, int] = {}  # Running requests, plus one if it is remembered.
        self._computing: dict[int, int] = {}
        self._recent: OrderedDict[int, tuple[float, int]] = OrderedDict()  # Time and span.
        self.remembered_tokens = 0

    def __len__(self) -> int:
        return len(self._holds)

    def overlap(self, marks: Sequence[int]) -> int:
        """In tokens."""
        return marked_tokens(self._held(marks))

    def underway(self, marks: Sequence[int]) -> int:
        """How many tokens at the end of the overlap are still being computed."""
        end = start = self._held(marks) if self._computing else 0
        while start and marks[start - 1] in self._computing:
            start -= 1
        return marked_tokens(end) - marked_tokens(start)

    def running(self, mark: int) -> int:
        """How many requests hold it."""
        return self._holds.get(mark, 0) - (mark in self._recent)

    def hold(self, marks: Sequence[int]) -> None:
        _add(self._holds, marks)

    def release(self, marks: Sequence[int]) -> None:
        subtract(self._holds, marks)

    def start_computing(self, marks: Sequence[int]) -> None:
        _add(self._computing, marks)

    def stop_computing(self, marks: Sequence[int]) -> None:
        subtract(self._computing, marks)

    def remember(self, marks: Sequence[int], now: float) -> None:
        recent, holds = self._recent, self._holds
        for mark, span in zip(reversed(marks), reversed(mark_spans(len(marks))), strict=True):
            if mark in recent:
                recent.move_to_end(mark)
            else:
                holds[mark] = holds.get(mark, 0) + 1
                self.remembered_tokens += span
            recent[mark] = (now, span)

    def forget(self, before: float, max_marks: int = 0, max_tokens: int | None = None) -> None:
        """Forgets the oldest marks, until the rest are no older and no more than this."""
        recent, tokens = self._recent, self.remembered_tokens
        excess, oldest = len(recent) - max_marks, list[int]()
        for mark, (time, span) in recent.items():
            fits = max_tokens is None or tokens <= max_tokens
            if time >= before and len(oldest) >= excess and fits:
                break
            oldest.append(mark)
            tokens -= span
        for mark in oldest:
            del recent[mark]
        self.remembered_tokens = tokens
        subtract(self._holds, oldest)

    def _held(self, marks: Sequence[int]) -> int:
        holds = self._holds
        if not marks or marks[0] not in holds:
            return 0
        return bisect_left(marks, True, key=lambda mark: mark not in holds)


def _add(counts: dict[int, int], marks: Sequence[int]) -> None:
    for mark in marks:
        counts[mark] = counts.get(mark, 0) + 1


def subtract(counts: dict[_Key, int], keys: Sequence[_Key]) -> None:
    for key in keys:
        if counts[key] == 1:
            del counts[key]
        else:
            counts[key] -= 1
