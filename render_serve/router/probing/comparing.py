"""Compares what two sources make of one request."""

import datetime
from typing import NamedTuple

from render_serve.fingerprint.differences import printable
from render_serve.fingerprint.tokens import (
    TokenDifference,
    first_difference,
    shared_prefix,
    shown_ids,
)
from render_serve.render.probes.probe import Probe
from render_serve.router.probing.sources import Source
from render_serve.router.probing.transport import Refused, Unaskable

_DAY = datetime.timedelta(days=1)


class Outcome(NamedTuple):
    probe: Probe
    difference: TokenDifference | None = None
    refusals: tuple[Refused | None, Refused | None] = (None, None)  # Ours, and theirs.

    @property
    def agrees(self) -> bool:
        """Both gave IDs, and the same ones."""
        return self.difference is None and not any(self.refusals)

    @property
    def asked(self) -> bool:
        return not any(isinstance(refusal, Unaskable) for refusal in self.refusals)

    @property
    def differs(self) -> bool:
        """The IDs differ, or only one side would render it."""
        return self.asked and not self.agrees and not all(self.refusals)

    def lines(self, names: tuple[str, str]) -> list[str]:
        if self.difference is not None:
            return self.difference.lines(names)
        return [
            f"{name} {'cannot be asked' if isinstance(refusal, Unaskable) else 'refuses it'}: "
            + printable(str(refusal))
            for name, refusal in zip(names, self.refusals, strict=True)
            if refusal is not None
        ]


class TooLong(Unaskable):
    """The probe does not fit the server's context, which says nothing about how it renders."""


async def compare(ours: Source, theirs: Source, probe: Probe, date: datetime.date) -> Outcome:
    """A side that reads its own clock may be a day ahead or behind. Raises `ProbeError`."""
    a, b = await _ask(ours, probe, date), await _ask(theirs, probe, date)
    if isinstance(a, Refused) or isinstance(b, Refused):
        return Outcome(probe, refusals=(_refusal(a, ours, b), _refusal(b, theirs, a)))
    if a != b and ours.takes_date and not theirs.takes_date:
        a = await _closest(ours, probe, date, a, b)
    elif a != b and theirs.takes_date and not ours.takes_date:
        b = await _closest(theirs, probe, date, b, a)
    if a == b:
        return Outcome(probe)
    at = shared_prefix(a, b)
    shown = {*shown_ids(a, at), *shown_ids(b, at)}
    mine, other = await ours.pieces(shown), await theirs.pieces(shown_ids(b, at))
    return Outcome(
        probe,
        first_difference(
            a,
            b,
            lambda i: mine.get(i, other.get(i, f"<{i}>")),
            lambda i: other.get(i, mine.get(i, f"<{i}>")),
        ),
    )


async def _ask(source: Source, probe: Probe, date: datetime.date) -> list[int] | Refused:
    try:
        return await source.ids(probe, date)
    except Refused as refusal:
        return refusal


def _refusal(
    result: list[int] | Refused, source: Source, other: list[int] | Refused
) -> Refused | None:
    if not isinstance(result, Refused):
        return None
    limit = source.longest_prompt
    if limit is not None and not isinstance(other, Refused) and len(other) > limit:
        return TooLong(f"its context is too short for {len(other)} tokens")
    return result


async def _closest(
    source: Source, probe: Probe, date: datetime.date, ids: list[int], target: list[int]
) -> list[int]:
    """The render that follows `target` furthest, so that the date is not shown as the cause."""
    nearby = [await _ask(source, probe, day) for day in (date - _DAY, date + _DAY)]
    candidates = [ids, *(result for result in nearby if not isinstance(result, Refused))]
    return max(candidates, key=lambda other: (other == target, shared_prefix(other, target)))
