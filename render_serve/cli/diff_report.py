"""Carries out `diff`, and words what it finds."""

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import BinaryIO

from render_serve.backends.backend import Backend, Unprobeable
from render_serve.backends.comparing import LocalSource, Outcome, Source, StoredSource, compare
from render_serve.backends.grading import Grader, failed_features, flags_to_try
from render_serve.backends.probe_set import comparison_probes
from render_serve.cli.diff_findings import NAMES, Findings
from render_serve.cli.diff_fleet import check_workers, note_grade
from render_serve.cli.fingerprint_targets import Target
from render_serve.cli.request_files import Record, read_requests, request_of
from render_serve.dialects.registry import COMPLETIONS, guess_dialect
from render_serve.fingerprint.differences import explain, printable
from render_serve.fingerprint.manifest import Manifest
from render_serve.pipeline.probes import FIXED_PROBES, PROBE_DATE, Probe
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.protocol.rendered import Feature
from render_serve.render.renderer import utc_today

_REQUESTS_SHOWN = 5


async def compare_targets(
    a: Target, b: Target, requests: Iterable[Probe] | None, found: Findings
) -> bool:
    """Whether they agree. Raises `SetupError` if that cannot be told."""
    if requests is not None and (stored := next((t for t in (a, b) if t.source is None), None)):
        raise SetupError(f"--requests needs models or servers, and {stored.name} is a manifest")
    found.say(f"A: {a}\nB: {b}\n")
    found.add_sides(a, b)
    pair = _Pair(a, b)
    if a.manifest is None or b.manifest is None:
        same = await _by_probes(pair, found)
    elif same := _by_digests(set(a.digests), set(b.digests), found):
        _note_context(a.manifest, b.manifest, found)
    else:
        await _explain(pair, a.manifest, b.manifest, found)
    if requests is not None:
        found.say("")
        same &= await _by_requests(pair, requests, found)
    for name, target in zip(NAMES, (a, b), strict=True):
        same &= await check_workers(name, target, found)
    return same


class _Pair:
    def __init__(self, a: Target, b: Target) -> None:
        self.sources = _source(a, b), _source(b, a)
        models = [source for source in self.sources if isinstance(source, LocalSource)]
        self.ours = models[0] if models else None
        self.theirs = self.sources[self.sources[0] is self.ours]
        self.grader = Grader(self.ours.model) if self.ours else None
        self._stored = a.source is None or b.source is None
        self.date: datetime.date = PROBE_DATE if self._stored else utc_today()

    async def run(self, sources: Sequence[Source] = ()) -> list[Outcome]:
        a, b = sources or self.sources
        if self._stored:
            probes = [probe for probe in comparison_probes() if probe in FIXED_PROBES]
        else:
            probes = await self.grader.probes(self.theirs) if self.grader else comparison_probes()
        outcomes = [await compare(a, b, probe, self.date) for probe in probes]
        # One that also uses a feature that differs would put the blame on the wrong feature.
        known = {outcome.probe.feature for outcome in outcomes if outcome.differs}
        return [outcome for outcome in outcomes if outcome.probe.needs not in known]


def _source(target: Target, other: Target) -> Source:
    if target.source is not None:
        return target.source
    assert target.manifest is not None
    manifests = (target.manifest, other.manifest)
    free = all(m is not None and "date" not in m.parts.get("options", {}) for m in manifests)
    return StoredSource(target.manifest, same_date=free)


def _by_digests(a: set[str], b: set[str], found: Findings) -> bool:
    if not (a and b and (a <= b or b <= a)):
        return False
    wider, other = NAMES if a > b else NAMES[::-1]
    found.say("The fingerprints are equal." if a == b else f"{wider} takes the IDs of {other}.")
    return True


def _note_context(a: Manifest, b: Manifest, found: Findings) -> None:
    ours, theirs = a.info.get("max_model_len"), b.info.get("max_model_len")
    if ours and theirs and ours != theirs:
        lengths = printable(f"The context lengths differ: A {ours}, B {theirs}.")
        found.say(f"{lengths} Only a prompt that asks to be cut to fit gets other IDs.")


async def _explain(pair: _Pair, a: Manifest, b: Manifest, found: Findings) -> None:
    explanation = explain(a, b)
    found.facts["parts"] = [part.name for part in explanation.parts]
    if explanation.equal:
        found.say("Each side takes a fingerprint that the other refuses.")
        return
    found.say("\n".join(explanation.findings(NAMES)) + "\n")
    try:
        outcomes = [outcome for outcome in await pair.run() if outcome.asked]
    except Unprobeable:
        outcomes = []  # A worker that runs on token IDs alone.
    found.count("probes", outcomes)
    if differing := [outcome for outcome in outcomes if outcome.differs]:
        found.say(_show(f"{len(differing)} of {len(outcomes)} probes differ", differing))
    elif outcomes:
        found.say(f"All {len(outcomes)} probes agree, but other requests may not.")
    else:
        found.say("One side cannot show its token IDs, so no probe was compared.")
    advice = zip(("B", "A"), (explanation.flags, explain(b, a).flags), strict=True)
    ways = [printable(f"on {name}: {', '.join(flags)}") for name, flags in advice if flags]
    if ways:
        found.say("\nTo agree, " + "\n      or, ".join(ways))


async def _by_probes(pair: _Pair, found: Findings) -> bool:
    outcomes = await pair.run()
    found.count("probes", outcomes)
    agreeing, unchecked = [], []
    for feature, grouped in groupby(outcomes, lambda outcome: outcome.probe.feature):
        group = list(grouped)
        if differing := [outcome for outcome in group if outcome.differs]:
            found.say(_show(f"{feature}: {len(differing)} of {len(group)} differ", differing))
        elif unasked := [outcome for outcome in group if not outcome.asked]:
            unchecked.append(f"{feature} is not fully checked: {unasked[0].lines(NAMES)[0]}")
        else:
            agreeing.append(str(feature))
    differing = [outcome for outcome in outcomes if outcome.differs]
    if differing and agreeing:
        found.say(f"The same for: {', '.join(agreeing)}")
    for line in unchecked:
        found.say(line)
    if pair.grader and isinstance(pair.theirs, Backend):
        await note_grade(pair.grader, pair.theirs, found)
    asked = sum(outcome.asked for outcome in outcomes)
    if differing:
        found.say(f"\n{len(differing)} of {asked} probes differ.")
        await _try_flags(pair, differing, found)
        return False
    if not {Feature.TEXT, Feature.CHAT} <= {o.probe.feature for o in outcomes if o.agrees}:
        raise SetupError("no probe differs, but plain text and chat could not both be compared")
    found.say(f"All {asked} probes agree. Without a fingerprint, that is evidence and not proof.")
    return True


async def _try_flags(pair: _Pair, differing: Sequence[Outcome], found: Findings) -> None:
    """Loads the model again with the likely flags, and says how far they got."""
    for side in (0, 1):
        ours, theirs = pair.sources[side], pair.sources[1 - side]
        if not isinstance(ours, LocalSource) or not isinstance(theirs, Backend):
            continue
        renderer = ours.renderer
        trials = flags_to_try(theirs, renderer.options, failed_features(differing))
        if not trials:
            return
        changes = {trial.option: trial.value for trial in trials}
        options = dataclasses.replace(renderer.options, **changes)  # type: ignore[arg-type]
        try:
            changed = LocalSource(Renderer(renderer.files, options).served_as())
        except SetupError:
            return  # Advice that cannot be followed is no advice.
        left = sum(outcome.differs for outcome in await pair.run((changed, theirs)))
        if left < len(differing):
            flags = " ".join(trial.flags for trial in trials)
            found.say(
                f"With {flags} on {NAMES[side]}, {f'{left} still do' if left else 'none do'}."
            )


async def _by_requests(pair: _Pair, requests: Iterable[Probe], found: Findings) -> bool:
    total = differing = skipped = 0
    for request in requests:
        outcome = await compare(*pair.sources, request, pair.date)
        found.count("requests", [outcome])
        total += 1
        differing += outcome.differs
        skipped += not outcome.agrees and not outcome.differs
        if not outcome.agrees and (differing if outcome.differs else skipped) <= _REQUESTS_SHOWN:
            first, *rest = outcome.lines(NAMES)
            found.say("\n".join([f"{request.name}: {first}", *rest]))
    if skipped == total:
        raise SetupError("no request in the file could be compared")
    note = f" {skipped} could not be compared." if skipped else ""
    found.say(f"{differing} of {total} requests differ.{note}")
    return not differing


def _show(title: str, differing: Sequence[Outcome]) -> str:
    # Differing IDs say more than a refusal does.
    outcome = next((o for o in differing if o.difference is not None), differing[0])
    first, *rest = outcome.lines(NAMES)
    return "\n".join([f"{title}. In {outcome.probe.name!r}, {first}", *rest])


def read_probes(file: BinaryIO) -> list[Probe]:
    """Raises `SetupError` for any bad line: a gate must not pass on part of its input."""
    name = file.name
    records = read_requests(file, lambda size: None)
    probes = [probe for record in records for probe in _each_prompt(_probe(record, name))]
    if not probes:
        raise SetupError(f"{name} holds no request")
    return probes


def _probe(record: Record, source: str) -> Probe:
    try:
        path, body = request_of(record)
        if not isinstance(body, dict):
            raise RenderError("not a JSON object")
        if guess_dialect(body) is None:
            raise RenderError("no messages, prompt or input")
    except RenderError as error:
        raise SetupError(f"{source}, {record.where}: {error.message}") from error
    return Probe(record.where, None, path, body)


def _each_prompt(probe: Probe) -> list[Probe]:
    """A comparison looks at one prompt, so a batch is taken apart."""
    batch = probe.body.get("prompt") if probe.path == COMPLETIONS.path else None
    if not (batch and isinstance(batch, list) and isinstance(batch[0], str | list)):
        return [probe]
    return [
        probe._replace(name=f"{probe.name}, prompt {number}", body={**probe.body, "prompt": prompt})
        for number, prompt in enumerate(batch, 1)
    ]
