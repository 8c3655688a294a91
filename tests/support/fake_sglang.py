"""A stand-in for SGLang."""

from tests.support.fake_workers import CHAT, COMPLETIONS, DONE, FakeWorker, event


class FakeSglang(FakeWorker):
    incremental = False

    def status(self):
        card = {"id": self.model, "owned_by": "sglang", "max_model_len": self.max_model_len}
        return {"/v1/models": {"data": [card]}, "/server_info": {"model_path": "/weights"}}

    async def post(self, request, body):
        if request.path == "/tokenize":
            return self.render_reply(CHAT if "messages" in body else COMPLETIONS, body, "tokens")
        if request.path != "/generate":
            return None
        limit = body["sampling_params"].get("max_new_tokens", 128)
        tokens, events = self.output(body, body["input_ids"], limit), []
        for count in range(1, limit + 1):
            finish = {"type": "length", "length": limit} if count == limit else None
            meta = {"completion_tokens": count, "cached_tokens": 3, "finish_reason": finish}
            ids = tokens[count - 1 if self.incremental else 0 : count]
            events.append(event({"text": "x", "output_ids": ids, "meta_info": meta}))
        return await self.stream(request, [*events, DONE])
