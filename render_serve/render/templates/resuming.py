"""Starts a template's loop at the first step that may differ from the previous turn's."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson
from jinja2.runtime import Macro, Undefined

from render_serve.render import turns
from render_serve.render.templates.environment import Namespace, ResumedItems
from render_serve.render.templates.limits import Budget
from render_serve.render.templates.loop_plans import LoopPlan, Use

_LAST_STEPS = 4  # Each gets a checkpoint.
# Enough to go back to the last question after a long run of calls, as Qwen3's template needs.
_CHECKPOINTS = 128
_STATE_BYTES = 512  # A namespace that holds more is gathering text, and gets no checkpoint.
_CHECKPOINT_BYTES = 512
_ABSENT = object()


class _Checkpoint(NamedTuple):
    steps: int
    reach: dict[int, float]  # How far each input was read.
    state: list[dict[str, Any]]  # Of each namespace, the attributes that the loop sets.
    chars: int  # That the loop had written,
    stored: int  # and that it had used of the template's room.
    has_repeats: bool
    held: int  # By this checkpoint alone.


class _Trail(NamedTuple):
    items: list[Any]
    inputs: list[Any]
    start: int  # Of the loop's text in the prompt.
    checkpoints: list[_Checkpoint]


class KeptRun(NamedTuple):
    plans: Sequence[LoopPlan]
    text: str
    trails: dict[int, _Trail]


class Run:
    """One run of a template in a turn. `chunks` is its output, less what loops have skipped."""

    def __init__(
        self, plans: Sequence[LoopPlan], earlier: KeptRun | None, chunks: list[str], budget: Budget
    ) -> None:
        self.plans, self.budget = plans, budget
        self.earlier = earlier if earlier is not None and earlier.plans is plans else None
        self.trails: dict[int, _Trail] = {}
        self._chunks, self._counted, self._chars = chunks, 0, 0
        self._kept_chars = 0  # The output starts with this much of the earlier one.

    def chars(self) -> int:
        self._chars += sum(map(len, self._chunks[self._counted :]))
        self._counted = len(self._chunks)
        return self._chars

    def repeat(self, old: str, start: int, stop: int) -> None:
        """Adds `old[start:stop]` to the output. Where both still agree, nothing is copied yet."""
        if self.chars() == start and old.startswith("".join(self._chunks), self._kept_chars):
            self._chunks.clear()
            self._counted, self._chars, self._kept_chars = 0, stop, stop
        else:
            self._chunks.append(old[start:stop])

    def loop(self, number: int, items: list[Any], values: Sequence[Any]) -> "Loop":
        return Loop(self, number, items, dict(zip(self.plans[number].names, values, strict=True)))

    def finish(self, turn: turns.Turn) -> KeptRun:
        old = self.earlier.text if self.earlier else ""
        text = old[: self._kept_chars]
        text += "".join(self._chunks)  # Python extends the copy where it is.
        turn.shared_chars(old, text, self._kept_chars)  # Later stages ask.
        size = sys.getsizeof(text) + self.budget.stored
        for trail in self.trails.values():
            size += sum(map(sys.getsizeof, (trail.items, *trail.inputs)))
            size += sum([checkpoint.held for checkpoint in trail.checkpoints])
        turn.held += size
        self.earlier = None  # An input, such as a filter's generator, may keep this run alive.
        return KeptRun(self.plans, text, self.trails)


class Loop(ResumedItems):
    """A loop's items. Iterating gives those whose steps have not been repeated."""

    def __init__(self, run: Run, number: int, items: list[Any], values: dict[str, Any]) -> None:
        super().__init__(items)
        plan = run.plans[number]
        self._run, self._reach = run, dict[int, float]()
        self._stored = run.budget.stored
        self._targets = [
            (values[name]._values, attributes)
            for name, attributes in plan.written.items()
            if type(values[name]) is Namespace
        ]
        inputs = [_value(values[name], name, attr, plan) for name, attr in plan.uses]
        # Two names for one namespace in one turn, but not in the next, would carry other values.
        spaces = [id(value) for value in values.values() if type(value) is Namespace]
        inputs.append([type(v) is Namespace and spaces.index(id(v)) + 1 for v in values.values()])
        self._trail = run.trails[number] = _Trail(items, inputs, run.chars(), [])
        if run.earlier is not None and (earlier := run.earlier.trails.get(number)):
            self._resume(earlier, run.earlier.text, [*plan.uses.values(), "whole"])

    def watch(self, value: Any, input: int, offset: int | None) -> Any:
        """`value` is an index into an input, or is compared with that input plus `offset`."""
        if isinstance(value, int | float):
            reach = value - offset if offset is not None else value if value >= 0 else math.inf
            if reach > self._reach.get(input, -math.inf):
                self._reach[input] = reach
        elif offset is None:  # It may name one of a list's methods.
            self._reach[input] = math.inf
        return value

    def count_up(self, numbers: range, input: int, offset: int) -> Iterator[int]:
        """`watch`, for each of `numbers` that a loop takes."""
        for number in numbers:
            yield self.watch(number, input, offset)
        self.watch(numbers.stop, input, offset)

    def __iter__(self) -> Iterator[Any]:
        last = min(max(self.start + 1, len(self) - _LAST_STEPS), len(self))
        yield from self[self.start : last]
        for steps in range(max(last, self.start + 1), len(self) + 1):
            self._checkpoint(steps)
            yield from self[steps : steps + 1]

    def _resume(self, earlier: _Trail, text: str, uses: list[Use]) -> None:
        limits = {}
        for at, (old, new) in enumerate(zip(earlier.inputs, self._trail.inputs, strict=True)):
            if old is not new and (limit := _agree_below(old, new, uses[at])) != math.inf:
                if limit is None:
                    return
                limits[at] = limit
        # A step knows whether there is a next item, and may read it.
        known = _agree_below(earlier.items, self._trail.items, "list") or 0
        checkpoints, budget = earlier.checkpoints[-_CHECKPOINTS:], self._run.budget
        while checkpoints:
            last = checkpoints[-1]
            if (
                last.steps < known
                and all(last.reach.get(at, -math.inf) < limit for at, limit in limits.items())
                and budget.has_room(last.stored)
            ):
                break
            checkpoints.pop()
        else:
            return
        self._trail.checkpoints.extend(checkpoints)
        self.start, self._reach = last.steps, dict(last.reach)
        self._run.repeat(text, earlier.start, earlier.start + last.chars)
        budget.stored += last.stored
        budget.has_repeats |= last.has_repeats
        for (values, _), state in zip(self._targets, last.state, strict=True):
            values.update(state)

    def _checkpoint(self, steps: int) -> None:
        state = [{k: v for k, v in values.items() if k in keys} for values, keys in self._targets]
        run, size = self._run, 0
        if data := [value for values in state for value in values.values()]:
            if run.budget.has_repeats and any(isinstance(v, list | tuple | dict) for v in data):
                return
            try:  # Only plain data can be written, and only that stays as it is.
                size = len(orjson.dumps(data))
            except orjson.JSONEncodeError:
                return
        if size <= _STATE_BYTES:
            chars, stored = run.chars() - self._trail.start, run.budget.stored - self._stored
            repeats, held = run.budget.has_repeats, _CHECKPOINT_BYTES * (1 + len(state)) + 32 * size
            checkpoint = _Checkpoint(steps, dict(self._reach), state, chars, stored, repeats, held)
            self._trail.checkpoints.append(checkpoint)


def _value(value: Any, name: str, attribute: str | None, plan: LoopPlan) -> Any:
    """In a form that `turns.same` can compare. It takes any other new object to have changed."""
    if attribute is not None and type(value) is Namespace:
        value = value._values.get(attribute, _ABSENT)
    elif type(value) is Macro and name in plan.macros and value.name == name:
        return value._func.__code__
    return Undefined if type(value) is Undefined else value


def _agree_below(old: Any, new: Any, use: Use) -> float | None:
    """The reach below which a step cannot tell the two apart. None if it always may."""
    if use == "list" and type(old) is type(new) is list:
        count = turns.shared(old, new)
        return math.inf if count == len(old) == len(new) else count
    if turns.same(old, new):
        return math.inf
    return min(old, new) if use == "number" and type(old) is type(new) is int else None
