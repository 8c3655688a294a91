"""vLLM: its generate route where that is enabled, and otherwise completions of token arrays."""

import dataclasses
import re

from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenRequest
from render_serve.render.dialects.generate import GENERATE_PATH, DeltaDecoder
from render_serve.router.adapters.base import (
    Adapter,
    TokenCall,
    dumps,
    json_schema,
    logit_bias,
    regex,
    shared_sampling,
)
from render_serve.router.adapters.events import CompletionsDecoder
from render_serve.router.profile import EventSource, Profile

_CAPABILITIES = frozenset({"structured_outputs", "regex", "logit_bias", "min_tokens", "cache_salt"})


class VllmAdapter(Adapter):
    load_gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    _generates = False
    _publishes = False

    async def describe(self) -> Profile:
        # An empty request is refused as malformed only where the route is enabled.
        status, _ = await self.transport.fetch(self.url + GENERATE_PATH, b"{}")
        self._generates = status in (400, 422)
        events = _event_source(await self.transport.json(self.url + "/kv_event_sources"))
        self._publishes = events is not None
        _, metrics = await self.transport.fetch(self.url + "/metrics")
        weights = None
        match await self.transport.json(self.url + "/v1/models"):
            case {"data": [{"root": str(root)}, *_]}:
                weights = f"vllm:{root}"
        return Profile(
            engine="vllm",
            model_names=self.peer.models,
            capabilities=_CAPABILITIES | ({"logprobs"} if self._generates else set()),
            max_model_len=self.peer.max_model_len,
            cache_tokens=_cache_tokens(metrics),
            weights=weights,
            events=events,
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = dataclasses.replace(request.sampling, max_tokens=self.max_tokens(request))
        names = ("max_tokens", "min_tokens", "top_k", "seed", "repetition_penalty", "logprobs")
        params = shared_sampling(sampling, *names, "stop_token_ids") | logit_bias(sampling)
        if (shape := sampling.structured_outputs) is not None:
            schema = json_schema(shape)
            params["structured_outputs"] = (
                {"regex": regex(shape)} if schema is None else {"json": schema}
            )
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
            return TokenCall(GENERATE_PATH, dumps(body), DeltaDecoder(sampling))
        body |= {"prompt": request.token_ids, "return_token_ids": True, "max_tokens": None}
        return TokenCall("/v1/completions", dumps(body | params), CompletionsDecoder())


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
