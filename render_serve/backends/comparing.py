"""Compares what two sources make of one request: a renderer, a server or an exported manifest."""

import asyncio
import datetime
from array import array
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from render_serve.backends.backend import Backend, Refused, Unaskable
from render_serve.backends.prediction import Imitation
from render_serve.dialects.registry import COMPLETIONS
from render_serve.fingerprint.differences import (
    TokenDifference,
    first_difference,
    printable,
    shared_prefix,
    shown_ids,
)
from render_serve.fingerprint.manifest import Manifest
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import FIXED_PROBES, Probe
from render_serve.protocol.errors import RenderError

_DAY = datetime.timedelta(days=1)


class Source(Protocol):
    manifest: Manifest | None
    takes_date: bool  # False: it reads its own clock, in its own time zone.

    @property
    def longest_prompt(self) -> int | None: ...

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        """Raises `Refused` or `ProbeError`."""

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        """The text of those IDs that it can show."""


class LocalSource:
    takes_date = True
    longest_prompt = None

    def __init__(self, model: ServedModel) -> None:
        self.model, self.renderer = model, model.renderer
        self.manifest: Manifest | None = model.manifest

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        try:
            return await asyncio.to_thread(self._ids, probe, date)
        except RenderError as error:
            raise Refused(error.message) from error

    def _ids(self, probe: Probe, date: datetime.date) -> list[int]:
        return probe.ids(self.model, date)

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        piece = self.renderer.tokenizer.piece
        return {token_id: piece(token_id) for token_id in ids}


class Predicted(LocalSource):
    """What an engine would make of a request, if it had our files and its own habits."""

    def __init__(self, backend: Backend, files: Imitation) -> None:
        super().__init__(files.model)
        self._backend, self._files = backend, files

    def _ids(self, probe: Probe, date: datetime.date) -> list[int]:
        return self._backend.predict(probe, date, self._files)


class Remembered:
    """Asks a server once for each probe, however many renders it is compared with."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.manifest, self.takes_date = source.manifest, source.takes_date
        self.longest_prompt = source.longest_prompt
        self._ids: dict[tuple[str, datetime.date], array[int] | Refused] = {}
        self._pieces: dict[int, str] = {}

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        if (key := (probe.name, date)) not in self._ids:
            ids = await _ask(self._source, probe, date)
            self._ids[key] = ids if isinstance(ids, Refused) else array("q", ids)
        if isinstance(answer := self._ids[key], Refused):
            raise answer
        return answer.tolist()

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        self._pieces |= await self._source.pieces([i for i in ids if i not in self._pieces])
        return self._pieces


class StoredSource:
    """Knows only the fixed probes, at their own date."""

    takes_date = False
    longest_prompt = None

    def __init__(self, manifest: Manifest, *, same_date: bool) -> None:
        """`same_date`: whether the other side can be asked at that date."""
        self._stale = not same_date and "reads_date" in manifest.info
        self.manifest: Manifest | None = manifest
        self._samples = manifest.samples

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        if self._samples is None or probe not in FIXED_PROBES:
            raise Unaskable("the manifest holds no IDs for it")
        if self._stale and probe.path != COMPLETIONS.path:
            raise Unaskable("the manifest holds IDs for another date")
        if probe.name not in self._samples.ids:
            raise Refused("it was refused when the manifest was made")
        return self._samples.ids[probe.name]

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        known = self._samples.pieces if self._samples else {}
        return {token_id: known[token_id] for token_id in ids if token_id in known}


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
