"""Writes the replies of vLLM's generate route, and of a render route: a request for that one."""

import datetime
import operator
from collections.abc import Sequence

import msgspec

from render_serve.dialects.chat.writer import finish_reason, write_message
from render_serve.dialects.fields import Fields, encode_ids, read_ids
from render_serve.dialects.logprobs import write_prompt_logprobs, write_token_logprobs
from render_serve.dialects.sampling import write_sampling_params
from render_serve.dialects.streams import ChunkWriter, Progress
from render_serve.dialects.tokens.reader import SCHEMA_VERSION
from render_serve.dialects.training import write_mask
from render_serve.dialects.writing import (
    Reply,
    broken_calls_as_text,
    gather_message,
    json_bytes,
    write_usage,
)
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Json, Notice, Prompt
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.rendered import Feature, Rendered, Segment
from render_serve.protocol.reply import Step
from render_serve.render import deadline, turns

# Request headers, so that a gateway can set them and still pass the caller's bytes on untouched.
MODEL_HEADER = "x-render-model"  # The base model, where the body names an adapter.
DATE_HEADER = "x-render-date"
IDS_HEADER = "x-render-ids"  # "base64" asks for `token_ids_b64` in place of `token_ids`.
_calls_of = operator.attrgetter("tool_calls")
_STEP_TOKENS = 1 << 16  # About a millisecond, after which other threads get their turn.


class GenerateWriter(ChunkWriter):
    shows_ids = True

    def __init__(self, reply: Reply, output_mode: str = "tokens") -> None:
        super().__init__(reply, {"request_id": reply.id, "output_mode": output_mode})
        self._mode = output_mode
        self._cached_tokens: int | None = None

    def body(self, steps: Sequence[Step]) -> Json:
        reply = self.reply
        steps = [broken_calls_as_text([step], reply, keep_cut=True)[0] for step in steps]
        body = {
            **self.head,
            "model": reply.model,
            "created": reply.created,
            "choices": [self._choice(step) for step in steps],
            "usage": write_usage(reply.usage),
        }
        return self._with_prompt(body, steps[0])

    def chunk(self, step: Step, progress: Progress) -> Json:
        chunk = {**self.head, "choices": [self._choice(step)]}
        usage = self.reply.usage
        # A router wants the cache hit now: a stop string may end the stream before its usage.
        if usage.cached_tokens != self._cached_tokens and self.reply.call.reply.include_usage:
            self._cached_tokens = usage.cached_tokens
            chunk["usage"] = write_usage(usage)
        if not progress.started and step.index == 0:
            return self._with_prompt(chunk, step)
        return chunk

    def _choice(self, step: Step) -> Json:
        choice: Json = {
            "index": step.index,
            "token_ids": step.token_ids,
            "logprobs": None,
            "finish_reason": step.finish_reason,
            "stop_reason": step.stop_reason,
        }
        if self._mode == "text":
            choice["text"] = gather_message(step.events).content
        elif self._mode == "derender":
            choice["message"] = write_message(step.events)
            choice["finish_reason"] = finish_reason(step, "tool_calls" in choice["message"])
        if step.logprobs is not None:
            choice["logprobs"] = (
                write_token_logprobs(step.logprobs)
                if self._mode == "tokens"
                else {"content": self.reply.names.chat(step.logprobs)}
            )
        return choice

    def _with_prompt(self, body: Json, step: Step) -> Json:
        if self.reply.call.reply.return_token_ids:
            body["prompt_token_ids"] = self.reply.prompt_ids[0]
        if step.prompt_logprobs is not None:
            body["prompt_logprobs"] = write_prompt_logprobs(step.prompt_logprobs)
        return body


def write_render_reply(
    call: Call, prompt: Prompt, rendered: Rendered, sampling: SamplingParams, *, packed: bool
) -> Json:
    options = call.reply
    stream_options = None
    if call.stream and options.include_usage:
        stream_options = {"include_usage": True, "continuous_usage_stats": options.continuous_usage}
    reply: Json = (
        {"token_ids_b64": encode_ids(rendered.ids)} if packed else {"token_ids": rendered.ids}
    )
    reply |= {
        "sampling_params": _sampling_params(call, sampling),
        "parse_context": _parse_context(call, prompt) if isinstance(prompt, Conversation) else None,
        "return_token_ids": options.return_token_ids,
        "output_mode": "tokens",
        "stream": call.stream,
        "stream_options": stream_options,
        "cache_salt": prompt.cache_salt,
        "priority": call.priority,
        "schema_version": SCHEMA_VERSION,
        "fingerprint": rendered.fingerprint,
        "date": rendered.date.isoformat(),
        "render_info": {
            "features": sorted(rendered.features),
            "escaped": rendered.escaped,
            "approximate": Feature.MEDIA in rendered.features,
            "uncounted_tokens": rendered.uncounted_tokens,
        },
    }
    if options.return_prompt_text:
        reply["prompt_text"] = rendered.text
    if rendered.kept_tokens:
        reply["render_info"]["kept_tokens"] = rendered.kept_tokens
    if options.return_assistant_tokens_mask:
        reply |= write_mask(rendered)
    return reply


def read_render_reply(json: Json) -> Rendered:
    """The inverse of `write_render_reply`, without a prefix or a mask. Raises `ValueError`."""
    reply = Fields(json)
    reply.integer("schema_version", 1, SCHEMA_VERSION)
    info = reply.child("render_info")
    return Rendered(
        ids=read_ids(reply),
        text=reply.optional("prompt_text", str),
        fingerprint=reply.optional("fingerprint", str),
        date=datetime.date.fromisoformat(reply.required("date", str)),
        warnings=tuple(
            Notice(w.required("code", str), w.required("message", str), w.optional("param", str))
            for w in reply.children("warnings")
        ),
        features=frozenset(map(Feature, info.required("features", list))),
        escaped=info.flag("escaped"),
        uncounted_tokens=info.integer("uncounted_tokens", 0) or 0,
    )


def _sampling_params(call: Call, sampling: SamplingParams) -> Json:
    params = write_sampling_params(sampling)
    params["stop"] = list(call.stop)
    if call.n > 1:
        params["n"] = call.n
    if not call.reply.skip_special_tokens:
        params["skip_special_tokens"] = False
    if call.reply.include_stop_str_in_output:
        params["include_stop_str_in_output"] = True
    for key, value in call.foreign_sampling.items():
        params[key] = value | params.get(key, {}) if key == "extra_args" else value
    return params


def _parse_context(call: Call, conversation: Conversation) -> Json:
    mode, name = conversation.tool_choice
    choice: Json | str = mode if conversation.tools else "none"
    if name is not None:
        choice = {"type": "function", "function": {"name": name}}
    kwargs = dict(conversation.chat_template_kwargs)
    if conversation.reasoning_effort is not None:
        kwargs["reasoning_effort"] = conversation.reasoning_effort
    if conversation.thinking is not None:
        kwargs["enable_thinking"] = conversation.thinking
    return {
        "tools": _tools_json(conversation.tools) if conversation.tools else None,
        "tool_choice": choice,
        "parallel_tool_calls": call.reply.parallel_tool_calls,
        "include_reasoning": call.reply.include_reasoning,
        "chat_template_kwargs": kwargs,
        "history_tool_call_cnt": sum(map(len, map(_calls_of, conversation.messages))),
    }


def _tools_json(tools: Sequence[Json]) -> msgspec.Raw:
    """An agent's tools are the same in every turn."""

    def write() -> msgspec.Raw:
        turns.hold(len(data := json_bytes(tools)))
        return msgspec.Raw(memoryview(data)).copy()  # Without the room that orjson reserved.

    return turns.once(_tools_json, tools, write)


def json_with_ids(reply: Json, key: str, segments: Sequence[Segment]) -> list[bytes]:
    """`reply` as JSON, in parts. If it has `key`, that holds the IDs of `segments`."""
    # A prompt of one segment has no part that was written before, or that will be kept.
    if key not in reply or (len(segments) == 1 and len(segments[0].ids) < _STEP_TOKENS):
        return [json_bytes(reply)]
    head = json_bytes({**{k: value for k, value in reply.items() if k != key}, key: []})
    pieces = [p for segment in segments if len(segment.ids) for p in (b",", _json(segment))]
    return [head.removesuffix(b"]}"), *pieces[1:], b"]}"]


def _json(segment: Segment) -> bytes:
    if segment.json is None:
        pieces = []
        for start in range(0, len(segment.ids), _STEP_TOKENS):
            deadline.expect(0)
            pieces.append(json_bytes(segment.ids[start : start + _STEP_TOKENS])[1:-1])
        segment.json = b",".join(pieces)
    return segment.json
