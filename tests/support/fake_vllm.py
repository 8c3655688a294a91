"""A stand-in for vLLM."""

from tests.support.fake_workers import CHAT, COMPLETIONS, GENERATE, FakeWorker, error


class FakeVllm(FakeWorker):
    scale_out = True
    event_sources = None

    def status(self):
        card = {"id": self.model, "owned_by": "vllm", "root": "/weights", "permission": []}
        labels = '{engine="0",model_name="m"}'
        return {
            "/v1/models": {"data": [{**card, "max_model_len": self.max_model_len}]},
            "/kv_event_sources": self.event_sources,
            "/metrics": f"process_start_time_seconds {int(self.boot_id, 16)}.0\n"
            f"vllm:num_requests_running{labels} {self.other_load}.0\n"
            f'vllm:num_requests_waiting_by_reason{{reason="capacity"}} 50.0\n'
            'vllm:cache_config_info{block_size="16",num_gpu_blocks="1000"} 1.0\n',
        }

    async def post(self, request, body):
        if request.path == "/tokenize":
            return self.render_reply(CHAT if "messages" in body else COMPLETIONS, body, "tokens")
        if request.path == COMPLETIONS:
            tokens = self.output(body, body["prompt"], body.get("max_tokens", 16))
            assert body["return_token_ids"]
            return await self.choices(request, tokens, text="x")
        if request.path != GENERATE and not request.path.endswith("/render"):
            return None
        if not self.scale_out:
            return error(403, "Scale-out endpoints are disabled.")
        if request.path != GENERATE:
            return self.render_reply(request.path.removesuffix("/render"), body, "token_ids")
        if "token_ids" not in body:
            return error(400, "token_ids is required")
        tokens = self.output(body, body["token_ids"], body["sampling_params"]["max_tokens"])
        return await self.choices(request, tokens)
