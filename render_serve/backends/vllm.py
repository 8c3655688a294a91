"""vLLM: its generate route where that is enabled, and otherwise completions of token arrays."""

import dataclasses
import re

from render_serve.backends.backend import Backend, TokenCall, dumps
from render_serve.backends.profile import EventSource, Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.streams import ChunkDecoder
from render_serve.dialects.tokens.reader import GENERATE_PATH
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenRequest

_CAPABILITIES = frozenset({"structured_outputs", "regex", "logit_bias", "min_tokens", "cache_salt"})


class Vllm(Backend):
    name = "vllm"
    match: str | None = "vllm"
    how_to_enable = ": start it with --enable-scale-out"
    load_gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    _generates = False
    _publishes = False

    def owns_card(self) -> bool:
        # Only the Python server's model cards carry permissions.
        return self.card.get("owned_by") == "vllm" and "permission" in self.card

    async def describe(self, model: ServedModel) -> Profile:
        # An empty request is refused as malformed only where the route is enabled.
        status, _ = await self.transport.fetch(self.url + GENERATE_PATH, b"{}")
        self._generates = status in (400, 422)
        events = _event_source(await self.transport.json(self.url + "/kv_event_sources"))
        self._publishes = events is not None
        _, metrics = await self.transport.fetch(self.url + "/metrics")
        root = self.card.get("root")
        return Profile(
            capabilities=_CAPABILITIES | ({"logprobs"} if self._generates else set()),
            max_model_len=self.max_model_len,
            cache_tokens=_cache_tokens(metrics),
            weights=f"vllm:{root}" if isinstance(root, str) else None,
            events=events,
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = dataclasses.replace(request.sampling, max_tokens=self.max_tokens(request))
        names = ("max_tokens", "min_tokens", "top_k", "seed", "repetition_penalty", "logprobs")
        params = shared_sampling(sampling, *names, "stop_token_ids") | logit_bias(sampling)
        if (shape := sampling.structured_outputs) is not None:
            constraint = {"regex": regex(shape)} if shape.schema is None else {"json": shape.schema}
            params["structured_outputs"] = constraint
        if self._publishes and not whole_cache:
            # It then reports the blocks that it reuses, which a late router never heard of.
            key = "extra_args" if self._generates else "vllm_xargs"
            params[key] = {"kv_cache_report_mode": "full"}
        body: Json = {
            "model": self.model,
            "cache_salt": request.cache_salt,
            "priority": request.priority,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._generates:
            body |= {"token_ids": request.token_ids, "sampling_params": params}
            return TokenCall(GENERATE_PATH, dumps(body), ChunkDecoder(sampling))
        body |= {"prompt": request.token_ids, "return_token_ids": True, "max_tokens": None}
        return TokenCall("/v1/completions", dumps(body | params), ChunkDecoder(sampling))


class VllmRust(Vllm):
    name, match, how_to_enable = "vllm-rs", None, ""

    def owns_card(self) -> bool:
        return str(self.card.get("owned_by")).startswith("vllm")


class Unknown(Vllm):
    """It lists models as OpenAI does, and that is all we know."""

    name, match, how_to_enable = "unknown", None, ""
    loads_with_transformers = True

    async def identify(self) -> bool:
        return bool(self.card)


def _event_source(sources: Json) -> EventSource | None:
    """With several data-parallel ranks, no one cache stands for the worker."""
    match list(sources.values()):
        case [{"endpoint": str(endpoint)} as config]:
            replay = config.get("replay_endpoint")
            return EventSource(endpoint, replay if isinstance(replay, str) else None)
    return None


def _cache_tokens(metrics: bytes) -> int | None:
    line = re.search(rb"^vllm:cache_config_info\{.*", metrics, re.MULTILINE)
    labels = dict(re.findall(rb'(\w+)="(\d{1,12})"', line[0] if line else b""))
    return int(labels.get(b"num_gpu_blocks", 0)) * int(labels.get(b"block_size", 0)) or None
