"""Finds out what a worker is, and how far its rendering can be trusted."""

import dataclasses
import logging
from collections import deque
from collections.abc import Sequence

from render_serve.backends.backend import Backend, Unprobeable
from render_serve.backends.client import ProbeError, Transport, WorkerFault
from render_serve.backends.grading import Grader
from render_serve.backends.listing import Listing
from render_serve.backends.ours import Ours
from render_serve.backends.profile import IMAGES, EventSource, Grade, Profile
from render_serve.backends.registry import detect
from render_serve.backends.vllm import Unknown
from render_serve.fingerprint.differences import explain, printable
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.rendered import Feature
from render_serve.router.kv.subscriber import reachable
from render_serve.router.pool.matching import Match, matches
from render_serve.router.pool.worker import Inspected
from render_serve.router.router_options import Target

log = logging.getLogger(__name__)

_NAMES = ("router", "worker")
_PROCESSES = 1024


class Inspector:
    def __init__(
        self,
        model: ServedModel,
        transport: Transport,
        strict: bool,
        added: Sequence[ServedModel] = (),
    ) -> None:
        self.model, self.transport = model, transport
        self._models = [model, *added]
        self._graders = {each.base: _ModelGrader(each, strict) for each in self._models}

    async def inspect(self, target: Target) -> Inspected:
        """Raises `WorkerFault`."""
        try:
            backend = await detect(self.transport, target.url, target.engine)
            match = self._match(backend)
            if match is not None:
                backend.prefer(match.model.names, match.own_adapter)
            profile = await backend.describe(match.model if match else self.model)
            if match is None:
                return Inspected(backend, self._of_other_model(backend, profile))
            profile = dataclasses.replace(
                profile,
                model=match.model.base,
                adapters=backend.adapters,
                prefills_only=target.role == "prefill",
                events=_events(target, profile.events),
            )
            return await self._graders[match.model.base].grade(target, backend, profile)
        except ProbeError as error:
            raise WorkerFault("failed", str(error)) from error

    def _match(self, backend: Backend) -> Match | None:
        found = matches(self._models, Listing(backend.models, backend.adapters))
        if len(found) > 1:
            first, *others = (match.model.base for match in found)
            said = "worker %s is used for %s alone, though it also lists %s: a worker has one model"
            log.warning(said, backend.url, first, ", ".join(others))
        return found[0] if found else None

    def _of_other_model(self, backend: Backend, profile: Profile) -> Profile:
        served = printable(", ".join(backend.models)) or "no model"
        why = (
            f"it serves {served}, not {' or '.join(self._graders)}; if they are the same model, "
            "give the router that name too with --served-model-name, and else use --add-model"
        )
        return dataclasses.replace(profile, grade=Grade.OTHER_MODEL, explanation=why)


class _ModelGrader:
    def __init__(self, model: ServedModel, strict: bool) -> None:
        self.model = model
        self._strict = strict
        self._grader = Grader(model)
        # The URLs and boot IDs of those that have passed the probes of images.
        self._took_images: deque[tuple[str, str | None]] = deque(maxlen=_PROCESSES)

    async def grade(self, target: Target, backend: Backend, profile: Profile) -> Inspected:
        if graded := await self._graded(target, backend, profile):
            return Inspected(backend, graded)
        return await self._probed(backend, profile)

    async def _graded(self, target: Target, backend: Backend, profile: Profile) -> Profile | None:
        """None: only probes can tell."""
        if isinstance(backend, Ours):
            return await self._compared(backend, profile)
        if isinstance(backend, Unknown) and target.digest is None:
            why = "its engine is unknown: name one after its URL, as in ,engine=vllm"
            return dataclasses.replace(profile, explanation=why)
        if target.digest is not None:
            stated = dataclasses.replace(profile, digests=(target.digest,), grade=Grade.STATED)
            if self.model.manifest.accepts(target.digest):
                return await self._with_images_tried(backend, stated)
            why = f"its stated digest is not the router's, {self.model.manifest.digest}"
            return dataclasses.replace(stated, grade=Grade.MISMATCHED, explanation=why)
        return None

    async def _with_images_tried(self, backend: Backend, profile: Profile) -> Profile:
        """A digest does not say that an engine was started so as to take images."""
        report = await self._grader.grade_images(backend)
        if not report.failures:
            return profile
        capabilities, why = profile.capabilities - {IMAGES}, "\n".join(report.lines(_NAMES))
        return dataclasses.replace(profile, capabilities=capabilities, explanation=why)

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
        boot_id = (await backend.poll()).boot_id if self.model.renderer.image_processor else None
        again = (backend.url, boot_id) in self._took_images
        try:
            report = await self._grader.grade(backend, strict=self._strict, again=again)
        except Unprobeable as error:
            why = (
                f"{error}; to vouch for it, put ,digest={self.model.manifest.digest} after its URL"
            )
            return Inspected(backend, dataclasses.replace(profile, explanation=why))
        if boot_id and not again and Feature.IMAGES in report.passed:
            self._took_images.append((backend.url, boot_id))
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
