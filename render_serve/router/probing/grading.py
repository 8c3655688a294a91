"""Grades an engine that has no fingerprint, for each feature of a request."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import httpx

from render_serve.fingerprint.tokens import TokenDifference
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Feature
from render_serve.render.probes.probe import Probe
from render_serve.render.probes.wider import comparison_probes
from render_serve.render.renderer import Renderer, utc_today
from render_serve.router.probing.advice import flags_to_try
from render_serve.router.probing.comparing import Outcome, TooLong, compare
from render_serve.router.probing.peer import Peer
from render_serve.router.probing.sources import LocalSource, RemoteSource
from render_serve.router.probing.transport import Refused


@dataclass(frozen=True)
class Report:
    outcomes: Sequence[Outcome]
    flags: tuple[str, ...] = ()  # For our side. They are likely to help, and were not tried.

    @cached_property
    def failures(self) -> dict[Feature | None, list[Outcome]]:
        """Probes for which we have IDs that the engine did not confirm.

        An engine that refuses one shape of a feature has no IDs of its own for it, so ours
        contradict nothing. That is let pass if it agreed on another shape.
        """
        failed: dict[Feature | None, list[Outcome]] = {}
        for outcome in self.outcomes:
            ours, theirs = outcome.refusals
            excused = type(theirs) is Refused and outcome.probe.feature in self._agreed
            if not (outcome.agrees or ours or excused or isinstance(theirs, TooLong)):
                failed.setdefault(outcome.probe.feature, []).append(outcome)
        return failed

    @cached_property
    def passed(self) -> frozenset[Feature]:
        """Features for which at least one probe agreed and none failed."""
        return frozenset(feature for feature in self._agreed - self.failures.keys() if feature)

    @cached_property
    def _agreed(self) -> set[Feature | None]:
        return {outcome.probe.feature for outcome in self.outcomes if outcome.agrees}

    def lines(self, names: tuple[str, str] = ("ours", "theirs")) -> list[str]:
        """Each failed feature's first difference, then the flags. Empty if nothing failed."""
        lines = []
        for feature, failed in self.failures.items():
            first, *rest = failed[0].lines(names)
            lines += [f"{feature} (probe {failed[0].probe.name}): {first}", *rest]
        return lines + ([f"try, on {names[0]}: {' '.join(self.flags)}"] if self.flags else [])


def control_tokens(renderer: Renderer) -> list[str]:
    added = sorted(renderer.tokenizer.added_tokens.items())
    return [
        token.content
        for _, token in added
        if token.special or token.content in renderer.control_tokens
    ]


def failed_features(outcomes: Iterable[Outcome]) -> set[Feature]:
    return {o.probe.feature for o in outcomes if o.difference and o.probe.feature}


async def grade(
    client: httpx.AsyncClient, peer: Peer, renderer: Renderer, today: datetime.date | None = None
) -> Report:
    """Sends some 50 small requests, one at a time. Raises `Unprobeable` or `ProbeError`."""
    ours, theirs, date = LocalSource(renderer), RemoteSource(client, peer), today or utc_today()
    probes = comparison_probes(control_tokens(renderer))
    outcomes = [await compare(ours, theirs, probe, date) for probe in probes]
    trials = flags_to_try(peer.kind, renderer.options, failed_features(outcomes))
    return Report(outcomes, tuple(trial.flags for trial in trials))


async def recheck(
    client: httpx.AsyncClient,
    peer: Peer,
    renderer: Renderer,
    path: str,
    body: Json,
    date: datetime.date,
) -> TokenDifference | None:
    """Renders a live request on both sides. None if they agree, or either will not say.

    Raises `ProbeError`.
    """
    probe = Probe("live", None, path, body)
    outcome = await compare(LocalSource(renderer), RemoteSource(client, peer), probe, date)
    return outcome.difference
