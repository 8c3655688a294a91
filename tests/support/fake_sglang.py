"""A stand-in for SGLang 1.0. test_sglang_server.py compares it with the real server."""

import base64
import io
import json
from functools import cached_property

from aiohttp import web
from jinja2.sandbox import ImmutableSandboxedEnvironment
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from tests.support.fake_workers import DONE, FakeWorker, error, event

_MARGIN = 5  # It takes no prompt that leaves less than this, and one token, of its capacity.


class FakeSglang(FakeWorker):
    """`max_model_len` is what it can serve. As often, that is less than its model's context.

    It renders with Jinja and `tokenizers`, and knows templates that show roles and text only.
    """

    incremental = False
    info = ()  # Further fields of /server_info.
    absent = ()  # Routes that its release lacks.

    def status(self):
        capacity = self.max_model_len + _MARGIN
        card = {"id": self.model, "owned_by": "sglang", "max_model_len": 2 * capacity}
        weights = {"model_path": "/weights", "weight_version": "default"}
        info = {
            **weights,
            "version": "1.0.1",
            "random_seed": int(self.boot_id, 16),
            "tokenizer_worker_num": 1,
            "incremental_streaming_output": self.incremental,
            "enable_priority_scheduling": False,
            "schedule_low_priority_values_first": False,
            "grammar_backend": "xgrammar",
            "dp_size": 1,
            "attn_dp_size": 1,
            "max_total_num_tokens": capacity,
            "max_req_input_len": self.max_model_len - 1,
        }
        load = {
            "num_running_reqs": self.open_streams,
            "num_waiting_reqs": self.other_load,
            "num_unreceived_reqs": 0,
            "num_waiting_uncached_tokens": 10 * self.other_load,
            "num_unreceived_uncached_tokens": 0,
        }
        return {
            "/v1/models": {"data": [card]},
            "/server_info": info | dict(self.info),
            "/model_info": weights,
            "/v1/loads": {"process_start_time": float(int(self.boot_id, 16)), "loads": [load]},
        }

    async def _handle(self, request):
        if request.path in self.absent:
            return error(404, "no such route")
        return await super()._handle(request)

    async def post(self, request, body):
        if request.path == "/tokenize":
            try:
                return web.json_response({"tokens": self.ids(request.path, body)})
            except ValueError as refusal:
                return error(400, str(refusal))
        if request.path == "/generate":
            return await self.stream(request, [*map(event, self._events(body)), DONE])
        return None

    def _events(self, body):
        prompt, limit = body["input_ids"], body["sampling_params"].get("max_new_tokens", 128)
        room = self.max_model_len + _MARGIN - len(prompt)
        if room <= _MARGIN or (limit or 0) > room:
            yield {"error": {"message": "too long", "type": "invalid_request_error", "code": 400}}
            return
        tokens = self.output(body, prompt, room if limit is None else limit)
        for count in range(1, len(tokens) + 1):
            finish = {"type": "length", "length": count} if count == len(tokens) else None
            meta = {"finish_reason": finish, "completion_tokens": count, "cached_tokens": 3}
            meta["prompt_tokens"] = len(prompt)
            ids = tokens[count - 1 if self.incremental else 0 : count]
            if body.get("return_logprob"):
                meta |= _logprobs("output", ids, body)
                if body.get("logprob_start_len") == 0:
                    meta |= _logprobs("input", prompt, body)
            yield {"text": "x" * len(ids), "output_ids": ids, "meta_info": meta}

    def ids(self, path, body):
        self.rendered += 1
        if "messages" in body:
            ids = self._chat(body)
        else:
            ids = self._encode(body["prompt"], body.get("add_special_tokens", True))
        return ids + [7] * self.misrender(body)

    def _chat(self, body):
        turns, prefill = [*map(_turn, body["messages"])], ""
        opens, goes_on = body.get("add_generation_prompt"), body.get("continue_final_message")
        if goes_on and opens is False:
            raise ValueError("continue_final_message needs add_generation_prompt")
        if turns[-1]["role"] == "assistant" and goes_on:
            prefill = turns.pop()["content"]
        elif turns[-1]["role"] == "assistant" and opens is None:
            turns[-1]["role"] = "user"
        text = self._template.render(messages=turns, add_generation_prompt=opens is not False)
        return self._encode(text) + self._encode(prefill)

    def _encode(self, text, add_special_tokens=False):
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def _tokenizer(self):
        return Tokenizer.from_file(str(self.renderer.files.folder / "tokenizer.json"))

    @cached_property
    def _template(self):
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        return jinja.from_string(self.renderer.templates["default"].source)


class FakeVisionSglang(FakeSglang):
    """It counts by its renderer's processor. test_sglang_server_images.py has the real one."""

    tokenizes_again = "if counts differ"  # Or "always", or "never".
    shows_prompt = True
    extra = 0  # Tokens that it adds to each image.

    def status(self):
        status = super().status()
        return status | {"/model_info": status["/model_info"] | {"has_image_understanding": True}}

    async def post(self, request, body):
        if not (urls := body.get("image_data")):
            return await super().post(request, body)
        processor, ids = self.renderer.image_processor, body["input_ids"]
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        differ = text.count(processor.placeholder) != len(urls)
        if self.tokenizes_again in ("always", differ and "if counts differ"):
            ids = self._encode(text)
        files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]
        sizes = [ImageOps.exif_transpose(Image.open(file)).size for file in files]
        prompt, bare = [], self._tokenizer.token_to_id(processor.placeholder)
        for token in ids:
            if token == bare and sizes:
                prompt += self._encode(processor.expand(*sizes.pop(0))) + [token] * self.extra
            else:
                prompt.append(token)
        if not body.get("stream"):
            return web.json_response({"prompt_token_ids": prompt} if self.shows_prompt else {})
        self.sent = body
        return await super().post(request, body | {"input_ids": prompt})


def _turn(message):
    for call in message.get("tool_calls") or ():
        if not isinstance(json.loads(call["function"]["arguments"]), dict):
            raise ValueError("arguments must be a JSON object")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = " ".join(part["text"] for part in content)
    return {"role": message["role"], "content": content}


def _logprobs(side, ids, body):
    """Each token is second best, after token 0."""
    chosen = [[-2.0, token, None] for token in ids]
    count = body["top_logprobs_num"]
    tops = [[[-1.0, 0, None], entry, [-3.0, 1, None]][:count] for entry in chosen]
    if side == "input":
        chosen[0][0] = tops[0] = None
    return {f"{side}_token_logprobs": chosen} | ({f"{side}_top_logprobs": tops} if count else {})
