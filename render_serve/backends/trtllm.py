"""TensorRT-LLM: completions of token arrays, which return IDs when detokenizing is off."""

from render_serve.backends.backend import Backend, TokenCall, dumps
from render_serve.backends.profile import Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.streams import ChunkDecoder
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.engine import TokenRequest


class Trtllm(Backend):
    name, owner = "trtllm", "tensorrt_llm"
    how_to_enable = ": start it with TRTLLM_ENABLE_RENDER_ENDPOINTS=1"
    loads_with_transformers = True

    async def identify(self) -> bool:
        return bool(self.info.keys() & {"render_fingerprint", "disaggregated_params"})

    async def describe(self, model: ServedModel) -> Profile:
        return Profile(
            capabilities=frozenset({"structured_outputs", "regex", "logit_bias", "min_tokens"}),
            max_model_len=self.max_model_len,
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        names = ("min_tokens", "seed", "repetition_penalty", "stop_token_ids")
        # It refuses fields that it does not know, so the digest cannot go along.
        body = {
            **shared_sampling(sampling, *names),
            **logit_bias(sampling),
            "model": self.model,
            "prompt": request.token_ids,
            "max_tokens": self.max_tokens(request),
            "top_k": max(sampling.top_k, 0),
            "detokenize": False,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if (shape := sampling.structured_outputs) is not None:
            body["response_format"] = {"type": "json", "schema": shape.schema}
            if shape.schema is None:
                body["response_format"] = {"type": "regex", "regex": regex(shape)}
        return TokenCall("/v1/completions", dumps(body), ChunkDecoder(sampling))
