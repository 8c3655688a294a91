"""Reads OpenAI chat completion requests.

This runs over a whole history on every turn, so it copies no text, and builds a field's path only
to refuse it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from render_serve.dialects.common_fields import read_call, read_conversation, read_response_format
from render_serve.dialects.fields import (
    DEFAULT_RULES,
    FieldReader,
    Fields,
    Rules,
    check_count,
    quoted,
    refusing,
    skipped,
    wrong_type,
)
from render_serve.dialects.sampling import MAX_LOGPROBS
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import (
    Conversation,
    InlineImage,
    Json,
    Media,
    Message,
    Notice,
    Part,
    ToolCall,
    ToolChoice,
)
from render_serve.protocol.errors import refuse
from render_serve.render import budget, turns

CHOICE_MODES: tuple[Literal["auto", "none", "required"], ...] = ("auto", "none", "required")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
MEDIA_KINDS = {
    "image_url": "image",
    "image": "image",
    "input_image": "image",
    "image_embeds": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "audio": "audio",
    "audio_embeds": "audio",
    "video_url": "video",
    "video": "video",
    "file": "file",
    "input_file": "file",
}
# Keys that `Message` has a place for, and hints that SDKs echo and no template shows.
_KNOWN_KEYS = frozenset(
    (
        *("role", "content", "tool_calls", "tool_call_id", "name", "function_call", "refusal"),
        *("reasoning", "reasoning_content", "annotations", "cache_control", "parsed"),
    )
)
_PART_BYTES = 256
_URL_START = 32  # Characters that hold the scheme.
# Every chat dialect takes these here. vLLM reads them in chat requests only.
CHAT_ONLY = (
    *("documents", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
)

# A named tuple's own constructor is a Python function, and costs as much as the checks.
_new_message: Callable[[tuple[Any, ...]], Message] = partial(tuple.__new__, Message)


def _only_text(body: Fields, key: str) -> None:
    if body.optional(key, list) not in ([], ["text"]):
        refuse(body.param(key), 'is not supported unless it is ["text"]')


_NO_IDS = "send token IDs to /v1/completions or /inference/v1/generate"
_OWN: dict[str, FieldReader] = {
    **refusing("audio", "web_search_options"),
    **refusing("functions", "function_call", why="use tools and tool_choice"),
    **refusing("prompt_token_ids", "input_ids", why=_NO_IDS),
    "kv_transfer_params": lambda body, key: body.child(key).unsupported(
        "prompt_token_ids", why=_NO_IDS
    ),
    "modalities": _only_text,
    **dict.fromkeys(("max_completion_tokens", "max_tokens"), partial(Fields.integer, low=1)),
    "logprobs": Fields.flag,
    "top_logprobs": partial(Fields.integer, low=0, high=MAX_LOGPROBS),
}
_AUTO = ToolChoice()


def read_chat(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    return read_chat_fields(Fields(json), rules)


def read_chat_fields(body: Fields, rules: Rules) -> Call:
    found = body.read(_OWN)
    limit_key = "max_completion_tokens" if "max_completion_tokens" in found else "max_tokens"
    sampling = {"max_tokens": found.get(limit_key)}
    if found.get("logprobs"):
        sampling["logprobs"] = found.get("top_logprobs", 0)
    elif found.get("top_logprobs"):
        refuse(body.param("top_logprobs"), "needs logprobs to be true")
    warnings: list[Notice] = []
    conversation = read_chat_conversation(body, rules, warnings)
    call = read_call(body, [conversation], rules, sampling, warnings)
    call.max_tokens_param = limit_key
    return call


def read_chat_conversation(
    body: Fields, rules: Rules, warnings: list[Notice] | None = None
) -> Conversation:
    items, param = body.required("messages", list), body.param("messages")
    if not items:
        refuse(param, "must not be empty")
    check_count(param, len(items), rules.max_messages, "--max-messages")
    if rules.match_vllm:
        warnings, lost = [] if warnings is None else warnings, list[str]()
        body = unread_by_vllm(body, ("thinking", "enable_thinking"), warnings)
        items = [_as_vllm_reads(item, lost) if type(item) is dict else item for item in items]
        warnings += skipped("text_dropped", "what vLLM does not read of a message", lost, param)
    messages = read_messages(items, param)
    tools, choice = read_tools(body, rules), read_choice(body)
    conversation = read_conversation(body, rules, messages, tools, choice)
    conversation.response_format = read_response_format(body)
    return conversation


def unread_by_vllm(body: Fields, keys: Sequence[str], warnings: list[Notice]) -> Fields:
    """The body without these fields."""
    if not (sent := [key for key in keys if body.json.get(key) is not None]):
        return body
    warnings += skipped("setting_unused", "what vLLM does not read", sent, body.param(sent[0]))
    return Fields(body.json | dict.fromkeys(sent), body.path)


def _as_vllm_reads(message: Json, lost: list[str]) -> Json:
    """A thinking part is text to it, and a refusal counts only in place of an answer."""
    content = message.get("content")
    unread = ["function_call"]
    if content or message.get("role") != "assistant":
        unread.append("refusal")
    if unread := [key for key in unread if message.get(key)]:
        lost += unread
        message = message | dict.fromkeys(unread)
    if type(content) is not list:
        return message
    return message | {"content": [_thought(part) or part for part in content]}


def _thought(part: Any) -> Json | None:
    if type(part) is dict and part.get("type") == "thinking" and type(part.get("thinking")) is str:
        return {"type": "text", "text": part["thinking"]}
    return None


def read_tools(body: Fields, rules: Rules) -> list[Json]:
    if not (tools := body.optional("tools", list)):
        return []
    check_count(param := body.param("tools"), len(tools), rules.max_tools, "--max-tools")
    return turns.once(check_tools, tools, partial(check_tools, tools, param))


def read_choice(body: Fields) -> ToolChoice:
    if (sent := body.json.get("tool_choice")) in (None, "auto"):
        return _AUTO
    if not isinstance(sent, dict):
        return ToolChoice(body.one_of("tool_choice", CHOICE_MODES) or "auto")
    choice = body.child("tool_choice")
    choice.one_of("type", ("function",))
    return ToolChoice("named", choice.child("function").name("name"))


def read_messages(items: list[Any], path: str) -> list[Message]:
    return turns.fold("chat", items, path, None, partial(_read_stretch, items, path))[0]


def _read_stretch(
    items: list[Any], path: str, start: int, stop: int, _: None
) -> tuple[list[Message], None]:
    messages = []
    for i, item in enumerate(items[start:stop], start):
        if type(item) is dict:
            role, content = item.get("role"), item.get("content")
            if type(role) is str and role and type(content) is str:
                if len(item) == 2:
                    messages.append(_new_message((role, content, (), None, None, None, None)))
                    continue
                if len(item) == 3 and type(call_id := item.get("tool_call_id")) is str:
                    messages.append(_new_message((role, content, (), None, call_id, None, None)))
                    continue
        messages.append(read_message(Fields(item, f"{path}[{i}]")))
    return messages, None


def read_message(message: Fields) -> Message:
    """Reads any message. `read_messages` only takes a short cut for the two commonest shapes."""
    item = message.json
    role, content = message.name("role"), item.get("content")
    reasoning = None
    if "reasoning" in item or "reasoning_content" in item:
        reasoning = _reasoning(message)
    if isinstance(content, list):
        content, thoughts = read_parts(content, message.param("content"))
        if thoughts:
            reasoning = "\n".join([reasoning, *thoughts] if reasoning else thoughts)
    elif content is not None and not isinstance(content, str):
        wrong_type(message.param("content"), "a string or an array of parts", content)
    if "refusal" in item and (refusal := message.optional("refusal", str)):
        parts = (content,) if isinstance(content, str) else content
        content = (*parts, refusal) if content and parts else refusal
    calls = _tool_calls(message) if "tool_calls" in item else ()
    if item.get("function_call") is not None:
        function = message.child("function_call")
        calls += (ToolCall(None, function.name("name"), function.json.get("arguments")),)
    extra = None
    if not _KNOWN_KEYS.issuperset(item):
        unknown = len(item) - len(item.keys() & _KNOWN_KEYS)
        budget.spend(unknown * budget.VARIABLE_BYTES, "a message's own fields", message.path)
        extra = {k: v for k, v in item.items() if k not in _KNOWN_KEYS and v is not None} or None
        if tools := message.optional("tools", list):
            check_tools(tools, message.param("tools"))
    call_id = message.optional("tool_call_id", str) if "tool_call_id" in item else None
    name = message.optional("name", str) if "name" in item else None
    return _new_message((role, content, calls, reasoning, call_id, name, extra))


def read_parts(items: list[Any], path: str) -> tuple[tuple[Part, ...], list[str]]:
    """The content, and the text of any thinking parts."""
    if len(items) > 1:  # A template gets each as an object, even one that was sent as a string.
        budget.spend(len(items) * _PART_BYTES, "the parts of the messages", path)
    parts: list[Part] = []
    thoughts = []
    for i, item in enumerate(items):
        if type(item) is dict and item.get("type") == "text" and type(item.get("text")) is str:
            parts.append(item["text"])
        elif isinstance(item, str):
            parts.append(item)
        else:
            part = Fields(item, f"{path}[{i}]")
            kind = part.optional("type", str) or _implied_type(part)
            if kind in _TEXT_KEYS:
                parts.append(part.required(_TEXT_KEYS[kind], str))
            elif kind in MEDIA_KINDS:
                parts.append(read_media(part, kind))
            elif kind == "thinking":
                thoughts.append(part.required("thinking", str))
            else:
                refuse(part.param("type"), f"is {quoted(kind)}, which is not a known content type")
    return tuple(parts), thoughts


def read_media(part: Fields, kind: str) -> Media | InlineImage:
    """Takes OpenAI's two forms of an image, and the keys that transformers' users write."""
    if MEDIA_KINDS[kind] == "image" and kind != "image_embeds":
        for key in ("image_url", "image", "url"):
            value = part.json.get(key)
            url = value.get("url") if type(value) is dict else value
            if type(url) is str and url[:_URL_START].lstrip().lower().startswith("data:"):
                return InlineImage(url, part.path)
    return Media(MEDIA_KINDS[kind], part.path)


def check_tools(tools: list[Any], path: str) -> list[Json]:
    """Returns the same list: tools reach the template as they were sent."""
    for i, item in enumerate(tools):
        if (
            type(item) is dict
            and item.get("type") == "function"
            and type(function := item.get("function")) is dict
            and type(function.get("name")) is str
            and function["name"]
            and type(function.get("description")) is str
            and type(function.get("parameters")) is dict
        ):
            continue
        tool = Fields(item, f"{path}[{i}]")
        tool.one_of("type", ("function",))
        tool.required("function", dict)
        fields = tool.child("function")
        fields.name("name")
        fields.optional("description", str)
        fields.optional("parameters", dict)
    return tools


def _implied_type(part: Fields) -> str:
    kinds = (key for key in ("text", *MEDIA_KINDS) if key in part.json)
    return next(kinds, None) or part.name("type")


def _reasoning(message: Fields) -> str | None:
    new, old = message.optional("reasoning", str), message.optional("reasoning_content", str)
    if new and old and new != old:
        refuse(message.param("reasoning_content"), "differs from reasoning; send one of them")
    return new or (new if old is None else old)


def _tool_calls(message: Fields) -> tuple[ToolCall, ...]:
    calls = []
    for i, item in enumerate(message.optional("tool_calls", list) or ()):
        if not (
            type(item) is dict
            and item.get("type") == "function"
            and type(item.get("id")) is str
            and type(function := item.get("function")) is dict
            and type(function.get("name")) is str
        ):
            call = Fields(item, f"{message.param('tool_calls')}[{i}]")
            call.one_of("type", ("function",))
            call.optional("id", str)
            function = call.required("function", dict)
            call.child("function").required("name", str)
        calls.append(ToolCall(item.get("id"), function["name"], function.get("arguments")))
    return tuple(calls)
