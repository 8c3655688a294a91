"""Our own worker."""

import msgspec

from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.worker import LOAD_PATH, EngineInfo, Load
from render_serve.render.dialects.generate import GENERATE_PATH, DeltaDecoder, write_generate
from render_serve.router.adapters.base import Adapter, Report, TokenCall, malformed
from render_serve.router.profile import EventSource, Profile
from render_serve.router.transport import WorkerFault


class OurAdapter(Adapter):
    async def describe(self) -> Profile:
        if (role := self.peer.info.get("role")) != "worker":
            raise WorkerFault("failed", f"its role is {role!r}, and only a worker generates")
        fields = self.peer.info.get("engine")
        try:
            # A newer worker may have capabilities that this router has no name for.
            listed = msgspec.convert(fields, dict[str, object]).get("capabilities")
            capabilities = set(msgspec.convert(listed, list[str]))
            info = msgspec.convert(dict(fields or {}, capabilities=[]), EngineInfo)
        except msgspec.ValidationError as error:
            raise malformed("its /server_info", error) from error
        if "structured_outputs" in capabilities:
            capabilities.add("regex")
        events = info["kv_events"]
        return Profile(
            engine="render-serve",
            model_names=self.peer.models,
            digests=tuple(info["accepted_digests"]),
            accepts_text=info["accepts_text"],
            escapes=info["escapes_control_tokens"],
            capabilities=frozenset({*capabilities, "cache_salt"}),
            max_model_len=info["max_model_len"],
            cache_tokens=info["num_blocks"] * info["block_size"],
            weights=info["weights"],
            boot_id=info["boot_id"],
            events=EventSource(**events, snapshots=True) if events else None,
        )

    async def poll(self) -> Report:
        await self.transport.get(self.url + "/ready")
        try:
            load = msgspec.json.decode(await self.transport.get(self.url + LOAD_PATH), type=Load)
        except msgspec.DecodeError as error:
            raise malformed(f"its {LOAD_PATH}", error) from error
        requests = load["running"] + load["waiting"]
        return Report(requests, load["waiting_tokens"], load["boot_id"], load["next_event_seq"])

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        body = write_generate(request, model=self.model)
        return TokenCall(GENERATE_PATH, body, DeltaDecoder(request.sampling))
