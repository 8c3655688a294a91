"""Our own worker."""

import re

import msgspec

from render_serve.backends.backend import Backend, TokenCall, strings
from render_serve.backends.client import WorkerFault
from render_serve.backends.listing import adapters_in
from render_serve.backends.profile import EventSource, LoadReport, Profile
from render_serve.backends.streams import ChunkDecoder, malformed
from render_serve.dialects.fields import encode_ids
from render_serve.dialects.sampling import write_sampling_params
from render_serve.dialects.tokens.images import write_features, write_parts
from render_serve.dialects.tokens.reader import GENERATE_PATH
from render_serve.fingerprint.manifest import Manifest, ManifestError
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.worker import LOAD_PATH, EngineInfo, Load


class Ours(Backend):
    name = "render-serve"
    takes_date = True
    loads_adapters = False  # Those in its /server_info are all that it will have.
    manifest_error: str | None = None  # Why it has no manifest: damaged, or too new.

    @property
    def accepted_digests(self) -> tuple[str, ...]:
        """Those whose IDs a worker takes. `manifest` describes only the first."""
        engine = self.info.get("engine")
        return strings(engine.get("accepted_digests")) if isinstance(engine, dict) else ()

    async def identify(self) -> bool:
        own = self.info.get("render_fingerprint")
        if not isinstance(own, dict) or "version" not in own or "compared" in own:
            return False
        try:
            self.manifest = Manifest.from_json(self.info, f"the fingerprint of {self.url}")
        except ManifestError as error:
            self.manifest_error = str(error)
        self.models = strings(self.info.get("model_names") or [self.info.get("model")])
        engine = self.info.get("engine")
        listed = engine.get("adapters") if isinstance(engine, dict) else None
        # Each one's identity stands in for a path, so equal files agree wherever they lie.
        self.adapters = adapters_in(listed) if isinstance(listed, dict) else {}
        length = self.manifest.info.get("max_model_len", "") if self.manifest else ""
        self.max_model_len = int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None
        return True

    async def describe(self, model: ServedModel) -> Profile:
        if (role := self.info.get("role")) != "worker":
            raise WorkerFault("failed", f"its role is {role!r}, and only a worker generates")
        fields = self.info.get("engine")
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
            ours=True,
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

    async def listing(self) -> None:
        """Its names change only with a restart."""

    def check_text(self, body: Json) -> None:
        """It bounds every field that it reads."""

    async def poll(self) -> LoadReport:
        await self.transport.get(self.url + "/ready")
        try:
            load = msgspec.json.decode(await self.transport.get(self.url + LOAD_PATH), type=Load)
        except msgspec.DecodeError as error:
            raise malformed(f"its {LOAD_PATH}", error) from error
        requests = load["running"] + load["waiting"]
        return LoadReport(requests, load["waiting_tokens"], load["boot_id"], load["next_event_seq"])

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        body = write_generate(request, model=self.name_for(request))
        return TokenCall(GENERATE_PATH, body, ChunkDecoder(request.sampling))


def write_generate(
    request: TokenRequest, *, model: str | None = None, packed: bool = True
) -> bytes:
    """The body that streams `request`. Only our own servers read `packed`, base64 IDs."""
    body: Json = {
        "request_id": request.request_id,
        "model": model,
        "sampling_params": write_sampling_params(request.sampling),
        "fingerprint": request.fingerprint,
        "cache_salt": request.cache_salt,
        "priority": request.priority,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.images:
        body["features"] = write_features(request.images, request.token_ids)
        body["content_parts"] = write_parts(request.images)
    if packed:
        body["token_ids_b64"] = encode_ids(request.token_ids)
    else:
        body["token_ids"] = request.token_ids.tolist()
    return msgspec.json.encode(body)  # A schema may hold integers too wide for orjson.
