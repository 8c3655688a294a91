"""A prompt's chained hashes, and what a worker is expected to hold of the prompts sent to it."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from render_serve.fingerprint.blocks import root_hash
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import Segment, TokenIds
from render_serve.router.kv.chains import Chain, Chains

# Predictions are kept for marks: close together at the start of a prompt, then far apart, so
# that short prompts are told apart and long ones are cheap to book.
_FINE, _COARSE, _FINE_MARKS = 16, 128, 32
_FINE_TOKENS = _FINE * _FINE_MARKS
_Key = TypeVar("_Key")


def marked_tokens(marks: int) -> int:
    """How many tokens the first `marks` marks of a prompt cover."""
    if marks <= _FINE_MARKS:
        return marks * _FINE
    return _FINE_TOKENS + (marks - _FINE_MARKS) * _COARSE


def marks_within(tokens: int) -> int:
    """How many marks end within a prompt's first `tokens` tokens."""
    if tokens <= _FINE_TOKENS:
        return tokens // _FINE
    return _FINE_MARKS + (tokens - _FINE_TOKENS) // _COARSE


class PromptKeys:
    """With `as_text`, the worker will make its own IDs, so the hashes match none of its events."""

    def __init__(
        self,
        token_ids: TokenIds,
        cache_salt: str | None,
        as_text: bool = False,
        segments: Sequence[Segment] = (),
        adapter: str | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        self.length = len(token_ids)
        self.as_text = as_text
        self.adapter = adapter
        self.images = images
        self._root = root = root_hash(cache_salt, adapter) ^ as_text
        long = self.length > _FINE_TOKENS
        self._chains = Chains(token_ids, root, segments if long else (), images)
        self.marks = array("Q", self._chains.hash(_FINE, 0, _FINE_TOKENS, root))
        if long:
            self.marks += self._chains.get(_COARSE, _FINE_TOKENS, self.marks[-1])

    def blocks(self, block_size: int, held: Callable[[int], object] | None = None) -> Chain:
        """They may end early, somewhere after a block that is not `held`."""
        if block_size == _FINE and self.length <= _FINE_TOKENS:
            return self.marks
        return self._chains.get(block_size, 0, self._root, held)

    def marks_past(self, tokens: int) -> Chain:
        """The marks that end after the prompt's first `tokens` tokens."""
        return self.marks[marks_within(tokens) :]


@dataclass(slots=True, eq=False)
class _Run:
    """Marks in a row that the same prompts have. Splits and joins change only where it starts."""

    parent: "_Run | None"  # None for the root, which has no marks.
    marks: Chain
    end: int  # How many marks a prompt has up to here.
    children: dict[int, "_Run"]  # By their first mark.
    running: int = 0
    remembered: int = 0  # Like `running`, the prompts that end with it or after it.


class Predictions:
    """Prompts are held while their request runs, and may be remembered for a time after it.

    They lie in a radix tree, so a prompt costs a step for each fork on its way, however long it is.
    """

    def __init__(self) -> None:
        self._root = _Run(None, array("Q"), 0, {})
        self._held: dict[PromptKeys, _Run] = {}  # Where each prompt ends.
        self._recent: OrderedDict[_Run, float] = OrderedDict()  # The same, with the time.
        self._computing: dict[int, int] = {}
        self._marks = self._remembered_marks = self.remembered_tokens = 0

    def __len__(self) -> int:
        return self._marks

    def overlap(self, marks: Chain) -> int:
        """In tokens."""
        return marked_tokens(self._find(marks, len(marks))[1]) if self._marks else 0

    def underway(self, marks: Chain) -> int:
        """How many tokens at the end of the overlap are still being computed."""
        if not self._computing:
            return 0
        end = start = self._find(marks, len(marks))[1]
        while start and marks[start - 1] in self._computing:
            start -= 1
        return marked_tokens(end) - marked_tokens(start)

    def running(self, marks: Chain, count: int) -> int:
        """How many requests hold the first `count` marks."""
        if not self._held:
            return 0
        run, found = self._find(marks, count)
        return run.running if found == count else 0

    def hold(self, keys: PromptKeys) -> None:
        """Each request needs keys of its own."""
        self._held[keys] = self._hold(keys.marks)

    def release(self, keys: PromptKeys, now: float | None = None) -> None:
        """With `now`, the prompt is remembered from then on."""
        self._release(self._held.pop(keys), now)

    def remember(self, marks: Chain, now: float) -> None:
        self._release(self._hold(marks), now)

    def _hold(self, marks: Chain) -> _Run:
        run, found = self._find(marks, len(marks))
        if found < run.end:
            run = self._split(run, found)
        if found < len(marks):
            parent, run = run, _Run(run, marks[found:], len(marks), {})
            parent.children[marks[found]] = run
            self._marks += len(marks) - found
        last = run
        while run.parent:
            run.running += 1
            run = run.parent
        return last

    def _release(self, last: _Run, now: float | None) -> None:
        run, more = last, 1
        while run.parent:
            run.running -= 1
            if now is not None:
                # A prompt that this one begins with is now remembered as part of it.
                more -= self._recent.pop(run, None) is not None
                self._count(run, more)
            run = run.parent
        if now is not None and last.parent:
            self._recent[last] = now
        self._tidy(last)

    def start_computing(self, marks: Iterable[int]) -> None:
        computing = self._computing
        for mark in marks:
            computing[mark] = computing.get(mark, 0) + 1

    def stop_computing(self, marks: Iterable[int]) -> None:
        subtract(self._computing, marks)

    def forget(self, before: float, max_marks: int = 0, max_tokens: int | None = None) -> None:
        """Forgets the oldest prompts, ends first, until the rest are no older and no more."""
        recent = self._recent
        while recent:
            run = last = next(iter(recent))
            marks = self._remembered_marks - max_marks
            tokens = 0 if max_tokens is None else self.remembered_tokens - max_tokens
            if recent[last] >= before and marks <= 0 and tokens <= 0:
                return
            if (time := recent.pop(last)) >= before and last.remembered == 1:
                keep = min(last.end - marks, marks_within(marked_tokens(last.end) - tokens))
                if keep > last.end - len(last.marks):
                    self._split(last, keep)
                self._count(last, -1)
                assert last.parent
                run = last.parent
                if run.parent and run not in recent:  # The prompt ends here from now on.
                    recent[run] = time
                    recent.move_to_end(run, last=False)
                    run = self._root
            while run.parent:
                self._count(run, -1)
                run = run.parent
            self._tidy(last)

    def _count(self, run: _Run, more: int) -> None:
        if change := (run.remembered + more > 0) - (run.remembered > 0):
            end, marks = run.end, len(run.marks)
            self._remembered_marks += change * marks
            self.remembered_tokens += change * (marked_tokens(end) - marked_tokens(end - marks))
        run.remembered += more

    def _find(self, marks: Chain, count: int) -> tuple[_Run, int]:
        """The run that has the last of the first `count` marks that are here, and their number."""
        run, found = self._root, 0
        while found < count and (child := run.children.get(marks[found])):
            run, end = child, child.end
            # A mark stands for all before it, so one comparison settles them all.
            if end > count or marks[end - 1] != run.marks[-1]:
                low, high, theirs = found + 1, min(end, count), run.marks
                while low < high:
                    middle = (low + high) // 2
                    if marks[middle] == theirs[middle - found]:
                        low = middle + 1
                    else:
                        high = middle
                return run, low
            found = end
        return run, found

    def _split(self, run: _Run, end: int) -> _Run:
        """Makes a parent of its marks up to `end`."""
        assert run.parent
        first, rest = run.marks[: end - run.end], run.marks[end - run.end :]
        head = _Run(run.parent, first, end, {rest[0]: run}, run.running, run.remembered)
        run.parent.children[first[0]] = head
        run.parent, run.marks = head, rest
        return head

    def _tidy(self, run: _Run) -> None:
        """From here up, drops the runs that no prompt has, and joins those that the same do."""
        while parent := run.parent:
            if not (run.running or run.remembered):
                del parent.children[run.marks[0]]
                self._marks -= len(run.marks)
            elif run.remembered == parent.remembered and run.running == parent.running:
                assert parent.parent  # The root counts no prompts.
                run.parent, run.marks = parent.parent, parent.marks + run.marks
                run.parent.children[run.marks[0]] = run
                continue
            run = parent


def subtract(counts: dict[_Key, int], keys: Iterable[_Key]) -> None:
    for key in keys:
        if (count := counts.pop(key)) > 1:
            counts[key] = count - 1
