"""TensorRT-LLM: completions of token arrays, which return IDs when detokenizing is off."""

from render_serve.protocol.engine import TokenRequest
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
from render_serve.router.profile import Profile


class TrtllmAdapter(Adapter):
    async def describe(self) -> Profile:
        return Profile(
            engine="trtllm",
            model_names=self.peer.models,
            capabilities=frozenset({"structured_outputs", "regex", "logit_bias", "min_tokens"}),
            max_model_len=self.peer.max_model_len,
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        # It refuses fields that it does not know, so the digest cannot go along.
        body = {
            **shared_sampling(
                sampling, "min_tokens", "seed", "repetition_penalty", "stop_token_ids"
            ),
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
            schema = json_schema(shape)
            body["response_format"] = (
                {"type": "regex", "regex": regex(shape)}
                if schema is None
                else {"type": "json", "schema": schema}
            )
        return TokenCall("/v1/completions", dumps(body), CompletionsDecoder())
