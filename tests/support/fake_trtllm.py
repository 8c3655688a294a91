"""A stand-in for TensorRT-LLM."""

from aiohttp import web

from tests.support.fake_workers import COMPLETIONS, FakeWorker


class FakeTrtllm(FakeWorker):
    renders = True
    _FIELDS = frozenset(
        {"model", "prompt", "stream", "stream_options", "detokenize", "response_format", "seed"}
        | {"max_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "logit_bias", "temperature"}
        | {"top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    )

    def status(self):
        return {
            "/v1/models": {"data": [{"id": self.model, "owned_by": "tensorrt_llm"}]},
            "/server_info": {"disaggregated_params": {}, "tokens_per_block": 32},
        }

    async def post(self, request, body):
        if request.path.endswith("/render") and self.renders:
            return self.render_reply(request.path.removesuffix("/render"), body, "token_ids")
        if request.path != COMPLETIONS:
            return None
        if body.keys() - self._FIELDS or body["detokenize"]:
            flat = {"object": "error", "message": "extra_forbidden", "code": 400}
            return web.json_response(flat, status=400)
        return await self.choices(request, self.output(body, body["prompt"], body["max_tokens"]))
