"""A stand-in for llama.cpp."""

from aiohttp import web

from render_serve.protocol.errors import RenderError
from tests.support.fake_workers import COMPLETIONS, FakeWorker, error, event


class FakeLlamaCpp(FakeWorker):
    def status(self):
        settings = {"n_ctx": self.max_model_len}
        return {
            "/v1/models": {"data": [{"id": self.model, "owned_by": "llamacpp"}]},
            "/props": {"default_generation_settings": settings, "model_path": "/m.gguf"},
        }

    async def post(self, request, body):
        if request.path == "/apply-template":
            try:
                return web.json_response({"prompt": self.renderer.render(body).text})
            except RenderError as refusal:
                return error(400, refusal.message)
        if request.path == "/tokenize":
            return self.render_reply(COMPLETIONS, {"prompt": body["content"]}, "tokens")
        if request.path != "/completion":
            return None
        tokens = self.output(body, body["prompt"], body["n_predict"])
        events = [
            event({"content": "x", "tokens": [token], "stop": False, "tokens_predicted": n})
            for n, token in enumerate(tokens, 1)
        ]
        last = {"stop": True, "tokens": [], "stop_type": "limit", "timings": {"cache_n": 3}}
        return await self.stream(request, [*events, event(last)])
