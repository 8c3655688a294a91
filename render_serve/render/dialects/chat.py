"""Reads OpenAI chat completion requests."""

from typing import Literal

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Json, ToolChoice
from render_serve.render.dialects.chat_messages import check_tools, read_messages
from render_serve.render.dialects.fields import DEFAULT_RULES, Fields, Rules, check_count, refuse
from render_serve.render.dialects.options import (
    read_call,
    read_conversation,
    read_response_format,
)
from render_serve.render.dialects.sampling import MAX_LOGPROBS

CHOICE_MODES: tuple[Literal["auto", "none", "required"], ...] = ("auto", "none", "required")


def read_chat(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    return read_chat_fields(Fields(json), rules)


def read_chat_fields(body: Fields, rules: Rules) -> Call:
    body.unsupported("audio", "web_search_options")
    body.unsupported("functions", "function_call", why="use tools and tool_choice")
    why = "send token IDs to /v1/completions or /inference/v1/generate"
    body.unsupported("prompt_token_ids", "input_ids", why=why)
    body.child("kv_transfer_params").unsupported("prompt_token_ids", why=why)
    if body.optional("modalities", list) not in (None, [], ["text"]):
        refuse(body.param("modalities"), 'is not supported unless it is ["text"]')
    limits = {key: body.integer(key, 1) for key in ("max_completion_tokens", "max_tokens")}
    limit_key = "max_completion_tokens" if limits["max_completion_tokens"] else "max_tokens"
    sampling = {"max_tokens": limits[limit_key], "logprobs": _logprobs(body)}
    call = read_call(body, [read_chat_conversation(body, rules)], rules, sampling, [])
    call.max_tokens_param = limit_key
    return call


def read_chat_conversation(body: Fields, rules: Rules) -> Conversation:
    items, param = body.required("messages", list), body.param("messages")
    if not items:
        refuse(param, "must not be empty")
    check_count(param, len(items), rules.max_messages, "--max-messages")
    messages = read_messages(items, param)
    conversation = read_conversation(body, messages, read_tools(body, rules), read_choice(body))
    conversation.response_format = read_response_format(body)
    return conversation


def read_tools(body: Fields, rules: Rules) -> list[Json]:
    tools, param = body.optional("tools", list) or [], body.param("tools")
    check_count(param, len(tools), rules.max_tools, "--max-tools")
    return check_tools(tools, param)


def read_choice(body: Fields) -> ToolChoice:
    if not isinstance(body.json.get("tool_choice"), dict):
        return ToolChoice(body.one_of("tool_choice", CHOICE_MODES) or "auto")
    choice = body.child("tool_choice")
    choice.one_of("type", ("function",))
    return ToolChoice("named", choice.child("function").name("name"))


def _logprobs(body: Fields) -> int | None:
    count = body.integer("top_logprobs", 0, MAX_LOGPROBS)
    if body.flag("logprobs"):
        return count or 0
    if count:
        refuse(body.param("top_logprobs"), "needs logprobs to be true")
    return None
