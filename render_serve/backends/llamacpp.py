"""llama.cpp's `/completion`."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
from jinja2 import Undefined

from render_serve.backends import gbnf
from render_serve.backends.backend import (
    Backend,
    TokenCall,
    Unaskable,
    dumps_with_prompt,
    positive,
    require_openai,
)
from render_serve.backends.client import JsonReply
from render_serve.backends.prediction import Imitation
from render_serve.backends.profile import LoadReport, Profile
from render_serve.backends.sampling import regex, shared_sampling
from render_serve.backends.spot_check import SOME_LOGPROBS
from render_serve.backends.streams import Count, Event, EventDecoder, up_to_stop
from render_serve.dialects.registry import CHAT
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import (
    FinishReason,
    Logprob,
    PositionLogprobs,
    TokenDelta,
    TokenRequest,
)
from render_serve.protocol.errors import RenderError, refuse

# Its own order cuts by top_p and min_p before the temperature. Those left out stay off.
_SAMPLERS = ("penalties", "top_k", "temperature", "min_p", "top_p")
_RANDOM_MARKER = re.compile(r"<__media_\w{16,}__>")


class LlamaCpp(Backend):
    name, owner = "llama.cpp", "llamacpp"
    loads_adapters = False
    compiles_all_tools, reads_structured_outputs = True, False
    load_gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    reuses_connections = False  # It hangs up after a stream, without saying that it will.
    # Its KV cache is full, or its parser cannot read what the model wrote.
    excuses = re.compile("^(?:Context size has been exceeded|Failed to parse input|Invalid diff)")

    async def identify(self) -> bool:
        props = (await self.transport.ask(self.url, "/props")).fields
        if found := isinstance(settings := props.get("default_generation_settings"), dict):
            self.info, self.max_model_len = props, positive(settings.get("n_ctx"))
        return found

    async def render(self, path: str, body: Json, date: datetime.date) -> JsonReply:
        require_openai(path)
        text, add_special = body.get("prompt"), body.get("add_special_tokens") is not False
        if path == CHAT.path:
            answer = await self.transport.ask(self.url, "/apply-template", body)
            if answer.status == 500:  # Its answer to bad arguments, and to a template's refusal.
                answer = answer._replace(status=400)
            # Its chat route strips the template's BOS, and lets the tokenizer put it back.
            text, add_special = self.accepted(answer).fields.get("prompt"), True
        if not isinstance(text, str):
            raise Unaskable("it can be asked about one text prompt only")
        request = {"content": text, "add_special": add_special, "parse_special": True}
        return await self.transport.ask(self.url, "/tokenize", request)

    def predict_chat(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        body, options = probe.body, files.renderer.options
        template = files.template(bool(body.get("tools")))
        # What it has found its template to accept. That picks among habits, and excuses no text.
        caps = found if isinstance(found := self.info.get("chat_template_caps"), dict) else {}
        messages = _messages(body["messages"], caps, is_harmony="<|channel|>" in template.source)
        begun = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
        variables = {
            "enable_thinking": True,
            "date_string": f"{options.date or date:%d %b %Y}",
            "documents": Undefined(),
            **(options.default_chat_template_kwargs or {}),
            "messages": messages,
            "tools": [_tool(tool) for tool in body.get("tools") or ()] or Undefined(),
            "add_generation_prompt": bool(begun or body.get("add_generation_prompt", True)),
            **(body.get("chat_template_kwargs") or {}),
        }
        try:
            text = files.text(template, variables, date)
        except RenderError as error:
            if probe.feature is None:  # A live request, whose miss would demote the worker.
                raise Unaskable("its Jinja renders some chats that ours fails on") from error
            raise
        text += _text(begun["content"]) if begun else ""
        ids, bos = files.encode(text), files.encode("", add_special_tokens=True)
        return ids if ids[: len(bos)] == bos else files.encode(text, add_special_tokens=True)

    def check_text(self, body: Json) -> None:
        if str(body.get("grammar")).startswith("%llguidance"):
            refuse("grammar", "is Lark, on which a llama.cpp without llguidance aborts")
        super().check_text(body)

    async def poll(self) -> LoadReport:
        report = await super().poll()
        if _boot_id(self.info) is None:
            return report
        props = await self.transport.json(self.url + "/props")
        return report._replace(boot_id=str(props.get("media_marker")))

    async def describe(self, model: ServedModel) -> Profile:
        self._renderer = model.renderer
        info, length = self.info, self.max_model_len
        path = info.get("model_path")
        return Profile(
            capabilities=frozenset({"structured_outputs", "regex", "logit_bias", SOME_LOGPROBS}),
            max_model_len=length,
            cache_tokens=length and length * (positive(info.get("total_slots")) or 1),
            weights=f"llama.cpp:{path}" if path else None,
            boot_id=_boot_id(info),
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        body = {
            **shared_sampling(sampling),
            "prompt": request.token_ids,
            "n_predict": self.max_tokens(request) or -1,
            "top_k": max(sampling.top_k, 0),
            "repeat_penalty": sampling.repetition_penalty,
            "logit_bias": list(sampling.logit_bias.items()),
            # Its seeds have 32 bits, and the last of them asks for a random one.
            "seed": -1 if sampling.seed is None else sampling.seed % 0xFFFF_FFFF,
            "samplers": _SAMPLERS,
            "return_tokens": True,
            "timings_per_token": True,  # They hold the cached tokens, and we may hang up early.
            "stream": True,
        }
        # Its three penalties share a window of 64 tokens, and only this one should see the prompt.
        if self.max_model_len and not (sampling.presence_penalty or sampling.frequency_penalty):
            body["repeat_last_n"] = self.max_model_len
        if sampling.logprobs:
            body["n_probs"] = sampling.logprobs
        # Never Lark: a build without llguidance aborts on it, and no route tells which this is.
        if (shape := sampling.structured_outputs) is not None:
            if (pattern := regex(shape)) is not None:
                body["grammar"] = gbnf.of_regex(pattern)
            else:
                body["json_schema"] = gbnf.readable_schema(shape.schema)
        ends = () if sampling.ignore_eos else self._renderer.eos_token_ids
        decoder = _Decoder(sampling.stop_token_ids, ends, self._spell)
        return TokenCall("/completion", dumps_with_prompt(body, request), decoder)

    def _spell(self, text: str) -> list[int]:
        """IDs for text in the middle of a sequence, where no leading space may be added."""

        def encode(piece: str) -> list[int]:
            return [*map(int, self._renderer.encoder.encode(piece, add_special_tokens=False).ids)]

        lead, ids = encode("\n"), encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)


class _Timings(msgspec.Struct):
    cache_n: int = -1


class _Candidate(msgspec.Struct):
    id: Count
    logprob: float
    top_logprobs: "tuple[_Candidate, ...]" = ()

    def position(self) -> PositionLogprobs:
        top = [Logprob(c.id, c.logprob, rank) for rank, c in enumerate(self.top_logprobs, 1)]
        rank = next((entry.rank for entry in top if entry.token_id == self.id), 0)
        return PositionLogprobs(Logprob(self.id, self.logprob, rank), top)


class _Event(Event):
    stop: bool = False
    content: str = ""
    tokens: tuple[Count, ...] = ()
    tokens_predicted: Count = 0
    stop_type: str | None = None
    timings: _Timings | None = None
    completion_probabilities: tuple[_Candidate, ...] = ()


class _Decoder(EventDecoder[_Event]):
    def __init__(
        self, stops: Collection[int], ends: Collection[int], spell: Callable[[str], Sequence[int]]
    ) -> None:
        super().__init__(_Event)
        self._stops, self._ends, self._spell = stops, ends, spell
        self._seen = 0

    def read(self, event: _Event | None) -> TokenDelta | None:
        if event is None:
            return None
        cached = event.timings.cache_n if event.timings and event.timings.cache_n >= 0 else None
        if event.stop:
            self.done = True
            reason: FinishReason = "length" if event.stop_type == "limit" else "stop"
            return TokenDelta([], reason, cached_tokens=cached)
        ids: Sequence[int] = list(event.tokens)
        # It sends no event for a token that ends inside a character, only the text of it later.
        if event.tokens_predicted - self._seen > len(ids) and event.content:
            ids = self._spell(event.content)
        self._seen = event.tokens_predicted
        # It has no stop IDs, and says only in a later event that an EOS was one.
        delta = TokenDelta(ids, cached_tokens=cached)
        if listed := event.completion_probabilities:
            delta = delta._replace(logprobs=[candidate.position() for candidate in listed])
        return up_to_stop(delta, self._stops, self._ends) if ids else None


def _boot_id(props: Json) -> str | None:
    """It draws its placeholder for media at each start. Older builds have a fixed one."""
    marker = str(props.get("media_marker"))
    return marker if _RANDOM_MARKER.fullmatch(marker) else None


def _tool(tool: Json) -> Json:
    keys = {"name": "", "description": "", "parameters": {}}
    function = {key: tool.get("function", {}).get(key, absent) for key, absent in keys.items()}
    function = json.loads(json.dumps(function), parse_float=_fraction)
    return {"type": "function", "function": function}


def _fraction(text: str) -> Any:
    """Its templates write six digits of a number, and 1.0 as 1."""
    written = f"{float(text):g}"
    if "e+" in written:
        raise Unaskable("its templates write large fractions in a form of their own")
    return json.loads(written)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = [part.get("text", "") for part in content]
    return "\n".join(itertools.dropwhile(lambda text: not text, texts))


def _messages(sent: Sequence[Json], caps: Json, is_harmony: bool) -> list[Json]:
    messages = [_message(message, caps) for message in sent]
    for message in messages:
        if message["role"] == "developer" and not is_harmony:
            message["role"] = "system"
    if caps.get("supports_system_role") is False and messages[0]["role"] == "system":
        first, *messages = messages
        for second in messages[:1]:
            second["content"] = f"{first['content']}\n{second['content']}"
    return messages


def _message(message: Json, caps: Json) -> Json:
    content = message.get("content") or ""
    if isinstance(content, list) and str in map(type, content):
        raise Unaskable("we do not predict how it reads a part that is a bare string")
    as_text = caps.get("supports_string_content", True)
    as_parts = caps.get("supports_typed_content")
    if as_text and not as_parts:
        content = _text(content)
    elif not isinstance(content, str):
        content = [{"type": "text", "text": part.get("text")} for part in content]
    elif as_parts and not as_text:
        content = [{"type": "text", "text": content}]
    item = {"role": message["role"], "content": content}
    item |= {k: message[k] for k in ("reasoning_content", "name", "tool_call_id") if message.get(k)}
    if calls := message.get("tool_calls"):
        item["tool_calls"] = [_call(call, caps.get("supports_object_arguments")) for call in calls]
    return item


def _call(call: Json, parses: bool | None) -> Json:
    arguments = call["function"].get("arguments")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    try:
        arguments = json.loads(arguments, parse_float=_fraction) if parses else arguments
    except (ValueError, RecursionError) as error:
        raise RenderError("it takes only JSON as arguments", param="messages") from error
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"type": "function", "function": function, "id": call.get("id")}
