"""A stand-in for vLLM, for quick tests of faults. `test_vllm_code.py` holds it to the real one.

Of its renderer it uses only the files and the settings. transformers runs the template.
"""

import base64
import functools
import io
import json

import jinja2
from aiohttp import web
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from tests.support.fake_workers import (
    CHAT,
    COMPLETIONS,
    DONE,
    GENERATE,
    FakeWorker,
    continuation,
    error,
    event,
)

CACHED = {"prompt_tokens": 3, "total_tokens": 3, "prompt_tokens_details": {"cached_tokens": 3}}
BEST = 9  # The likeliest token everywhere, and never the chosen one.


class FakeVllm(FakeWorker):
    scale_out = True
    event_sources = None
    version, rust = "0.36.0", False
    output_limit = None  # --override-generation-config
    reasoning_parser = False
    refused_constraints = ()
    cache_config = 'block_size="16",num_gpu_blocks="1000"'
    has_connector = False

    def status(self):
        card = {"id": self.model, "owned_by": "vllm", "root": "/weights", "permission": []}
        labels = '{engine="0",model_name="m"}'
        return {
            "/v1/models": {"data": [{**card, "max_model_len": self.max_model_len}]},
            "/version": {"version": self.version}
            | ({"rust_frontend_version": self.version} if self.rust else {}),
            "/kv_event_sources": self.event_sources,
            "/metrics": f"process_start_time_seconds {int(self.boot_id, 16)}.0\n"
            f"vllm:num_requests_running{labels} {self.other_load}.0\n"
            f'vllm:num_requests_waiting_by_reason{{reason="capacity"}} 50.0\n'
            f"vllm:cache_config_info{{{self.cache_config}}} 1.0\n"
            + f"vllm:nixl_num_failed_transfers_total{labels} 0.0\n"
            * self.has_connector,
        }

    async def post(self, request, body):
        path = request.path
        if path == "/tokenize":
            return self._rendering(body, lambda ids: {"tokens": ids})
        if path == COMPLETIONS:
            limit = self._limit(body.get("max_tokens") or 16)
            return await self._generate(request, body, body["prompt"], body | {"max_tokens": limit})
        if path != GENERATE and not path.endswith("/render"):
            return None
        if not self.scale_out:
            return error(403, "Scale-out endpoints are disabled.")
        if path == COMPLETIONS + "/render":
            params = {"max_tokens": self._limit(body.get("max_tokens") or 16)}
            if isinstance(body["prompt"], list):
                return web.json_response([{"token_ids": body["prompt"], "sampling_params": params}])
            return self._rendering(
                body, lambda ids: [{"token_ids": ids, "sampling_params": params}]
            )
        if path != GENERATE:
            return self._rendering(body, lambda ids: {"token_ids": ids})
        if "token_ids" not in body:
            return error(400, "token_ids is required")
        return await self._generate(request, body, body["token_ids"], body["sampling_params"])

    def _limit(self, asked):
        return min(asked, self.output_limit or asked)

    @property
    def _tokenizer(self):
        return _tokenizer(str(self.renderer.files.folder / "tokenizer.json"))

    def _rendering(self, body, reply):
        try:
            ids = self.ids(CHAT if "messages" in body else COMPLETIONS, body)
            return web.json_response(reply(ids))
        except (jinja2.TemplateError, KeyError, TypeError, ValueError) as refusal:
            return error(400, str(refusal))

    def ids(self, path, body):
        self.rendered += 1
        is_chat = path == CHAT
        text = self._prompt(body) if is_chat else body["prompt"]
        special = body.get("add_special_tokens", not is_chat)
        ids = self._tokenizer.encode(text, add_special_tokens=special).ids
        if keep := body.get("truncate_prompt_tokens"):
            ids = ids[:keep] if body.get("truncation_side") == "right" else ids[-keep:]
        return ids + [7] * self.misrender(body)

    def _prompt(self, body):
        from transformers.utils.chat_template_utils import render_jinja_template

        renderer = self.renderer
        template = renderer.templates["default"].source
        messages = [_message(message) for message in body["messages"]]
        if "developer" not in template and any(m["role"] == "developer" for m in messages):
            rules = [m for m in messages if m["role"] in ("system", "developer")]
            system = {"role": "system", "content": "\n\n".join(m["content"] for m in rules)}
            messages = [system, *(m for m in messages if m not in rules)]
        variables = {
            **renderer.tokenizer.special_tokens,
            **(renderer.options.default_chat_template_kwargs or {}),
            "add_generation_prompt": True,
            **{key: body[key] for key in _VARIABLES if body.get(key) is not None},
            **(body.get("chat_template_kwargs") or {}),
        }
        return render_jinja_template([messages], chat_template=template, **variables)[0][0]

    async def _generate(self, request, body, prompt, params):
        shape, streams = params.get("structured_outputs", {}), body.get("stream")
        if shape.keys() & set(self.refused_constraints):
            return error(400, "Invalid grammar specification.")
        if shape and not streams:  # The router's trial, whose constraint allows only this.
            waits = self.reasoning_parser and not body.get("reasoning_ended")
            tokens = continuation(prompt, 1) if waits else [self._tokenizer.token_to_id("~")]
            return web.json_response({"choices": [{"index": 0, "token_ids": tokens}]})
        tokens = self.output(body, prompt, params["max_tokens"])
        choices = list(self._choices(tokens, params, as_text=request.path == COMPLETIONS))
        head = {"model": self.model} if request.path == COMPLETIONS else {"request_id": "r"}
        shown = {"prompt_token_ids": prompt} if body.get("content_parts") else {}
        if not streams:
            (choice,), reply = choices, {**head, **shown, "usage": CACHED}
            # The Rust server's tables are in no order.
            best, own = ({"logprob": -n, "rank": n, "decoded_token": None} for n in (1, 2))
            scores = [None, *({str(BEST): best, str(token): own} for token in prompt[1:])]
            (choice if request.path == COMPLETIONS else reply)["prompt_logprobs"] = scores
            return web.json_response(reply | {"choices": [choice]})
        events = [event({**head, "choices": [choice]}) for choice in choices]
        events[0] = event({**head, **shown, "choices": choices[:1]})
        usage = event({**head, "choices": [], "usage": CACHED})
        return await self.stream(request, [*events, usage, DONE])

    def _choices(self, tokens, params, as_text):
        stops = params.get("stop", ())
        for count, token in enumerate(tokens, 1):
            text = self._tokenizer.decode(tokens[:count]) if stops else ""
            reason = next((stop for stop in stops if stop in text), None)
            reason = token if token in params["stop_token_ids"] else reason
            finish = "stop" if reason else "length" if count == len(tokens) else None
            choice = {"index": 0, "token_ids": [token], "finish_reason": finish}
            choice |= {"stop_reason": reason} | ({"text": "x"} if as_text else {})
            if params.get("logprobs") is not None:
                choice["logprobs"] = _logprobs(token, as_text)
            yield choice
            if finish:
                return


class FakeNixlVllm(FakeVllm):
    """With NixlConnector. `test_vllm_split.py` runs the real one.

    For a prefill leg, an entry of `faults` is a status, "hang", "die", or the body to answer with.
    """

    has_connector = True
    prefill_cached = 32

    def __init__(self, renderer, model="m"):
        super().__init__(renderer, model)
        self.held, self.declined = [], []  # The `kv_transfer_params` of each.

    async def post(self, request, body):
        if "kv_transfer_params" in body and body["model"].startswith("render-serve"):
            self.declined.append(body["kv_transfer_params"])
            return error(404, "no such model")
        return await super().post(request, body)

    async def _generate(self, request, body, prompt, params):
        if not body.get("kv_transfer_params", {}).get("do_remote_decode"):
            return await super()._generate(request, body, prompt, params)
        tokens = self.output(body, prompt, params["max_tokens"])
        self.headers.append(request.headers)
        match self.faults.popleft() if self.faults else None:
            case int(status):
                return error(status, "as scripted")
            case bytes(reply):
                return web.Response(body=reply)
            case "hang":
                self.open_streams += 1
                try:
                    await self.resume.wait()
                finally:
                    self.open_streams -= 1
            case "die":
                await self._succumb("die")
        held = {
            "do_remote_prefill": True,
            "remote_block_ids": [[len(self.held) + 1]],
            "remote_port": self.port,
            "remote_prefill_cached_tokens": self.prefill_cached,
            "of_a_later_release": [1 << 70, None],
        }
        self.held.append(held)
        reply = {"choices": [{"token_ids": tokens}], "usage": {"prompt_tokens": len(prompt)}}
        return web.json_response(reply | {"kv_transfer_params": held})


class FakeVisionVllm(FakeNixlVllm):
    """It counts by its renderer's processor. `test_vllm_images.py` runs the real one."""

    most_images = 999
    rotates = True
    odd_width = None  # It counts an image of this width as one of half the width.

    def __init__(self, renderer, model="m"):
        super().__init__(renderer, model)
        self.sizes = []  # Of each image that it was sent, with IDs or to render.

    async def post(self, request, body):
        if "image_url" in str(body.get("messages")):
            assert body["mm_payload"] == "none"
        return await super().post(request, body)

    def _prompt(self, body):
        urls, messages, placeholder = [], [], self.renderer.image_processor.placeholder
        for message in body["messages"]:
            if isinstance(parts := message.get("content"), list):
                urls += [part["image_url"]["url"] for part in parts if "image_url" in part]
                message = message | {"content": "".join(p.get("text", placeholder) for p in parts)}
            messages.append(message)
        text = super()._prompt(body | {"messages": messages})
        first, *rest = text.split(placeholder, len(urls))
        return first + "".join(map(str.__add__, self._expansions(urls), rest))

    def _expansions(self, urls):
        if len(urls) > self.most_images:
            raise ValueError(f"At most {self.most_images} image(s) may be provided")
        for url in urls:
            image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
            width, height = (ImageOps.exif_transpose(image) if self.rotates else image).size
            self.sizes.append((width, height))
            yield self.renderer.image_processor.expand(width >> (width == self.odd_width), height)

    async def _generate(self, request, body, prompt, params):
        try:
            texts = list(self._expansions([part["url"] for part in body.get("content_parts", ())]))
        except (OSError, ValueError) as refusal:
            return error(400, f"Failed to load image: {refusal}")
        bare, expanded = self._tokenizer.token_to_id(self.renderer.image_processor.placeholder), []
        for token in prompt:
            is_image = token == bare and texts
            expanded += self._tokenizer.encode(texts.pop(0)).ids if is_image else [token]
        return await super()._generate(request, body, expanded, params)


_VARIABLES = (
    "tools",
    "documents",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_tokenizer = functools.lru_cache(maxsize=8)(Tokenizer.from_file)


def _message(message):
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content if part["text"])
    calls = [
        call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
        for call in message.get("tool_calls") or ()
        for function in [call["function"]]
    ]
    return message | {"content": content} | ({"tool_calls": calls} if calls else {})


def _logprobs(token, as_text):
    if as_text:
        name = f"token_id:{token}"
        table = {name: -2.0, f"token_id:{BEST}": -1.0}
        return {"tokens": [name], "token_logprobs": [-2.0], "top_logprobs": [table]}
    chosen = {"token_id": token, "logprob": -2.0, "rank": 2}
    best = {"token_id": BEST, "logprob": -1.0, "rank": 1}
    return {"content": [chosen | {"top_logprobs": [chosen, best]}]}
