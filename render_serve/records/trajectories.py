"""Joins recorded sequences into trajectories, by their tokens and images alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from msgspec import structs

from render_serve.records.lines import Image, Line
from render_serve.records.prefix_tree import PrefixTree, Spill

_SERVED_BY = ("fingerprint", "weights", "adapter_weights")
_Place: TypeAlias = tuple[int, tuple[Image, ...]]


@dataclass(slots=True, eq=False)
class _Turn:
    line: Line  # Without its lists.
    prompt: int  # This and the next are nodes of the tree.
    sequence: int
    logprobs: int | None  # Where they were spilled.
    parent: "_Turn | None" = None
    is_continued: bool = False
    owner: "_Turn | None" = None  # The last turn of the one sample that has this turn in its mask.


class Trajectories:
    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._tree = PrefixTree(spill)
        self._roots: dict[tuple[str | None, str, str | None], int] = {}
        self._turns: dict[str, _Turn] = {}

    def add(self, line: Line) -> None:
        """Raises `ValueError` for a line that does not fit those before it, and leaves it out."""
        tree, logprobs = self._tree, line.logprobs
        if line.id in self._turns:
            raise ValueError(f"the id {line.id!r} was read before: is one file a copy of another?")
        if logprobs is not None and len(logprobs) != len(line.sampled_ids):
            raise ValueError(f"{len(logprobs)} logprobs for {len(line.sampled_ids)} sampled IDs")
        prompt = tree.extend(self._shared_start(line), line.prompt_ids)
        self._turns[line.id] = _Turn(
            structs.replace(line, prompt_ids=(), sampled_ids=(), logprobs=None),
            prompt,
            tree.extend(prompt, line.sampled_ids),
            None if logprobs is None else self._spill.put(np.array(logprobs, np.float64)),
        )

    def _shared_start(self, line: Line) -> int:
        if line.base is None:
            if line.base_tokens:
                raise ValueError(f"base_tokens is {line.base_tokens}, and it has no base")
            if (scope := _scope(line)) not in self._roots:
                self._roots[scope] = self._tree.new_root()
            return self._roots[scope]
        if (base := self._turns.get(line.base)) is None:
            raise ValueError(f"its base {line.base!r} is on no earlier line that could be read")
        if line.base_tokens > (length := self._tree.lengths[base.sequence]):
            raise ValueError(f"base_tokens is {line.base_tokens}, and its base has only {length}")
        if _scope(base.line) != _scope(line):
            raise ValueError(f"its base {line.base!r} has another tenant, model or adapter")
        return self._tree.cut(base.sequence, line.base_tokens)

    def join(self) -> tuple[int, Iterator[dict[str, Any]]]:
        """How many samples there are, and the samples. Call it once, after the last `add`."""
        turns = sorted(self._turns.values(), key=lambda turn: (turn.line.time, turn.line.id))
        self._find_parents(turns)
        ends = [turn for turn in turns if not turn.is_continued]
        for end in reversed(ends):  # Of a fork's branches, the last is likeliest to get a reward.
            turn: _Turn | None = end
            while turn and not turn.owner:
                turn.owner, turn = end, turn.parent
        return len(ends), map(self._sample, ends)

    def _find_parents(self, turns: list[_Turn]) -> None:
        """Agents with one task often get equal replies. Each goes on from one of its own."""
        # The first, until it is passed.
        latest = {self._place(turn.sequence, turn): turn for turn in reversed(turns)}
        ends = {turn.sequence for turn in turns}
        waiting: dict[_Place, list[_Turn]] = {}
        chosen: dict[tuple[str, _Place], _Turn] = {}  # The choices of one reply have one parent.
        for turn in turns:
            nodes = filter(ends.__contains__, self._tree.prefixes(turn.prompt))
            place = next((p for node in nodes if (p := self._place(node, turn)) in latest), None)
            if place is not None:
                free = waiting.get(place, [])
                while free and free[-1].is_continued:
                    free.pop()
                parent = free[-1] if free else latest[place]
                turn.parent = chosen.setdefault((turn.line.reply_id, place), parent)
                turn.parent.is_continued = True
            latest[own := self._place(turn.sequence, turn)] = turn
            waiting.setdefault(own, []).append(turn)

    def _place(self, node: int, turn: _Turn) -> _Place:
        """Images of one size have the same tokens, so only their hashes tell two prompts apart."""
        length = self._tree.lengths[node]
        return node, tuple(image for image in turn.line.images if image.start < length)

    def _sample(self, last: _Turn) -> dict[str, Any]:
        """No value is null and no list is empty, so any one sample shows Arrow the whole schema."""
        chain = [last]
        while parent := chain[-1].parent:
            chain.append(parent)
        ids, lengths = self._tree.tokens(last.sequence), self._tree.lengths
        mask, logprobs, turns = [0] * len(ids), [0.0] * len(ids), []
        for turn in reversed(chain):
            start, end = lengths[turn.prompt], lengths[turn.sequence]
            if turn.owner is last:
                mask[start:end] = [1] * (end - start)
            if turn.logprobs is not None:
                spilled = self._spill.get(turn.logprobs, end - start, np.float64)
                logprobs[start:end] = spilled.tolist()
            turns.append(
                {"start": start, "end": end, "in_mask": turn.owner is last}
                | _fields(turn.line, "id", "reply_id", "choice", "time", "finish_reason")
                | _fields(turn.line, *_SERVED_BY, "logprobs_mode")
                | {"sampling": structs.asdict(turn.line.sampling)}
            )
        return {
            **_fields(last.line, "id", "reply_id", "choice", "tenant", "model", "adapter"),
            **_fields(last.line, *_SERVED_BY),
            "mixed_weights": len({(t.line.weights, t.line.adapter_weights) for t in chain}) > 1,
            "has_logprobs": all(turn.logprobs is not None for turn in chain),
            "image_hashes": " ".join(image.sha256 for image in last.line.images),
            "turns": turns,
            "token_ids": ids.tolist(),
            "assistant_tokens_mask": mask,
            "logprobs": logprobs,
        }


def _scope(line: Line) -> tuple[str | None, str, str | None]:
    return line.tenant, line.model, line.adapter


def _fields(line: Line, *names: str) -> dict[str, Any]:
    return {name: "" if (value := getattr(line, name)) is None else value for name in names}
