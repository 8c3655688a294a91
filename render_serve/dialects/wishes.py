"""Parameters that cannot be honoured, and earn a warning: the reply is still of use without."""

from collections.abc import Sequence
from typing import NamedTuple

from render_serve.dialects.fields import Fields, skipped
from render_serve.protocol.conversation import Json, Notice
from render_serve.reply.bounds.fields import NO_TRANSFER, TRANSFER_FIELDS


class _Wish(NamedTuple):
    param: str
    effect: str  # What happens instead.
    code: str = "parameter_ignored"
    met: tuple[str, ...] = ()  # Values that ask for what happens anyway.


_NO_SUMMARY = "reasoning comes back in full, as content"
_BY_PROMPT = "ask for a length in the prompt"
_NOT_IN_REPLY = "the reply has no such field"
_BY_NAME = "name the adapter in model"
_WISHES = (
    _Wish("thinking.budget_tokens", "max_tokens limits the whole reply", "thinking_budget_ignored"),
    _Wish("thinking.display", "thinking comes back in full", met=("summarized",)),
    _Wish("output_config.task_budget", "the model is told of no budget"),
    _Wish("resumption.type", "a reply that is cut has no token to resume it", met=("disabled",)),
    _Wish("verbosity", _BY_PROMPT, "verbosity_ignored"),
    _Wish("text.verbosity", _BY_PROMPT, "verbosity_ignored"),
    _Wish("reasoning.context", "the template decides which reasoning is shown", met=("auto",)),
    _Wish("reasoning.mode", "the model has one mode", met=("standard",)),
    _Wish("reasoning.experimental", "reasoning ends with the reply"),
    _Wish("reasoning.summary", _NO_SUMMARY, met=("auto",)),
    _Wish("reasoning.generate_summary", _NO_SUMMARY, met=("auto",)),
    _Wish("return_token_offsets", _NOT_IN_REPLY, "no_token_offsets"),
    _Wish("return_weight_versions", _NOT_IN_REPLY),
    _Wish("routed_experts_prompt_start", _NOT_IN_REPLY),
    _Wish("enable_response_messages", _NOT_IN_REPLY),
    _Wish("lora", _BY_NAME),  # The routes that generate refuse these two.
    _Wish("lora_request", _BY_NAME),
)
_BY_PATH = [(*wish.param.partition(".")[::2], wish) for wish in _WISHES]
_KEYS = frozenset(key for key, _, _ in _BY_PATH)
_TRANSFER_KEYS = frozenset(TRANSFER_FIELDS)


def unmet_wishes(body: Fields) -> list[Notice]:
    if _KEYS.isdisjoint(body.json):
        return []
    notices = []
    for key, inner, wish in _BY_PATH:
        value = body.json.get(key)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value and value not in wish.met:
            why = f"{wish.param} has no effect: {wish.effect}"
            notices.append(Notice(wish.code, why, wish.param))
    return notices


def dropped_transfer(body: Json) -> list[Notice]:
    """For a route that generates. A render route hands them back to its caller."""
    if _TRANSFER_KEYS.isdisjoint(body):
        return []
    keys = [key for key in TRANSFER_FIELDS if body.get(key) not in (None, {})]
    return [Notice("parameter_ignored", f"{key} has no effect: {NO_TRANSFER}", key) for key in keys]


def unmet_tool_wishes(tools: Sequence[Fields]) -> list[Notice]:
    """A template shows a tool's name, description and parameters, and the model calls it itself."""
    keys = [key for tool in tools for key in ("output_schema", "async") if tool.json.get(key)]
    callers = (tool.json.get("allowed_callers") for tool in tools)
    if any(isinstance(allowed, list) and "direct" not in allowed for allowed in callers):
        keys.append("allowed_callers")
    return skipped("tool_options_ignored", "these options of tools", keys, "tools")
