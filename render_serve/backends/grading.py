"""Grades an engine that has no fingerprint, for each feature of a request."""

import datetime
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from render_serve.backends.backend import Backend, Refused
from render_serve.backends.comparing import LocalSource, Outcome, TooLong, compare
from render_serve.backends.probe_set import comparison_probes
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.rendered import Feature
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer, utc_today


class Trial(NamedTuple):
    option: str
    value: str

    @property
    def flags(self) -> str:
        return f"--{self.option.replace('_', '-')} {self.value}"


def flags_to_try(backend: Backend, options: RenderOptions, failed: Set[Feature]) -> list[Trial]:
    trials = []
    if backend.match and failed:
        trials.append(Trial("match", backend.match))
    else:
        if Feature.TEXT in failed and backend.loads_with_transformers:
            trials.append(Trial("tokenizer_loader", "transformers"))
        if Feature.CONTROL_TEXT in failed:
            trials.append(Trial("control_tokens", "parse"))
    return [trial for trial in trials if getattr(options, trial.option) != trial.value]


@dataclass(frozen=True)
class ProbeReport:
    outcomes: Sequence[Outcome]
    flags: tuple[str, ...] = ()  # For our side. They are likely to help, and were not tried.

    @cached_property
    def failures(self) -> dict[Feature | None, list[Outcome]]:
        """By feature, the probes for which we have IDs that the engine did not confirm."""
        return _failures(self._telling)

    @cached_property
    def passed(self) -> frozenset[Feature]:
        """Features for which at least one probe agreed and none failed."""
        return _passed(self._telling)

    @cached_property
    def _telling(self) -> list[Outcome]:
        passed = _passed([outcome for outcome in self.outcomes if outcome.probe.needs is None])
        return [o for o in self.outcomes if o.probe.needs is None or o.probe.needs in passed]

    def lines(self, names: tuple[str, str] = ("ours", "theirs")) -> list[str]:
        """Each failed feature's first difference, then the flags. Empty if nothing failed."""
        lines = []
        for feature, failed in self.failures.items():
            first, *rest = failed[0].lines(names)
            lines += [f"{feature} (probe {failed[0].probe.name}): {first}", *rest]
        return lines + ([f"try, on {names[0]}: {' '.join(self.flags)}"] if self.flags else [])


def _failures(outcomes: Sequence[Outcome]) -> dict[Feature | None, list[Outcome]]:
    agreed = {outcome.probe.feature for outcome in outcomes if outcome.agrees}
    failed: dict[Feature | None, list[Outcome]] = {}
    for outcome in outcomes:
        ours, theirs = outcome.refusals
        # An engine that refuses one shape of a feature has no IDs of its own for that shape, so
        # ours contradict nothing.
        excused = type(theirs) is Refused and outcome.probe.feature in agreed
        if not (outcome.agrees or ours or excused or isinstance(theirs, TooLong)):
            failed.setdefault(outcome.probe.feature, []).append(outcome)
    return failed


def _passed(outcomes: Sequence[Outcome]) -> frozenset[Feature]:
    agreed = {outcome.probe.feature for outcome in outcomes if outcome.agrees}
    return frozenset(feature for feature in agreed - _failures(outcomes).keys() if feature)


def control_tokens(renderer: PromptRenderer) -> list[str]:
    added = sorted(renderer.tokenizer.added_tokens.items())
    return [
        token.content
        for _, token in added
        if token.special or token.content in renderer.control_tokens
    ]


def failed_features(outcomes: Iterable[Outcome]) -> set[Feature]:
    return {o.probe.feature for o in outcomes if o.difference and o.probe.feature}


async def grade(
    backend: Backend, model: ServedModel, today: datetime.date | None = None
) -> ProbeReport:
    """Sends some 55 small requests, one at a time. Raises `Unprobeable` or `ProbeError`."""
    ours, date = LocalSource(model), today or utc_today()
    probes = comparison_probes(control_tokens(model.renderer))
    outcomes = [await compare(ours, backend, probe, date) for probe in probes]
    trials = flags_to_try(backend, model.renderer.options, failed_features(outcomes))
    return ProbeReport(outcomes, tuple(trial.flags for trial in trials))
