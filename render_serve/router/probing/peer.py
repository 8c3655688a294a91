"""Tells engines apart by their status routes."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import httpx

from render_serve.fingerprint.manifest import Manifest, ManifestError
from render_serve.protocol.conversation import Json
from render_serve.router.probing.transport import ProbeError, exchange


class EngineKind(StrEnum):
    RENDER_SERVE = "render-serve"
    VLLM = "vllm"
    VLLM_RS = "vllm-rs"
    SGLANG = "sglang"
    TRTLLM = "trtllm"
    LLAMA_CPP = "llama.cpp"
    UNKNOWN = "unknown"  # It lists models as OpenAI does, and that is all we know.


_OWNERS = {
    "sglang": EngineKind.SGLANG,
    "tensorrt_llm": EngineKind.TRTLLM,
    "llamacpp": EngineKind.LLAMA_CPP,
}


@dataclass(frozen=True, kw_only=True)
class Peer:
    url: str
    kind: EngineKind
    models: tuple[str, ...] = ()  # Requests to it name the first.
    max_model_len: int | None = None
    info: Json = field(default_factory=dict, repr=False)  # /server_info; llama.cpp's /props.
    manifest: Manifest | None = None  # Only for our own servers.
    manifest_error: str | None = None  # Why one of our servers has none: damaged, or too new.

    @property
    def accepted_digests(self) -> tuple[str, ...]:
        """Those whose IDs one of our workers takes. `manifest` describes only the first."""
        engine = self.info.get("engine")
        return _names(engine.get("accepted_digests")) if isinstance(engine, dict) else ()


async def detect(client: httpx.AsyncClient, url: str) -> Peer:
    """`client` carries the API key and the timeout. Raises `ProbeError`."""
    url = url.rstrip("/")
    info = (await exchange(client, url, "/server_info")).fields
    fingerprint = info.get("render_fingerprint")
    if isinstance(fingerprint, dict) and "version" in fingerprint and "compared" not in fingerprint:
        return _ours(url, info)
    listed = (await exchange(client, url, "/v1/models")).fields.get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    kind = _kind(info, cards[0] if cards else {})
    length = cards[0].get("max_model_len") if cards else None
    if kind in (EngineKind.LLAMA_CPP, EngineKind.UNKNOWN):
        props = (await exchange(client, url, "/props")).fields
        if isinstance(settings := props.get("default_generation_settings"), dict):
            kind, info, length = EngineKind.LLAMA_CPP, props, settings.get("n_ctx")
    if kind is EngineKind.UNKNOWN:
        if (await exchange(client, url, "/_sglang_renderer/ready")).status == 204:
            kind = EngineKind.SGLANG
        elif not cards:
            raise ProbeError(f"{url} is no engine that we know: it lists nothing at /v1/models")
    models = _names([card.get("id") for card in cards] or [info.get("model")])
    return Peer(url=url, kind=kind, models=models, max_model_len=_count(length), info=info)


def _ours(url: str, info: Json) -> Peer:
    manifest = problem = None
    try:
        manifest = Manifest.from_json(info, f"the fingerprint of {url}")
    except ManifestError as error:
        problem = str(error)
    length = manifest.info.get("max_model_len", "") if manifest else ""
    return Peer(
        url=url,
        kind=EngineKind.RENDER_SERVE,
        models=_names(info.get("model_names") or [info.get("model")]),
        max_model_len=int(length) if re.fullmatch(r"[0-9]{1,18}", length) else None,
        info=info,
        manifest=manifest,
        manifest_error=problem,
    )


def _kind(info: Json, card: Json) -> EngineKind:
    owner = str(card.get("owned_by"))
    if owner.startswith("vllm"):
        # Only the Python server's model cards carry permissions.
        python = owner == "vllm" and "permission" in card
        return EngineKind.VLLM if python else EngineKind.VLLM_RS
    if owner in _OWNERS:
        return _OWNERS[owner]
    if info.keys() & {"render_fingerprint", "disaggregated_params"}:
        return EngineKind.TRTLLM
    return EngineKind.SGLANG if "tokenizer_path" in info else EngineKind.UNKNOWN


def _names(values: Any) -> tuple[str, ...]:
    return tuple(v for v in values if isinstance(v, str)) if isinstance(values, list) else ()


def _count(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None
