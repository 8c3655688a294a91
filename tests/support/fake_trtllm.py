"""A stand-in for TensorRT-LLM, which needs a GPU. It has never been compared with a running one.

Field names and types are those of its request and response classes, and the rest follows its
source. Of its renderer it uses only the files and the settings. transformers runs the template.
"""

import functools
import json
from typing import Any, Literal

import jinja2
import msgspec
from aiohttp import web
from tokenizers import Tokenizer

from tests.support.fake_workers import CHAT, COMPLETIONS, DONE, FakeWorker, event

_tokenizer = functools.lru_cache(maxsize=8)(Tokenizer.from_file)


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json", "json_schema", "json_object", "regex", "ebnf", "structural_tag"]
    schema: dict | None = None
    regex: str | None = None
    ebnf: str | None = None


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool = True
    continuous_usage_stats: bool = False


class _Completion(msgspec.Struct, forbid_unknown_fields=True):
    """It has no `cache_salt`."""

    model: str
    prompt: list[int] | str
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float | None = 0.0
    presence_penalty: float | None = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[str, float] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _refusal(message):
    flat = {"object": "error", "message": message, "type": "BadRequestError", "param": None}
    return web.json_response(flat | {"code": 400}, status=400)


def stream_error(message):
    return event(
        {"error": {"message": message, "type": "server_error", "code": None, "param": None}}
    )


class FakeTrtllm(FakeWorker):
    renders = True  # TRTLLM_ENABLE_RENDER_ENDPOINTS
    tokenizes = False  # Whether its release has /_internal/tokenize.
    guided = "xgrammar"  # guided_decoding_backend
    eos = None  # The ID that ends a reply.
    shows_eos = True  # False for the TensorRT backend.
    fingerprint = "f"

    def status(self):
        info = {"disaggregated_params": {}, "tokens_per_block": 32}
        return {
            "/v1/models": {"data": [{"id": self.model, "owned_by": "tensorrt_llm"}]},
            "/server_info": info | {"render_fingerprint": {"digest": self.fingerprint}},
        }

    async def text(self, request, body):
        if body.get("response_format", {}).get("type") != "regex":
            return await super().text(request, body)
        self.text_requests.pop()  # The router's trial is no caller's request.
        msgspec.convert(body, _Completion)
        text = {None: " the word is", "xgrammar": "7q7thewordi", "llguidance": "7q7qqqqqqqq"}
        return web.json_response({"choices": [{"index": 0, "text": text[self.guided]}]})

    async def post(self, request, body):
        try:
            if request.path == "/_internal/tokenize" and self.tokenizes:
                return web.json_response({"tokens": self.ids(COMPLETIONS, body)})
            if request.path == CHAT + "/render" and self.renders:
                return web.json_response({"token_ids": self.ids(CHAT, body)})
            if request.path == COMPLETIONS + "/render" and self.renders:
                msgspec.convert(body, _Completion)
                return web.json_response([{"token_ids": self.ids(COMPLETIONS, body)}])
            if request.path != COMPLETIONS:
                return None
            asked = msgspec.convert(body, _Completion)
        except (msgspec.ValidationError, jinja2.TemplateError, TypeError, ValueError) as error:
            return _refusal(str(error))
        return await self.stream(request, [*self._events(asked, body), DONE])

    def _events(self, asked, body):
        length = len(asked.prompt)
        if (room := self.max_model_len - length) <= 0:
            sums = (
                f"({room}) = max_seq_len ({self.max_model_len}) - `splited_prompt_len` ({length})"
            )
            yield stream_error(f"`default_max_tokens` {sums}")
            return
        tokens = self.output(body, asked.prompt, min(asked.max_tokens or room, room))
        head = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": self.model}
        usage = {"prompt_tokens": length, "prompt_tokens_details": {"cached_tokens": 3}}
        options = asked.stream_options
        for count, token in enumerate(tokens, 1):
            ids, finish, stop = [token], "length" if count == len(tokens) else None, None
            if token == self.eos and not asked.ignore_eos:
                ids, finish = ids * self.shows_eos, "stop"
            elif token in (asked.stop_token_ids or ()) and not asked.ignore_eos:
                ids, finish, stop = ids * asked.include_stop_str_in_output, "stop", token
            choice = {"index": 0, "text": "x" * asked.detokenize, "logprobs": None}
            choice["token_ids"] = None if asked.detokenize else ids
            choice |= {"finish_reason": finish, "stop_reason": stop}
            so_far = usage if options and options.continuous_usage_stats else None
            yield event(head | {"choices": [choice], "usage": so_far})
            if finish:
                break
        if options and options.include_usage:
            yield event(head | {"choices": [], "usage": usage})

    def ids(self, path, body):
        self.rendered += 1
        text = self._prompt(body) if path == CHAT else body["prompt"]
        tokenizer = _tokenizer(str(self.renderer.files.folder / "tokenizer.json"))
        special = body.get("add_special_tokens", path != CHAT)
        ids = tokenizer.encode(text, add_special_tokens=special).ids
        return ids[: body.get("truncate_prompt_tokens")] + [7] * self.misrender(body)

    def _prompt(self, body):
        from transformers.utils.chat_template_utils import render_jinja_template

        if unknown := body.keys() & {"continue_final_message", "truncation_side"}:
            raise ValueError(f"Extra inputs are not permitted: {unknown}")
        functions = [msgspec.convert(t["function"], _Function) for t in body.get("tools") or ()]
        tools = [{"type": "function", "function": msgspec.to_builtins(f)} for f in functions]
        return render_jinja_template(
            [[_message(message) for message in body["messages"]]],
            chat_template=self.renderer.templates["default"].source,
            tools=tools or None,
            documents=body.get("documents"),
            add_generation_prompt=body.get("add_generation_prompt", True),
            **self.renderer.tokenizer.special_tokens,
            **(body.get("chat_template_kwargs") or {}),
        )[0][0]


def _message(sent):
    content = sent.get("content") or []
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    message = {"role": sent["role"], "content": "\n".join(filter(None, texts)), "media": []}
    if (thought := sent.get("reasoning", sent.get("reasoning_content"))) is not None:
        message["reasoning_content"] = thought
    if "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    for call in sent.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        if not isinstance(arguments, dict):
            raise TypeError("function.arguments must be a JSON object.")
        # pydantic orders the keys by whichever message type fits best.
        if thought is None and not isinstance(sent.get("content"), list):
            typed = {"function": {"arguments": arguments, "name": name}, "type": "function"}
        else:
            typed = {"type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append({"id": call["id"], **typed})
    return message
