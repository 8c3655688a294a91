"""Grades an engine that has no fingerprint, for each feature of a request."""

import asyncio
import datetime
import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from render_serve.backends.backend import Backend, Failed, Late, Refused
from render_serve.backends.comparing import (
    LocalSource,
    Outcome,
    Predicted,
    Remembered,
    Source,
    TooLong,
    compare,
)
from render_serve.backends.image_probes import ImageProbes
from render_serve.backends.prediction import Imitation
from render_serve.backends.probe_set import probes_for
from render_serve.backends.profile import Grade
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe, text
from render_serve.protocol.errors import SetupError
from render_serve.protocol.rendered import Feature
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import utc_today

log = logging.getLogger(__name__)

# A difference here that no habit explains means other files or settings.
BASIC = frozenset({Feature.TEXT, Feature.CHAT, Feature.COMPLETION})
_LOADERS = {
    "transformers": "loads the tokenizer through transformers, which splits some text another way",
    "file": "follows tokenizer.json, which splits some text another way",
}
_HABITS = {
    Feature.CHAT: "passes plain turns to the template another way",
    Feature.COMPLETION: "adds special tokens to a completion another way",
    Feature.PARTS: "joins content parts another way",
    Feature.DEVELOPER: "places developer turns another way",
    Feature.LATE_SYSTEM: "places later system turns another way",
    Feature.TOOLS: "rewrites tool definitions, or leaves out those that the template ignores",
    Feature.TOOL_HISTORY: "passes tool calls and results to the template another way",
    Feature.REASONING: "passes earlier reasoning to the template another way",
    Feature.CONTROL_TEXT: "reads control-token text from users as control tokens",
    Feature.PREFILL: "continues a last assistant turn another way",
    Feature.DOCUMENTS: "passes documents to the template another way",
    Feature.TEMPLATE_KWARGS: "turns request options into template variables another way",
    Feature.IMAGES: "passes images to the template another way",
}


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
    outcomes: Sequence[Outcome]  # Against the prediction, for those that it could speak for.
    passed: frozenset[Feature]  # Requests that use only these may go as our IDs.
    habits: Mapping[Feature, str] = field(default_factory=dict)  # Differences that we predicted.
    predicted: Source | None = None  # The prediction, if the basic features bore it out.
    flags: tuple[str, ...] = ()  # For our side. They are likely to help, and were not tried.

    @property
    def grade(self) -> Grade:
        return Grade.COMPATIBLE if self.habits else Grade.PROBED

    @property
    def features(self) -> dict[Feature, bool]:
        """`IMAGES` is among them only for a model whose images are rendered."""
        unprobed = {Feature.MEDIA, Feature.IMAGES} - {o.probe.feature for o in self.outcomes}
        return {feature: feature in self.passed for feature in Feature if feature not in unprobed}

    @cached_property
    def failures(self) -> dict[Feature | None, list[Outcome]]:
        """By feature, the probes for which we have IDs that the engine did not confirm."""
        found = _failures(_telling(self.outcomes))
        return {feature: failed for feature, failed in found.items() if feature not in self.passed}

    def lines(self, names: tuple[str, str] = ("ours", "theirs")) -> list[str]:
        """Each failed feature's first difference, then the flags. Empty if nothing failed."""
        lines = []
        for feature, failed in self.failures.items():
            first, *rest = failed[0].lines(names)
            lines += [f"{feature} (probe {failed[0].probe.name}): {first}", *rest]
            if feature is Feature.IMAGES and failed[0].difference:
                lines.append("  see that both have the same --mm-processor-kwargs")
        return lines + ([f"try, on {names[0]}: {' '.join(self.flags)}"] if self.flags else [])


def _failures(outcomes: Sequence[Outcome]) -> dict[Feature | None, list[Outcome]]:
    agreed = {outcome.probe.feature for outcome in outcomes if outcome.agrees}
    failed: dict[Feature | None, list[Outcome]] = {}
    for outcome in outcomes:
        ours, theirs = outcome.refusals
        # An engine that refuses one shape of a feature has no IDs of its own for that shape, so
        # ours contradict nothing.
        excused = type(theirs) in (Refused, Late) and outcome.probe.feature in agreed
        if not (outcome.agrees or ours or excused or isinstance(theirs, TooLong)):
            failed.setdefault(outcome.probe.feature, []).append(outcome)
    return failed


def _passed(outcomes: Sequence[Outcome]) -> frozenset[Feature]:
    """Features for which at least one probe agreed and none failed."""
    agreed = {outcome.probe.feature for outcome in outcomes if outcome.agrees}
    return frozenset(feature for feature in agreed - _failures(outcomes).keys() if feature)


def _telling(outcomes: Sequence[Outcome]) -> list[Outcome]:
    passed = _passed([outcome for outcome in outcomes if outcome.probe.needs is None])
    return [o for o in outcomes if o.probe.needs is None or o.probe.needs in passed]


def failed_features(outcomes: Iterable[Outcome]) -> set[Feature]:
    return {o.probe.feature for o in outcomes if o.difference and o.probe.feature}


async def explained(
    outcome: Outcome, predicted: Source, theirs: Source, date: datetime.date
) -> Outcome:
    """`outcome` compares our own IDs. The result agrees if the engine did as we predict."""
    if outcome.agrees or outcome.refusals[0] or not outcome.asked:
        return outcome
    second = await compare(predicted, theirs, outcome.probe, date)
    if not second.asked:  # We cannot predict this one, so it shows nothing.
        return second
    if all(second.refusals):
        return Outcome(outcome.probe)
    return outcome if second.refusals[0] else second


def _suited(probes: ImageProbes, theirs: Source) -> list[Probe]:
    if theirs.manifest is not None or not isinstance(theirs, Backend):
        return probes.chats
    if theirs.renders_images:
        return [*probes.chats, *probes.expansions[:1]]
    # Each of these runs its model, and the largest might run it out of memory.
    return probes.expansions[: 3 if theirs.takes_images else 1]


class Grader:
    """For one model. What it builds to predict engines is built once, when one first needs it."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._ours = LocalSource(model)
        self._probes: list[Probe] = []
        self._images: ImageProbes | None = None
        self._imitations: dict[str, Imitation | None] = {}  # By tokenizer loader.
        self._building = asyncio.Lock()

    async def grade(
        self,
        backend: Backend,
        *,
        strict: bool,
        today: datetime.date | None = None,
        again: bool = False,
    ) -> ProbeReport:
        """`strict` allows no habit. Raises `Unprobeable` or `ProbeError`.

        `again` spares the costly probes of images to a process that has passed them.
        """
        theirs, date = Remembered(backend), today or utc_today()
        outcomes = await self._compare(theirs, await self.probes(backend, again), date)
        exact = ProbeReport(outcomes, _passed(_telling(outcomes)))
        if not strict:
            return await self._allowing_habits(exact, backend, theirs, date)
        trials = flags_to_try(backend, self._model.renderer.options, failed_features(outcomes))
        return replace(exact, flags=tuple(trial.flags for trial in trials))

    async def grade_images(self, backend: Backend) -> ProbeReport:
        """Only whether it takes them, for an engine that somebody vouches for."""
        first = (await self._image_probes()).expansions[:1]
        outcomes = await self._compare(backend, first, utc_today())
        return ProbeReport(outcomes, _passed(outcomes))

    async def _compare(
        self, theirs: Source, probes: Sequence[Probe], date: datetime.date
    ) -> list[Outcome]:
        outcomes = []
        for probe in probes:
            outcomes.append(outcome := await compare(self._ours, theirs, probe, date))
            refusal = outcome.refusals[1]
            # Images come last. Neither a busy engine nor one that has failed at them gets more.
            if isinstance(refusal, Failed | Late):
                break
        return outcomes

    async def probes(self, theirs: Source, again: bool = False) -> list[Probe]:
        async with self._building:
            self._probes = self._probes or await asyncio.to_thread(probes_for, self._model.renderer)
        # A token that only the other side has would follow our last one.
        extra = (await theirs.pieces([self._model.renderer.tokenizer.vocab_size])).values()
        images = _suited(await self._image_probes(), theirs)[: 1 if again else None]
        return [*(text("extra-token", piece) for piece in extra if piece), *self._probes, *images]

    async def _image_probes(self) -> ImageProbes:
        async with self._building:
            self._images = self._images or await asyncio.to_thread(ImageProbes, self._model)
            return self._images

    async def _allowing_habits(
        self, exact: ProbeReport, backend: Backend, theirs: Source, date: datetime.date
    ) -> ProbeReport:
        own, closest = self._model.renderer.options.tokenizer_loader, exact
        # An engine's loader depends on its release, and the other one takes seconds to build.
        for loader in sorted(_LOADERS, key=lambda name: name != own):
            if (predicted := await self._predicted(backend, loader)) is None:
                continue
            outcomes = [await explained(o, predicted, theirs, date) for o in exact.outcomes]
            if (passed := _passed(_telling(outcomes))) >= BASIC:
                pairs = zip(exact.outcomes, outcomes, strict=True)
                excused = [first.probe for first, then in pairs if then.agrees and first.differs]
                habits = await self._habits(excused, backend, loader, date)
                # We cut a prompt ourselves, and how an engine would says nothing of its files.
                return ProbeReport(outcomes, passed | {Feature.TRUNCATION}, habits, predicted)
            if sum(o.agrees for o in outcomes) > sum(o.agrees for o in closest.outcomes):
                closest = ProbeReport(outcomes, exact.passed)
        return closest

    async def _habits(
        self, excused: Sequence[Probe], backend: Backend, loader: str, date: datetime.date
    ) -> dict[Feature, str]:
        """What agrees with us once it has our tokenizer differed through its loader alone."""
        same_loader = await self._predicted(backend, self._model.renderer.options.tokenizer_loader)
        assert same_loader is not None
        habits: dict[Feature, str] = {}
        for probe in sorted(excused, key=lambda probe: probe.needs is not None):
            agrees = (await compare(self._ours, same_loader, probe, date)).agrees
            if agrees or probe.feature is Feature.TEXT:
                habits[Feature.TEXT] = _LOADERS[loader]
            elif probe.feature in _HABITS and probe.needs not in habits:
                habits[probe.feature] = _HABITS[probe.feature]
        return habits

    async def _predicted(self, backend: Backend, loader: str) -> Predicted | None:
        async with self._building:
            if loader not in self._imitations:
                self._imitations[loader] = await asyncio.to_thread(self._imitate, loader)
        files = self._imitations[loader]
        return None if files is None else Predicted(backend, files)

    def _imitate(self, loader: str) -> Imitation | None:
        try:
            return Imitation(self._model, loader)
        except SetupError as error:
            log.warning("cannot predict an engine whose tokenizer loader is %s: %s", loader, error)
            return None
