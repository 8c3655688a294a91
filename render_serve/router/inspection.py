"""Finds out what a worker is, and how far its rendering can be trusted."""

import dataclasses
from collections.abc import Sequence

import httpx

from render_serve.fingerprint.differences import explain, printable
from render_serve.protocol.rendered import Feature
from render_serve.render.renderer import Renderer
from render_serve.router.adapters.base import Adapter
from render_serve.router.adapters.llamacpp import LlamaCppAdapter
from render_serve.router.adapters.ours import OurAdapter
from render_serve.router.adapters.sglang import SglangAdapter
from render_serve.router.adapters.trtllm import TrtllmAdapter
from render_serve.router.adapters.vllm import VllmAdapter
from render_serve.router.kv.feed import reachable
from render_serve.router.probing.grading import grade
from render_serve.router.probing.peer import EngineKind, Peer, detect
from render_serve.router.probing.transport import ProbeError, Unprobeable
from render_serve.router.profile import EventSource, Grade, Profile
from render_serve.router.targets import Target
from render_serve.router.transport import Transport, WorkerFault
from render_serve.router.worker import Known

_NAMES = ("router", "worker")
_ADAPTERS: dict[EngineKind, type[Adapter]] = {
    EngineKind.RENDER_SERVE: OurAdapter,
    EngineKind.SGLANG: SglangAdapter,
    EngineKind.TRTLLM: TrtllmAdapter,
}


class Inspector:
    def __init__(
        self,
        renderer: Renderer,
        model_names: Sequence[str],
        transport: Transport,
        client: httpx.AsyncClient,
    ) -> None:
        self._renderer = renderer
        self._manifest = renderer.fingerprint
        self._model_names = model_names
        self._transport = transport
        self._client = client

    async def inspect(self, target: Target) -> Known:
        """Raises `WorkerFault`."""
        try:
            peer = await detect(self._client, target.url)
            if target.engine is not None:
                peer = dataclasses.replace(peer, kind=EngineKind(target.engine))
            # Requests name the first, so a name that both sides know goes there.
            models = sorted(peer.models, key=lambda name: name not in self._model_names)
            adapter = self._adapter(dataclasses.replace(peer, models=tuple(models)))
            profile = await adapter.describe()
            profile = dataclasses.replace(profile, events=_events(target, profile.events))
            return Known(adapter, await self._graded(target, adapter.peer, profile))
        except ProbeError as error:
            raise WorkerFault("failed", str(error)) from error

    def _adapter(self, peer: Peer) -> Adapter:
        if peer.kind is EngineKind.LLAMA_CPP:
            return LlamaCppAdapter(peer, self._transport, self._spell)
        return _ADAPTERS.get(peer.kind, VllmAdapter)(peer, self._transport)

    def _spell(self, text: str) -> list[int]:
        """IDs for text in the middle of a sequence, where no leading space may be added."""

        def encode(piece: str) -> list[int]:
            return [*map(int, self._renderer.encoder.encode(piece, add_special_tokens=False).ids)]

        lead, ids = encode("\n"), encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)

    async def _graded(self, target: Target, peer: Peer, profile: Profile) -> Profile:
        if not set(peer.models) & set(self._model_names):
            served = printable(", ".join(peer.models)) or "no model"
            why = (
                f"it serves {served}, not {self._model_names[0]}; if they are the same model, "
                "give the router that name too with --served-model-name"
            )
            return dataclasses.replace(profile, grade=Grade.OTHER_MODEL, explanation=why)
        if peer.kind is EngineKind.RENDER_SERVE:
            return await self._compared(peer, profile)
        if peer.kind is EngineKind.UNKNOWN and target.digest is None:
            why = "its engine is unknown: name one after its URL, as in ,engine=vllm"
            return dataclasses.replace(profile, engine="unknown", explanation=why)
        if target.digest is not None:
            stated = dataclasses.replace(profile, digests=(target.digest,), grade=Grade.STATED)
            if self._manifest.accepts(target.digest):
                return stated
            why = f"its stated digest is not the router's, {self._manifest.digest}"
            return dataclasses.replace(stated, grade=Grade.MISMATCHED, explanation=why)
        return await self._probed(peer, profile)

    async def _compared(self, peer: Peer, profile: Profile) -> Profile:
        if any(map(self._manifest.accepts, profile.digests)):
            return dataclasses.replace(profile, grade=Grade.MATCHED)
        if peer.manifest is None:
            lines = [peer.manifest_error or "it reports no fingerprint"]
        else:
            lines = list(explain(self._manifest, peer.manifest).lines(_NAMES))
        if profile.accepts_text:
            try:
                report = await grade(self._client, peer, self._renderer)
            except ProbeError as error:
                lines.append(f"no tokens were compared: {error}")
            else:
                # One differing token says enough, and a changed template fails every probe.
                failed = next(iter(report.failures.values()), [])
                lines += failed[0].lines(_NAMES) if failed else []
        return dataclasses.replace(profile, grade=Grade.MISMATCHED, explanation="\n".join(lines))

    async def _probed(self, peer: Peer, profile: Profile) -> Profile:
        try:
            report = await grade(self._client, peer, self._renderer)
        except Unprobeable as error:
            why = f"{error}; to vouch for it, put ,digest={self._manifest.digest} after its URL"
            return dataclasses.replace(profile, explanation=why)
        features = {f: f in report.passed for f in Feature}
        del features[Feature.MEDIA]
        return dataclasses.replace(
            profile,
            grade=Grade.PROBED,
            digests=(self._manifest.digest,),
            features=features,
            escapes=self._manifest.escapes and features[Feature.CONTROL_TEXT],
            explanation="\n".join(report.lines(_NAMES)),
        )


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
