"""Finds out what a worker is, and how far its rendering can be trusted."""

import dataclasses

from render_serve.backends.backend import Backend, Unprobeable
from render_serve.backends.client import ProbeError, Transport, WorkerFault
from render_serve.backends.grading import Grader
from render_serve.backends.ours import Ours
from render_serve.backends.profile import EventSource, Grade, Profile
from render_serve.backends.registry import detect
from render_serve.backends.vllm import Unknown
from render_serve.fingerprint.differences import explain, printable
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.rendered import Feature
from render_serve.router.kv.subscriber import reachable
from render_serve.router.pool.worker import Inspected
from render_serve.router.router_options import Target

_NAMES = ("router", "worker")


class Inspector:
    def __init__(self, model: ServedModel, transport: Transport, strict: bool) -> None:
        self.model, self.transport = model, transport
        self._strict = strict
        self._grader = Grader(model)

    async def inspect(self, target: Target) -> Inspected:
        """Raises `WorkerFault`."""
        try:
            backend = await detect(self.transport, target.url, target.engine)
            # Requests name the first, so a name that both sides know goes there.
            backend.models = tuple(sorted(backend.models, key=lambda n: n not in self.model.names))
            profile = await backend.describe(self.model)
            profile = dataclasses.replace(profile, events=_events(target, profile.events))
            if graded := await self._graded(target, backend, profile):
                return Inspected(backend, graded)
            return await self._probed(backend, profile)
        except ProbeError as error:
            raise WorkerFault("failed", str(error)) from error

    async def _graded(self, target: Target, backend: Backend, profile: Profile) -> Profile | None:
        """None: only probes can tell."""
        if not set(backend.models) & set(self.model.names):
            served = printable(", ".join(backend.models)) or "no model"
            why = (
                f"it serves {served}, not {self.model.names[0]}; if they are the same model, "
                "give the router that name too with --served-model-name"
            )
            return dataclasses.replace(profile, grade=Grade.OTHER_MODEL, explanation=why)
        if isinstance(backend, Ours):
            return await self._compared(backend, profile)
        if isinstance(backend, Unknown) and target.digest is None:
            why = "its engine is unknown: name one after its URL, as in ,engine=vllm"
            return dataclasses.replace(profile, explanation=why)
        if target.digest is not None:
            stated = dataclasses.replace(profile, digests=(target.digest,), grade=Grade.STATED)
            if self.model.manifest.accepts(target.digest):
                return stated
            why = f"its stated digest is not the router's, {self.model.manifest.digest}"
            return dataclasses.replace(stated, grade=Grade.MISMATCHED, explanation=why)
        return None

    async def _compared(self, backend: Ours, profile: Profile) -> Profile:
        if any(map(self.model.manifest.accepts, profile.digests)):
            return dataclasses.replace(profile, grade=Grade.MATCHED)
        if backend.manifest is None:
            lines = [backend.manifest_error or "it reports no fingerprint"]
        else:
            lines = list(explain(self.model.manifest, backend.manifest).lines(_NAMES))
        if profile.accepts_text:
            try:
                report = await self._grader.grade(backend, strict=True)
            except ProbeError as error:
                lines.append(f"no tokens were compared: {error}")
            else:
                # One differing token says enough, and a changed template fails every probe.
                failed = next(iter(report.failures.values()), [])
                lines += failed[0].lines(_NAMES) if failed else []
        return dataclasses.replace(profile, grade=Grade.MISMATCHED, explanation="\n".join(lines))

    async def _probed(self, backend: Backend, profile: Profile) -> Inspected:
        try:
            report = await self._grader.grade(backend, strict=self._strict)
        except Unprobeable as error:
            why = (
                f"{error}; to vouch for it, put ,digest={self.model.manifest.digest} after its URL"
            )
            return Inspected(backend, dataclasses.replace(profile, explanation=why))
        escapes = Feature.CONTROL_TEXT in report.passed.difference(report.habits)
        profile = dataclasses.replace(
            profile,
            grade=report.grade,
            digests=(self.model.manifest.digest,),
            features=report.features,
            habits=report.habits,
            escapes=self.model.manifest.escapes and escapes,
            explanation="\n".join(report.lines(_NAMES)),
        )
        return Inspected(backend, profile, report.predicted)


def _events(target: Target, reported: EventSource | None) -> EventSource | None:
    source = reported
    if target.events is not None:
        source = (reported or EventSource(""))._replace(
            endpoint=target.events, replay_endpoint=None
        )
    if source is None or (endpoint := reachable(source.endpoint, target.url)) is None:
        return None
    replay = target.replay or source.replay_endpoint
    return source._replace(
        endpoint=endpoint, replay_endpoint=reachable(replay, target.url) if replay else None
    )
