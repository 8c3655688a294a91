"""The request fields that mean the same in every dialect."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from render_serve.dialects.fields import (
    INT64_MAX,
    FieldReader,
    Fields,
    Rules,
    check_count,
    quoted,
    refusing,
)
from render_serve.dialects.sampling import read_foreign_sampling, read_sampling, read_stop
from render_serve.dialects.training import MASK, PREFIX, is_finished_sample, read_prefix
from render_serve.dialects.wishes import unmet_wishes
from render_serve.protocol.call import Call, ReplyOptions
from render_serve.protocol.conversation import (
    Conversation,
    Json,
    Message,
    Notice,
    Part,
    Prompt,
    ToolChoice,
    Truncation,
)
from render_serve.protocol.errors import refuse
from render_serve.render import budget

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NO_CONTEXT_MANAGEMENT = Notice(
    "context_management_ignored", "the history was left as it was sent", "context_management"
)
_IMAGE_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")

# Each table has readers for the fields of one type, or that only refuse.
_CALL: dict[str, FieldReader] = {
    **refusing("use_beam_search", "prompt_embeds", "moderation"),
    **refusing(*_GUIDED, why="use structured_outputs"),
    "prompt_cache_options": lambda body, key: body.child(key).unsupported("prewarm"),
    "resumption": lambda body, key: body.child(key).unsupported("token"),
    "best_of": partial(Fields.integer, low=1),
    "n": partial(Fields.integer, low=1),
    "model": partial(Fields.optional, kind=str),
    "request_id": partial(Fields.short_text, limit=256),
    "stream": Fields.flag,
    "priority": lambda body, _: read_priority(body),
    PREFIX: read_prefix,
}
_CONVERSATION: dict[str, FieldReader] = {
    **dict.fromkeys(
        ("add_generation_prompt", "continue_final_message", "add_special_tokens"), Fields.flag
    ),
    "documents": lambda body, key: body.children(key) and body.json[key],
    "reasoning_effort": partial(Fields.one_of, choices=EFFORTS),
    "chat_template": partial(Fields.optional, kind=str),
    "chat_template_kwargs": lambda body, key: _template_kwargs(body, key),
    "cache_salt": lambda body, _: read_cache_salt(body),
}
_REPLY = dict.fromkeys(
    (
        *("include_reasoning", "parallel_tool_calls", "echo"),
        *("return_token_ids", "return_prompt_text", MASK),
    ),
    Fields.flag,
)
_REPLY_TEXT = dict.fromkeys(("skip_special_tokens", "include_stop_str_in_output"), Fields.flag)
_NO_OPTIONS = ReplyOptions()


def read_call(
    body: Fields,
    prompts: Sequence[Prompt],
    rules: Rules,
    sampling: Json,
    warnings: list[Notice],
    *,
    stop_key: str = "stop",
) -> Call:
    """`sampling` holds the fields that the dialect spells in its own way; None is unset."""
    found = body.read(_CALL)
    if (n := found.get("n", 1)) > 1:
        check_count("n", n * len(prompts), max(rules.max_n, len(prompts)), "--max-n")
    if found.pop("best_of", n) != n:
        refuse(body.param("best_of"), "is not supported unless it equals n")
    return Call(
        prompts=prompts,
        sampling=read_sampling(body) | {k: v for k, v in sampling.items() if v is not None},
        foreign_sampling=read_foreign_sampling(body, "vllm_xargs"),
        stop=read_stop(body, stop_key),
        reply=read_reply_options(body, body),
        warnings=warnings + unmet_wishes(body),
        prefix=found.pop(PREFIX, None),
        **found,
    )


def read_reply_options(body: Fields, text_options: Fields) -> ReplyOptions:
    """A token request keeps the options about text in `sampling_params`; others, in the body."""
    found = body.read(_REPLY) | text_options.read(_REPLY_TEXT)
    if "stream_options" in body.json:
        stream_options = body.child("stream_options")
        found["include_usage"] = stream_options.flag("include_usage")
        found["continuous_usage"] = stream_options.flag("continuous_usage_stats")
    if body.flag("return_tokens_as_token_ids"):
        found["tokens_as_ids"] = True
    return ReplyOptions(**found) if found else _NO_OPTIONS


def read_priority(body: Fields) -> int:
    return body.integer("priority", -INT64_MAX - 1, INT64_MAX) or 0


def read_cache_salt(body: Fields) -> str | None:
    return body.short_text("cache_salt", 1024)


def read_truncation(body: Fields) -> Truncation | None:
    keep = body.integer("truncate_prompt_tokens", -1)
    side = body.one_of("truncation_side", _SIDES)
    if keep == 0:
        refuse(body.param("truncate_prompt_tokens"), "must be -1 or at least 1")
    return None if keep is None else Truncation(keep, side)


def read_conversation(
    body: Fields,
    rules: Rules,
    messages: Sequence[Message],
    tools: Sequence[Json],
    choice: ToolChoice,
) -> Conversation:
    """Adds the template's options, which every chat dialect accepts under vLLM's names."""
    if choice.mode not in ("auto", "none"):
        _check_choice(choice, tools, messages, body.param("tool_choice"))
    json, found = body.json, body.read(_CONVERSATION)
    if "thinking" in json or "enable_thinking" in json:
        found["thinking"] = _thinking(body)
    if "truncate_prompt_tokens" in json or "truncation_side" in json:
        found["truncation"] = read_truncation(body)
    if "mm_processor_kwargs" in json or "media_io_kwargs" in json:
        found["image_settings"] = next(filter(json.get, _IMAGE_SETTINGS), None)
    if MASK in json and not rules.generates and is_finished_sample(body, messages):
        found["add_generation_prompt"] = False
    return Conversation(messages=messages, tools=tools, tool_choice=choice, **found)


def leaves_ending_open(body: Fields, conversation: Conversation) -> bool:
    """Whether it is for the API's own rule to say if a last assistant turn goes on."""
    unstated = body.json.get("continue_final_message") is None
    return unstated and conversation.add_generation_prompt is None


def _template_kwargs(body: Fields, key: str) -> Json:
    kwargs = body.required(key, dict)
    budget.spend(len(kwargs) * budget.VARIABLE_BYTES, body.param(key), body.param(key))
    return kwargs


def read_response_format(body: Fields) -> Json | None:
    if body.json.get("response_format") is None:
        return None
    fields = body.child("response_format")
    fields.required("type", str)
    kind = fields.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        fields.required("json_schema", dict)
        fields.child("json_schema").required("schema", dict)
    return None if kind == "text" else fields.json


def function_tool(name: str, source: Fields, parameters: Any, *, defers: bool) -> Json:
    """A tool in chat form, from another dialect's. It gains no key that was not sent.

    With `defers` it keeps `defer_loading`, on which some templates hide it.
    """
    deferred = source.optional("defer_loading", bool)
    function = {
        "name": name,
        "description": source.optional("description", str),
        "parameters": parameters,
        "strict": source.optional("strict", bool),
        "defer_loading": deferred if defers else None,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def collapse(parts: Sequence[Part]) -> str | tuple[Part, ...] | None:
    """Blocks as content. One text block is how these dialects spell a plain string."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return tuple(parts) or None


def _thinking(body: Fields) -> bool | None:
    enabled = body.optional("enable_thinking", bool)
    thinking = body.json.get("thinking")
    if thinking is None:
        return enabled
    if not isinstance(thinking, bool):
        # Any other type, such as "adaptive", leaves the choice to the model.
        kind = body.child("thinking").required("type", str)
        if kind not in ("enabled", "disabled"):
            return enabled
        thinking = kind == "enabled"
    if enabled not in (None, thinking):
        refuse(body.param("enable_thinking"), "contradicts thinking")
    return thinking


def _check_choice(
    choice: ToolChoice, tools: Sequence[Json], messages: Sequence[Message], param: str
) -> None:
    if any(message.extra and message.extra.get("tools") for message in messages):
        return  # Some formats take tools from messages, and check the choice themselves.
    if not tools:
        refuse(param, "asks for a tool call, but the request has no tools")
    if choice.name is not None and all(t["function"]["name"] != choice.name for t in tools):
        refuse(param, f"names {quoted(choice.name)}, which is not among the tools")
