"""SGLang's `/generate`."""

import asyncio
import contextlib
import datetime
import logging
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import orjson

from render_serve.backends.backend import (
    Backend,
    Failed,
    Refused,
    TokenCall,
    dumps,
    dumps_with_prompt,
    positive,
    unexpanded_ids,
)
from render_serve.backends.client import WorkerFault, loose_json
from render_serve.backends.image_probes import Expansion, ImageProbes
from render_serve.backends.listing import MOST_CARDS, Listing
from render_serve.backends.prediction import Imitation
from render_serve.backends.profile import ESCAPED_IMAGES, IMAGES, EventSource, LoadReport, Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.sglang_chat import chat_ids
from render_serve.backends.sglang_images import image_fields, spelled
from render_serve.backends.sglang_stream import Decoder
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import StructuredOutputs, TokenRequest

log = logging.getLogger(__name__)

_CAPABILITIES = frozenset({"logit_bias", "min_tokens", "logprobs", "prompt_logprobs"})
_LOADS = "/v1/loads?include=core"
_REQUESTS = ("num_running_reqs", "num_waiting_reqs", "num_unreceived_reqs")
_PREFILL_TOKENS = ("num_waiting_uncached_tokens", "num_unreceived_uncached_tokens")


class Sglang(Backend):
    name = owner = "sglang"
    loads_with_transformers = True
    tokenize_ignores = ()  # Nothing that its chat route would use.
    reads_structured_outputs = False
    load_gauges = ("sglang:num_running_reqs", "sglang:num_queue_reqs")
    excuses = re.compile(
        "^(?:The request queue is full|Request waiting timeout"
        "|The request is aborted by a higher priority"
        r"|(?:Malformed|Incomplete) \w+ tool call|Model returned an invalid"
        # Its Responses route turns these 400s into a "server_error".
        r"|Failed to compile \w+ grammar|Grammar preprocessing timed out|Grammar-based generation)"
    )
    takes_images = True
    _info_path = "/server_info"
    _bait: Sequence[int] = ()  # IDs that would not survive being decoded and tokenized again.
    _has_ready = _loads_show_start = False

    async def identify(self) -> bool:
        if self.owns_card() or "tokenizer_path" in self.info:
            return True
        return (await self.transport.ask(self.url, "/_sglang_renderer/ready")).status == 204

    async def describe(self, model: ServedModel) -> Profile:
        if not self.info:
            self._info_path = "/get_server_info"
            self.info = await self.transport.json(self.url + self._info_path)
        info = self.info
        # Its model card shows the context alone, and its KV cache may hold less than that.
        if longest := positive(info.get("max_req_input_len")):
            self.max_model_len = longest + 1
        self._has_ready = (await self.transport.fetch(self.url + "/ready"))[0] != 404
        loads = (await self.transport.ask(self.url, _LOADS)).fields
        # Each HTTP process gives its own start, so several would look like constant restarts.
        alone = info.get("tokenizer_worker_num", 1) == 1
        self._loads_show_start = alone and "process_start_time" in loads
        if info.get("incremental_streaming_output") is False:
            log.warning(
                "worker %s repeats a whole reply in each event of its stream, which slows long "
                "ones: start it with --incremental-streaming-output",
                self.url,
            )
        # /server_info keeps the weights that it started with, even after an update.
        weights = info | (await self.transport.ask(self.url, "/model_info")).fields
        path = weights.get("model_path")
        return Profile(
            capabilities=_capabilities(info) | await self._image_capabilities(model, weights),
            max_model_len=self.max_model_len,
            cache_tokens=positive(info.get("max_total_num_tokens")),
            weights=f"sglang:{path}:{weights.get('weight_version')}" if path else None,
            events=_event_source(info),
        )

    async def _image_capabilities(self, model: ServedModel, model_info: Json) -> frozenset[str]:
        """Most of its processors look for placeholders in the decoded IDs.

        Given one too many, they refuse, never answer, or tokenize that text and undo all escaping.
        """
        renderer = model.renderer
        if renderer.image_processor is None or not model_info.get("has_image_understanding"):
            return frozenset()
        tokenizer = renderer.tokenizer
        self._bait = spelled(tokenizer, tokenizer.decode(sorted(renderer.eos_token_ids)) + "the")
        probes = (await asyncio.to_thread(ImageProbes, model)).expansions
        requests = [probe.request for probe in probes if isinstance(probe, Expansion)]
        for request in sorted(requests, key=lambda request: len(request.token_ids))[:1]:
            # With its neighbours it is refused at once. Alone, Qwen's would get no answer.
            ids, at = unexpanded_ids(request).tolist(), request.images[0].start
            placeholder = spelled(tokenizer, tokenizer.decode(ids[max(at - 1, 0) : at + 2]))
            with contextlib.suppress(Refused):
                found = await self._run_with(request, [*self._bait, *placeholder])
                if found == request.token_ids.tolist():
                    return frozenset({IMAGES, ESCAPED_IMAGES})
        return frozenset({IMAGES})

    async def expanded(self, request: TokenRequest) -> list[int]:
        return await self._run_with(request, self._bait)

    async def _run_with(self, request: TokenRequest, ending: Sequence[int]) -> list[int]:
        """The prompt that it runs, less an `ending` that we add and that it must leave as it is."""
        body = {
            "input_ids": [*unexpanded_ids(request).tolist(), *ending],
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_prompt_token_ids": True,
            **image_fields(request.images),
        }
        match loose_json(await self._post_images("/generate", dumps(body))):
            case {"prompt_token_ids": list(ids)} if set(map(type, ids)) == {int}:
                if not ending or ids[-len(ending) :] != list(ending):
                    raise Failed("beside images, it decodes token IDs and tokenizes them again")
                return ids[: -len(ending)]
        raise Failed("it does not return prompt_token_ids, so it may tokenize a prompt again")

    async def poll(self) -> LoadReport:
        if self._has_ready:  # /health generates a token, and takes at least a second.
            await self.transport.get(self.url + "/ready")
            report = LoadReport()
        else:
            report = await super().poll()
        with contextlib.suppress(WorkerFault):  # The rest is optional.
            loads = await self.transport.json(self.url + _LOADS)
            if "loads" in loads:
                report = LoadReport(_total(loads, _REQUESTS), _total(loads, _PREFILL_TOKENS))
            if self._loads_show_start:
                return report._replace(boot_id=_joined(loads, "process_start_time"))
            # Its seed is random unless the operator sets one, and no two starts take equally long.
            info = await self.transport.json(self.url + self._info_path)
            return report._replace(boot_id=_joined(info, "random_seed", "startup_time"))
        return report

    def adapter_as_model(self, adapter: str) -> str:
        """It takes any other name for its base model."""
        return f"{self.card.get('id')}:{adapter}"

    async def listing(self) -> Listing | None:
        listing = await super().listing()
        if listing is None or not self.info.get("max_host_loras"):
            return listing
        # Past that limit it drops adapters from its list, and loads them again when asked for one.
        seen = {**listing.adapters, **self.adapters, **listing.adapters}
        self.adapters = dict(islice(seen.items(), MOST_CARDS))
        return listing._replace(adapters=self.adapters)

    def predict_chat(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        return chat_ids(probe.body, date, files)

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling, info = request.sampling, self.info
        params = shared_sampling(sampling, "repetition_penalty", "stop_token_ids")
        params |= logit_bias(sampling) | _constraint(sampling.structured_outputs, info)
        params["top_k"] = sampling.top_k if sampling.top_k > 0 else -1
        params["max_new_tokens"] = limit = self.max_tokens(request)  # Null fills what is left.
        params["min_new_tokens"] = min(sampling.min_tokens, limit or sampling.min_tokens)
        if sampling.seed is not None:
            params["sampling_seed"] = sampling.seed
        ids = unexpanded_ids(request)
        body: Json = {"input_ids": ids, "sampling_params": params, "stream": True}
        if request.images:
            body |= image_fields(request.images)
        if counts := [n for n in (sampling.logprobs, sampling.prompt_logprobs) if n is not None]:
            body |= {"return_logprob": True, "top_logprobs_num": max(counts)}
            body["logprob_start_len"] = -1 if sampling.prompt_logprobs is None else 0
        if adapter := request.adapter or self.own_adapter:
            body["lora_path"] = adapter
        if request.cache_salt is not None:
            body["cache_salt"] = request.cache_salt
        if info.get("enable_priority_scheduling"):  # Otherwise it may refuse a priority.
            low_first = info.get("schedule_low_priority_values_first")
            body["priority"] = request.priority if low_first else -request.priority
        cumulative = info.get("incremental_streaming_output") is False
        return TokenCall(
            "/generate", dumps_with_prompt(body, request), Decoder(sampling, cumulative)
        )


def _capabilities(info: Json) -> frozenset[str]:
    backend = info.get("grammar_backend")
    is_recent = re.match(r"[1-9]\d*\.", str(info.get("version")))
    offered = {
        "structured_outputs": backend != "none",
        "regex": backend != "none",
        "grammar": backend == "llguidance",  # XGrammar's Lark is another dialect.
        "structural_tag": backend == "xgrammar" and is_recent,
        # Some releases before 1.0 drop it in silence, which would share tenants' caches.
        "cache_salt": is_recent,
    }
    return _CAPABILITIES.union(name for name, works in offered.items() if works)


def _constraint(shape: StructuredOutputs | None, info: Json) -> Json:
    if shape is None:
        return {}
    if shape.structural_tag and info.get("grammar_backend") == "xgrammar":
        return {"structural_tag": shape.structural_tag}
    if shape.schema is not None:
        return {"json_schema": dumps(shape.schema).decode()}
    return {"regex": regex(shape)} if shape.grammar is None else {"ebnf": shape.grammar}


def _total(loads: Json, names: tuple[str, ...]) -> int:
    ranks: Any = loads["loads"] if isinstance(loads["loads"], list) else ()
    return sum(positive(r.get(name)) or 0 for r in ranks if isinstance(r, dict) for name in names)


def _joined(reply: Json, *names: str) -> str | None:
    return " ".join(str(reply[name]) for name in names if name in reply) or None


def _event_source(info: Json) -> EventSource | None:
    try:
        config = orjson.loads(info.get("kv_events_config") or "{}")
    except orjson.JSONDecodeError:
        return None
    if not isinstance(config, dict) or config.get("publisher") != "zmq":
        return None
    if any(info.get(size) not in (None, 1) for size in ("dp_size", "attn_dp_size")):
        return None  # Each rank has a cache, and none stands for the worker.
    replay = config.get("replay_endpoint")
    return EventSource(str(config.get("endpoint", "tcp://*:5557")), replay and str(replay))
