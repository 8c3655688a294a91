"""TensorRT-LLM: completions of token arrays, which return IDs when detokenizing is off."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

from render_serve.backends.backend import (
    Backend,
    TokenCall,
    Unaskable,
    dumps_with_prompt,
    require_openai,
)
from render_serve.backends.client import JsonReply, ProbeError, WorkerFault
from render_serve.backends.prediction import Imitation, joined_text
from render_serve.backends.profile import LoadReport, Profile
from render_serve.backends.sampling import logit_bias, regex, shared_sampling
from render_serve.backends.streams import ChunkDecoder, up_to_stop
from render_serve.dialects.registry import COMPLETIONS
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import SamplingParams, StructuredOutputs, TokenDelta, TokenRequest
from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.tool_calls import parse_object

# Both guided-decoding backends accept this, which matters: an invalid grammar has failed whole
# batches. Only llguidance reads `&&` as an intersection, and so can write nothing but q.
_TELLTALE, _FROM_LLGUIDANCE = "7q7[a-z&&q]{8}", "7q7qqqqqqqq"
_CONSTRAINTS = frozenset({"structured_outputs", "regex"})
# In a stream, every error is a "server_error" with no code.
_CALLERS_ERROR = re.compile(r"max_seq_len|max_num_tokens|Guided decoding error: (?!internal)")
_OPENAI_KEYS = {"role", "content", "name", "refusal", "audio", "function_call", "tool_calls"}


class Trtllm(Backend):
    name, owner = "trtllm", "tensorrt_llm"
    loads_adapters = False
    how_to_enable = ": start it with TRTLLM_ENABLE_RENDER_ENDPOINTS=1"
    loads_with_transformers = True
    excuses = _CALLERS_ERROR

    async def identify(self) -> bool:
        return bool(self.info.keys() & {"render_fingerprint", "disaggregated_params"})

    async def render(self, path: str, body: Json, date: datetime.date) -> JsonReply:
        answer = await self.transport.ask(self.url, path + "/render", body)
        if answer.status != 404:
            return answer
        require_openai(path)
        # Its one default route takes plain text, and always adds the special tokens.
        added = await self._tokenize("")
        text = body.get("prompt")
        if not isinstance(text, str) or body.get("truncate_prompt_tokens") is not None:
            raise Unaskable(f"it shows the IDs of plain text only{self.how_to_enable}")
        ids = await self._tokenize(text)
        if body.get("add_special_tokens") is False and ids[: len(added)] == added:
            ids = ids[len(added) :]
        return JsonReply(200, {"tokens": ids})

    async def _tokenize(self, text: str) -> list[Any]:
        answer = await self.transport.ask(self.url, "/_internal/tokenize", {"prompt": text})
        ids = self.accepted(answer).fields.get("tokens")
        return ids if isinstance(ids, list) else []

    def predict_chat(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        body = probe.body
        if "continue_final_message" in body:
            raise RenderError("it has no such field", param="continue_final_message")
        tools = body.get("tools") and [_tool(tool) for tool in body["tools"]]
        variables = {
            "messages": [_message(message) for message in body["messages"]],
            "tools": tools,
            "documents": body.get("documents"),
            "add_generation_prompt": body.get("add_generation_prompt", True),
            **(body.get("chat_template_kwargs") or {}),
        }
        text = files.text(files.template(tools is not None), variables, date)
        return files.encode(text, bool(body.get("add_special_tokens")))

    async def describe(self, model: ServedModel) -> Profile:
        self._eos_token_ids = model.renderer.eos_token_ids
        return Profile(
            capabilities=await self._enforced() | {"logit_bias", "min_tokens"},
            max_model_len=self.max_model_len,
        )

    async def _enforced(self) -> frozenset[str]:
        """Without a guided-decoding backend it ignores constraints, and no route tells."""
        body = {
            "model": self.model,
            "prompt": "A word:",
            "max_tokens": len(_FROM_LLGUIDANCE),
            "temperature": 0,
            "response_format": {"type": "regex", "regex": _TELLTALE},
        }
        try:
            reply = (await self.transport.ask(self.url, COMPLETIONS.path, body)).fields
        except ProbeError:  # It may be too busy to generate in time, and is still of use.
            reply = {}
        match reply:
            case {"choices": [{"text": str(text)}]} if text.strip().startswith("7q7"):
                return _CONSTRAINTS | ({"grammar"} if _FROM_LLGUIDANCE in text else set())
        return frozenset()

    async def poll(self) -> LoadReport:
        """Nothing names its process, but a restart that matters changes its own fingerprint."""
        report = await super().poll()
        if known := self.info.get("render_fingerprint"):
            info = await self.transport.json(self.url + "/server_info")
            if info.get("render_fingerprint", known) != known:
                raise WorkerFault("stale", "it restarted with other render settings")
        return report

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        # It refuses fields that it does not know, so the digest cannot go along.
        body = {
            **shared_sampling(sampling, "min_tokens", "repetition_penalty", "stop_token_ids"),
            **logit_bias(sampling),
            "model": self.model,
            "prompt": request.token_ids,
            "max_tokens": self.max_tokens(request),  # It cuts null or too many to its context.
            "top_k": max(sampling.top_k, 0),
            "seed": None if sampling.seed is None else sampling.seed % (1 << 64),
            "include_stop_str_in_output": True,  # Stop IDs too.
            "detokenize": False,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if sampling.structured_outputs is not None:
            body["response_format"] = _format(sampling.structured_outputs)
        return TokenCall(
            COMPLETIONS.path,
            dumps_with_prompt(body, request),
            _Decoder(sampling, self._eos_token_ids),
        )


def _format(shape: StructuredOutputs) -> Json:
    if shape.grammar is not None:
        return {"type": "ebnf", "ebnf": shape.grammar}  # llguidance reads it as Lark.
    if shape.schema is None:
        return {"type": "regex", "regex": regex(shape)}
    return {"type": "json", "schema": shape.schema}


class _Decoder(ChunkDecoder):
    skims = False

    def __init__(self, sampling: SamplingParams, eos_token_ids: Sequence[int]) -> None:
        super().__init__(sampling)
        self._eos_token_ids = eos_token_ids

    def status_of(self, error: Json) -> int:
        blamed = _CALLERS_ERROR.search(str(error.get("message")))
        return 400 if blamed else super().status_of(error)

    def read(self, event: Any) -> TokenDelta | None:
        if (delta := super().read(event)) is None:
            return None
        # With `ignore_eos` it ignores stop IDs too.
        delta = up_to_stop(delta, self._sampling.stop_token_ids)
        ids = delta.token_ids
        # Its TensorRT backend leaves out the EOS, and the last ID would be taken for it.
        at_eos = delta.finish_reason == "stop" and delta.stop_reason is None
        if at_eos and not (ids and ids[-1] in self._eos_token_ids):
            return delta._replace(token_ids=[*ids, *self._eos_token_ids[:1]])
        return delta


def _tool(tool: Json) -> Json:
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {k: tool.get("function", {}).get(k) for k in keys}}


def _message(message: Json) -> Json:
    """Text for every template, no name, and any role as it is."""
    role = message["role"]
    item: Json = {"role": role, "content": joined_text(message.get("content") or "")}
    if role == "tool" and "tool_call_id" in message:
        item["tool_call_id"] = message["tool_call_id"]
    if role == "assistant":
        for key in ("reasoning_content", "reasoning"):
            if message.get(key) is not None:
                item["reasoning_content"] = message[key]
        if (calls := message.get("tool_calls")) is not None:
            # Its schema sorts the keys of calls, in messages that it takes for OpenAI's own.
            sorts = not isinstance(message.get("content"), list) and (
                message.keys() - _OPENAI_KEYS in (set(), {"reasoning", "reasoning_content"})
            )
            item["tool_calls"] = [_call(call, sorts) for call in calls]
    return item


def _call(call: Json, sorts: bool) -> Json:
    name, sent = call["function"]["name"], call["function"].get("arguments")
    arguments = parse_object(sent) if isinstance(sent, str) else sent or {}
    if arguments is None:
        raise RenderError("it takes only a JSON object as arguments", param="messages")
    if sorts and isinstance(sent, str):
        function = {"arguments": arguments, "name": name}
        return {"id": call.get("id"), "function": function, "type": "function"}
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}
