"""A stand-in for llama.cpp, with a template that reads only roles and text.

`test_llama_server.py` holds it to the real one. Of its renderer it uses only the files and the
settings. transformers runs the template.
"""

import functools

import jinja2
from aiohttp import web
from tokenizers import Tokenizer

from tests.support.fake_workers import FakeWorker, error, event

_tokenizer = functools.lru_cache(maxsize=8)(Tokenizer.from_file)


class FakeLlamaCpp(FakeWorker):
    eos = None  # The ID that ends a reply.
    draws_marker = True  # False for an older build.
    _chat = None  # The body whose prompt is tokenized next.

    def status(self):
        marker = f"<__media_{self.boot_id * 4}__>" if self.draws_marker else "<__media__>"
        caps = {"supports_string_content": True, "supports_typed_content": False}
        return {
            "/v1/models": {"data": [{"id": self.model, "owned_by": "llamacpp"}]},
            "/props": {
                "default_generation_settings": {"n_ctx": self.max_model_len},
                "model_path": "/m.gguf",
                "media_marker": marker,
                "chat_template_caps": caps,
            },
        }

    async def post(self, request, body):
        if request.path == "/apply-template":
            try:
                self._chat = body
                return web.json_response({"prompt": self._prompt(body)})
            except (jinja2.TemplateError, TypeError) as refusal:
                return error(500, str(refusal))
        if request.path == "/tokenize":
            self.rendered += 1
            tokenizer = _tokenizer(str(self.renderer.files.folder / "tokenizer.json"))
            ids = tokenizer.encode(body["content"], add_special_tokens=body["add_special"]).ids
            asked, self._chat = self._chat or body, None
            return web.json_response({"tokens": ids + [7] * self.misrender(asked)})
        if request.path != "/completion":
            return None
        return await self.stream(request, [*map(event, self._events(body))])

    def _events(self, body):
        timings, kind = {"timings": {"cache_n": 3}}, "limit"
        for count, token in enumerate(self.output(body, body["prompt"], body["n_predict"]), 1):
            piece = {"content": "x", "tokens": [token], "stop": False, "tokens_predicted": count}
            yield piece | (timings if body.get("timings_per_token") else {})
            if token == self.eos:
                kind = "eos"
                break
        last = {"content": "", "tokens": [], "stop": True, "tokens_predicted": count}
        yield last | {"stop_type": kind} | timings

    def _prompt(self, body):
        from transformers.utils.chat_template_utils import render_jinja_template

        turns = []
        for sent in body["messages"]:
            text = sent.get("content") or ""
            if not isinstance(text, str):
                text = "\n".join(part["text"] for part in text)
            role = "system" if sent["role"] == "developer" else sent["role"]
            turns.append({"role": role, "content": text})
        begun = turns.pop()["content"] if turns[-1]["role"] == "assistant" else None
        (prompt,), _ = render_jinja_template(
            [turns],
            chat_template=self.renderer.templates["default"].source,
            add_generation_prompt=begun is not None or body.get("add_generation_prompt", True),
            **self.renderer.tokenizer.special_tokens,
        )
        return prompt + (begun or "")
