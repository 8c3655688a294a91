"""vLLM: its generate route where that is enabled, and otherwise completions of token arrays."""

import contextlib
import dataclasses
import re
from typing import Any

import msgspec
import orjson

from render_serve.backends.backend import (
    Backend,
    TokenCall,
    dumps,
    dumps_with_prompt,
    positive,
    unexpanded_ids,
)
from render_serve.backends.client import JsonReply, ProbeError, WorkerFault
from render_serve.backends.kv_transfer import HOLD, Transfer
from render_serve.backends.profile import ESCAPED_IMAGES, IMAGES, KV_TRANSFER, EventSource, Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.streams import ChunkDecoder
from render_serve.dialects.fields import INT32_MAX
from render_serve.dialects.registry import COMPLETIONS
from render_serve.dialects.tokens.reader import GENERATE_PATH
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import SamplingParams, StructuredOutputs, TokenDelta, TokenRequest
from render_serve.protocol.errors import refuse

# Processed logprobs are a flag of the whole server, which no route reveals.
_CAPABILITIES = frozenset({"logprobs", "prompt_logprobs", "logit_bias", "min_tokens", "cache_salt"})
# The oldest generate route that we know. Older ones differ in their fields, and completions do not.
_GENERATE_SINCE = (0, 33)
# Before it, the first constraint chose the grammar backend for all later ones.
_LARK_SINCE = (0, 35)

_MOST_STOPS = 4  # It refuses more. The routes check them all.
_NO_MODEL = "render-serve: free the prefill's blocks"

_TELLTALE = "~"  # No model would write it unasked.
_TRIALS = (
    # Like the grammars that let a model reason first, this is beyond xgrammar, so it tells whether
    # vLLM may turn to llguidance.
    StructuredOutputs(grammar=f"start: /(?s:{_TELLTALE})/"),
    StructuredOutputs(regex=_TELLTALE),
)


class Vllm(Backend):
    name = "vllm"
    match: str | None = "vllm"
    how_to_enable = ": start it with --enable-scale-out"
    load_gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    excuses = re.compile("^The engine (?:is currently busy|has reached its prefill token backlog)")
    takes_images = renders_images = True
    # It loses track of a Gemma 3 image that is followed by one newline, in text mode too.
    bad_image = re.compile(r"^Expected there to be \d+ prompt placeholders")
    _generates = _publishes = _has_tokenizer = _is_rust = False
    _output_limit: int | None = None

    def owns_card(self) -> bool:
        # Only the Python server's model cards carry permissions.
        return self.card.get("owned_by") == "vllm" and "permission" in self.card

    async def describe(self, model: ServedModel) -> Profile:
        version = await self.transport.json(self.url + "/version")
        release, self._is_rust = _release(version), "rust_frontend_version" in version
        # An empty request is refused as malformed only where the route is enabled.
        status, _ = await self.transport.fetch(self.url + GENERATE_PATH, b"{}")
        self._generates = status in (400, 422) and (release or _GENERATE_SINCE) >= _GENERATE_SINCE
        if self._generates:
            self._output_limit = await self._operators_limit()
        constraints, waits = await self._constraints(model, lark=release >= _LARK_SINCE)
        self._has_tokenizer = bool(constraints)
        events = _event_source(await self.transport.json(self.url + "/kv_event_sources"))
        self._publishes = events is not None
        _, metrics = await self.transport.fetch(self.url + "/metrics")
        root = self.card.get("root")
        images = {IMAGES, ESCAPED_IMAGES} if self._generates else set()
        return Profile(
            capabilities=_CAPABILITIES | constraints | images | _connector(metrics),
            not_with_images=frozenset({"logit_bias"} if self._is_rust else ()),
            waits_for_reasoning=waits,
            max_model_len=self.max_model_len,
            cache_tokens=_cache_tokens(metrics),
            weights=f"vllm:{root}" if isinstance(root, str) else None,
            events=events,
        )

    async def _operators_limit(self) -> int | None:
        """Completions are cut to it. The generate route leaves that to whoever rendered."""
        if self.max_model_len is None:
            return None
        body = {"model": self.model, "prompt": [0], "max_tokens": self.max_model_len - 1}
        answer = await self.transport.ask(self.url, COMPLETIONS.path + "/render", body)
        match answer.value:
            case [{"sampling_params": {"max_tokens": limit}}]:
                return positive(limit)
        return None

    async def _constraints(self, model: ServedModel, lark: bool) -> tuple[frozenset[str], bool]:
        """The kinds that it takes, and whether a reasoning parser delays them.

        No route shows either, so it is asked for one constrained token.
        """
        ids = model.renderer.encoder.encode("Hello", add_special_tokens=True).ids
        for shape in _TRIALS[not lark :]:
            sampling = SamplingParams(max_tokens=1, temperature=0, structured_outputs=shape)
            path, body = self._request(
                TokenRequest(request_id="", token_ids=ids, sampling=sampling)
            )
            try:
                status, reply = await self.transport.ask(self.url, path, orjson.loads(dumps(body)))
            except ProbeError:  # A refusal would have come at once. It is busy, and still of use.
                status, reply = 200, None
            if status in (400, 422):
                continue
            match reply:
                case {"choices": [{"token_ids": [int(token)]}]}:
                    waits = model.replies.token_bytes(token).strip() != _TELLTALE.encode()
                case _:
                    waits = not self._generates and model.replies.reasoning_parser is not None
            kinds = {"structured_outputs", "regex", *(("grammar",) if shape.grammar else ())}
            return frozenset(kinds), waits
        return frozenset(), False

    async def tokenize(self, body: Json) -> JsonReply:
        """Its chat route takes `reasoning_content` for `reasoning`, and this one drops it."""
        if isinstance(messages := body.get("messages"), list):
            body = {**body, "messages": [*map(_with_reasoning, messages)]}
        return await super().tokenize(body)

    def check_text(self, body: Json) -> None:
        """It files an image under the `uuid` that comes with it, so a caller could swap ours."""
        super().check_text(body)
        if f'"uuid":"{IMAGE_UUID_PREFIX}'.encode() in msgspec.json.encode(body):
            refuse("uuid", f"must not start with {IMAGE_UUID_PREFIX!r}, as the router's own do")

    def max_tokens(self, request: TokenRequest) -> int | None:
        return min(filter(None, (super().max_tokens(request), self._output_limit)), default=None)

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        if sampling.prompt_logprobs is None:
            decoder = ChunkDecoder(sampling)
        elif self.max_tokens(request) == 1:
            decoder = _WithScores(sampling, request.token_ids.tolist())
        else:
            scoring = SamplingParams(max_tokens=1, prompt_logprobs=sampling.prompt_logprobs)
            request = dataclasses.replace(request, sampling=scoring)
            decoder = _OnlyScores(scoring, request.token_ids.tolist())
        # It then reports the blocks that it reuses, which a late router never heard of.
        path, body = self._request(request, reports_reuse=self._publishes and not whole_cache)
        if decoder.streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return TokenCall(path, dumps_with_prompt(body, request), decoder)

    def prefill_call(self, request: TokenRequest, whole_cache: bool) -> tuple[str, bytes]:
        """The path and body of a prefill leg. Its token is dropped, so no sampling matters."""
        sampling = SamplingParams(max_tokens=1, temperature=0)
        request = dataclasses.replace(request, sampling=sampling, stop_hints=())
        path, body = self._request(request, reports_reuse=self._publishes and not whole_cache)
        if not request.images:
            body.pop("return_token_ids", None)  # It would send the prompt back.
        return path, dumps_with_prompt(body | {"kv_transfer_params": HOLD}, request)

    async def decline(self, transfer: Transfer) -> None:
        """Has it tell the prefill worker to free the blocks now, and not when their lease ends.

        No route is meant for that, but it does so for a completion that it refuses.
        """
        body = transfer.added_to(dumps({"model": _NO_MODEL, "prompt": [0], "max_tokens": 1}))
        with contextlib.suppress(WorkerFault):
            await self.transport.fetch(self.url + COMPLETIONS.path, body)

    def _request(self, request: TokenRequest, reports_reuse: bool = False) -> tuple[str, Json]:
        sampling, limit = request.sampling, self.max_tokens(request)
        names = ("top_k", "seed", "repetition_penalty", "logprobs", "prompt_logprobs")
        params = shared_sampling(sampling, *names, "stop_token_ids") | logit_bias(sampling)
        params["min_tokens"] = min(sampling.min_tokens, limit or INT32_MAX)
        if limit is not None:
            params["max_tokens"] = limit
        if sampling.structured_outputs is not None:
            params["structured_outputs"] = _constraint(sampling.structured_outputs)
        if request.stop_hints and self._has_tokenizer:
            # It tells how many tokens were cached only in a stream that it ends itself.
            params["stop"] = request.stop_hints[:_MOST_STOPS]
        # The Rust server's generate route refuses any bias. A constraint goes there all the same,
        # since a reasoning parser might delay it on the other, and in silence.
        avoids = self._is_rust and sampling.logit_bias and sampling.structured_outputs is None
        generates = bool(request.images) or (self._generates and not avoids)
        if reports_reuse:
            key = "extra_args" if generates else "vllm_xargs"
            params[key] = {"kv_cache_report_mode": "full"}
        body: Json = {
            "model": self.name_for(request),
            "cache_salt": request.cache_salt,
            "priority": max(-INT32_MAX, min(request.priority, INT32_MAX)),
        }
        if generates:
            # Our constraints allow for reasoning themselves, so its parser must not delay them.
            body |= {"token_ids": unexpanded_ids(request), "reasoning_ended": True}
            if request.images:  # The reply then shows what it made of them.
                body |= {"content_parts": _image_parts(request), "return_token_ids": True}
            return GENERATE_PATH, body | {"sampling_params": params}
        body |= {"prompt": request.token_ids, "return_token_ids": True}
        return COMPLETIONS.path, body | {"return_tokens_as_token_ids": True} | params


class Unknown(Vllm):
    """It lists models as OpenAI does, and that is all we know."""

    name, match, how_to_enable = "unknown", None, ""
    loads_with_transformers = True

    async def identify(self) -> bool:
        return bool(self.card)


class _WithScores(ChunkDecoder):
    """No stream of vLLM's holds the prompt's logprobs."""

    streams = False


class _OnlyScores(_WithScores):
    """It drops the one token, and leaves the output to a call that streams."""

    pauses = True

    def read(self, event: Any) -> TokenDelta | None:
        delta = super().read(event)
        return delta and delta._replace(token_ids=[], logprobs=None)


def _image_parts(request: TokenRequest) -> list[Json]:
    files = (image.file for image in request.images)
    return [
        {"type": "image_url", "url": f.url, "uuid": IMAGE_UUID_PREFIX + f.digest} for f in files
    ]


def _with_reasoning(message: Any) -> Any:
    match message:
        case {"reasoning_content": str(thought)} if message.get("reasoning") is None:
            return {**message, "reasoning": thought}
    return message


def _constraint(shape: StructuredOutputs) -> Json:
    if shape.grammar is not None:
        return {"grammar": shape.grammar}
    return {"regex": regex(shape)} if shape.schema is None else {"json": shape.schema}


def _release(reply: Json) -> tuple[int, ...]:
    """Empty if it is unknown."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str(reply.get("version")))
    return tuple(map(int, found.groups())) if found else ()


def _event_source(sources: Json) -> EventSource | None:
    """With several data-parallel ranks, no one cache stands for the worker."""
    match list(sources.values()):
        case [{"endpoint": str(endpoint)} as config]:
            replay = config.get("replay_endpoint")
            return EventSource(endpoint, replay if isinstance(replay, str) else None)
    return None


def _connector(metrics: bytes) -> set[str]:
    """Only the Python server's metrics can rule out NixlConnector. Else `role=` is trusted."""
    is_ruled_out = b"vllm:num_requests_running" in metrics and b"vllm:nixl_" not in metrics
    return set() if is_ruled_out else {KV_TRANSFER}


def _cache_tokens(metrics: bytes) -> int | None:
    line = re.search(rb"^vllm:cache_config_info\{.*", metrics, re.MULTILINE)
    found = re.findall(rb'(\w+)="(\d{1,12})"', line[0] if line else b"")
    labels = {name.decode(): int(value) for name, value in found}
    # Older releases give only the blocks, which overstate the cache of a hybrid model.
    in_blocks = labels.get("num_gpu_blocks", 0) * labels.get("block_size", 0)
    return labels.get("kv_cache_size_tokens", in_blocks) or None
