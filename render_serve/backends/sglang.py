"""SGLang's `/generate`."""

import msgspec
import orjson

from render_serve.backends.backend import Backend, TokenCall, dumps, positive
from render_serve.backends.client import WorkerFault, error_of
from render_serve.backends.profile import EventSource, Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.streams import Count, EventDecoder, finish_reason
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenDelta, TokenRequest


class Sglang(Backend):
    name = owner = "sglang"
    loads_with_transformers = True
    tokenize_ignores = ()
    load_gauges = ("sglang:num_running_reqs", "sglang:num_queue_reqs")

    async def identify(self) -> bool:
        if self.owns_card() or "tokenizer_path" in self.info:
            return True
        return (await self.transport.ask(self.url, "/_sglang_renderer/ready")).status == 204

    async def describe(self, model: ServedModel) -> Profile:
        info = self.info or await self.transport.json(self.url + "/get_server_info")
        path = info.get("model_path")
        return Profile(
            # No cache_salt: some versions drop it in silence, which would share tenants' caches.
            capabilities=frozenset({"structured_outputs", "regex", "logit_bias", "min_tokens"}),
            max_model_len=self.max_model_len,
            cache_tokens=positive(info.get("max_total_num_tokens")),
            weights=f"sglang:{path}:{info.get('weight_version')}" if path else None,
            events=_event_source(info),
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        params = shared_sampling(sampling, "repetition_penalty", "stop_token_ids")
        params |= logit_bias(sampling)
        params["top_k"] = sampling.top_k if sampling.top_k > 0 else -1
        params["max_new_tokens"] = self.max_tokens(request)
        params["min_new_tokens"] = sampling.min_tokens
        if sampling.seed is not None:
            params["sampling_seed"] = sampling.seed
        if (shape := sampling.structured_outputs) is not None:
            if shape.schema is None:
                params["regex"] = regex(shape)
            else:
                params["json_schema"] = dumps(shape.schema).decode()
        body = {"input_ids": request.token_ids, "sampling_params": params, "stream": True}
        return TokenCall("/generate", dumps(body), _Decoder(sampling.stop_token_ids))


def _event_source(info: Json) -> EventSource | None:
    try:
        config = orjson.loads(info.get("kv_events_config") or "{}")
    except orjson.JSONDecodeError:
        return None
    if not isinstance(config, dict) or config.get("publisher") != "zmq":
        return None
    if info.get("dp_size", 1) != 1:  # No one cache stands for the worker.
        return None
    replay = config.get("replay_endpoint")
    return EventSource(str(config.get("endpoint", "tcp://*:5557")), replay and str(replay))


class _Finish(msgspec.Struct):
    type: str
    matched: int | str | None = None
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    completion_tokens: Count = 0
    cached_tokens: Count | None = None
    finish_reason: _Finish | None = None


class _Event(msgspec.Struct):
    meta_info: _Meta
    output_ids: list[Count] = []


class _Decoder(EventDecoder[_Event]):
    """Events hold all IDs so far or only the new ones. Either way, the new ones come last."""

    def __init__(self, stop_token_ids: tuple[int, ...]) -> None:
        super().__init__(_Event)
        self._stop_token_ids = stop_token_ids
        self._seen = 0

    def read(self, event: _Event | None) -> TokenDelta | None:
        if event is None:
            return None
        meta, finish = event.meta_info, event.meta_info.finish_reason
        if finish is not None and finish.type == "abort":
            raise error_of(finish.status_code or 500, {"message": finish.message})
        new, self._seen = meta.completion_tokens - self._seen, meta.completion_tokens
        if not 0 <= new <= len(event.output_ids):
            raise WorkerFault("failed", "it streams too few token IDs: it may be too old")
        ids = event.output_ids[len(event.output_ids) - new :]
        if finish is None:
            return TokenDelta(ids, cached_tokens=meta.cached_tokens) if ids else None
        self.done = True
        stop = next((token for token in self._stop_token_ids if token == finish.matched), None)
        return TokenDelta(ids, finish_reason(finish.type), stop, cached_tokens=meta.cached_tokens)
