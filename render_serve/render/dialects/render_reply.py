"""The reply of a render route: a vLLM `GenerateRequest`, plus what proves and explains its IDs."""

import datetime
from collections.abc import Sequence

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Json, Notice, Prompt
from render_serve.protocol.rendered import Feature, Rendered
from render_serve.protocol.sampling import SamplingParams
from render_serve.render.dialects.fields import Fields
from render_serve.render.dialects.generate import SCHEMA_VERSION
from render_serve.render.dialects.sampling import write_sampling_params
from render_serve.render.dialects.sources import LocatedNotice
from render_serve.render.dialects.token_ids import encode_ids, read_ids
from render_serve.render.dialects.writers.base import write_warnings

# Request headers, so that a gateway can set them and still pass the caller's bytes on untouched.
DATE_HEADER = "x-render-date"
IDS_HEADER = "x-render-ids"  # "base64" asks for `token_ids_b64` in place of `token_ids`.


def write_render_reply(
    call: Call,
    prompt: Prompt,
    rendered: Rendered,
    sampling: SamplingParams,
    *,
    request_id: str,
    model: str,
    reasoning_ended: bool | None,
    warnings: Sequence[Notice],
    packed: bool,
) -> Json:
    options = call.reply
    stream_options = None
    if call.stream and options.include_usage:
        stream_options = {"include_usage": True, "continuous_usage_stats": options.continuous_usage}
    reply: Json = {"request_id": request_id}
    if packed:
        reply["token_ids_b64"] = encode_ids(rendered.ids)
    else:
        reply["token_ids"] = rendered.ids
    reply |= {
        "sampling_params": _sampling_params(call, sampling),
        "model": model,
        "reasoning_ended": reasoning_ended,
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
        "warnings": write_warnings(warnings),
        "render_info": {
            "features": sorted(rendered.features),
            "escaped": rendered.escaped,
            "approximate": Feature.MEDIA in rendered.features,
            "uncounted_tokens": rendered.uncounted_tokens,
        },
    }
    if options.return_prompt_text:
        reply["prompt_text"] = rendered.text
    return reply


def read_render_reply(json: Json) -> Rendered:
    """The inverse of `write_render_reply`. Raises `ValueError` for anything else."""
    reply = Fields(json)
    reply.integer("schema_version", 1, SCHEMA_VERSION)
    info = reply.child("render_info")
    return Rendered(
        ids=read_ids(reply),
        text=reply.optional("prompt_text", str),
        fingerprint=reply.optional("fingerprint", str),
        date=datetime.date.fromisoformat(reply.required("date", str)),
        warnings=tuple(
            LocatedNotice(warning.required("code", str), warning.required("message", str))
            for warning in reply.children("warnings")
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
        "tools": conversation.tools or None,
        "tool_choice": choice,
        "parallel_tool_calls": call.reply.parallel_tool_calls,
        "include_reasoning": call.reply.include_reasoning,
        "chat_template_kwargs": kwargs,
        "history_tool_call_cnt": sum([len(m.tool_calls) for m in conversation.messages]),
    }
