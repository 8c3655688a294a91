"""Reads Anthropic Messages requests."""

from typing import Literal

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json, Media, Message, Notice, ToolCall, ToolChoice
from render_serve.render.dialects.fields import (
    DEFAULT_RULES,
    Fields,
    Rules,
    check_count,
    refuse,
    skipped,
    wrong_type,
)
from render_serve.render.dialects.options import (
    EFFORTS,
    collapse,
    function_tool,
    read_call,
    read_conversation,
)

# Claude Code puts a hash of the request here, which would defeat every prefix cache.
_BILLING = "x-anthropic-billing-header"
_MODES: dict[str, Literal["auto", "none", "required", "named"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}


def read_anthropic(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    body = Fields(json)
    body.unsupported("mcp_servers", "container")
    body.integer("n", 1, 1)
    items = body.required("messages", list)
    if not items:
        refuse("messages", "must not be empty")
    check_count("messages", len(items), rules.max_messages, "--max-messages")
    history = _History(rules.match_vllm)
    if json.get("system") is not None:
        history.add_system(body, "system")
    for message in body.children("messages"):
        history.add(message)
    check_count("messages", len(history.messages), rules.max_messages, "--max-messages")
    if not history.messages:
        refuse("messages", "hold nothing that can be rendered")
    warnings = [*history.notices, *skipped("blocks_skipped", "blocks of type", history.skipped)]
    choice = body.child("tool_choice")
    conversation = read_conversation(
        body, history.messages, _tools(body, rules, warnings), _choice(choice)
    )
    last = history.messages[-1]
    if last.role == "assistant" and last.content and not last.tool_calls and not rules.match_vllm:
        # In this API a final assistant turn is the start of the answer, unless the caller objects.
        stated = ("add_generation_prompt", "continue_final_message")
        conversation.continue_final_message |= all(json.get(key) is None for key in stated)
    config = body.child("output_config")
    conversation.response_format = _format(config, "format") or _format(body, "output_format")
    if (effort := config.one_of("effort", EFFORTS)) and conversation.thinking is False:
        warnings.append(Notice("effort_ignored", "effort has no effect while thinking is disabled"))
    elif effort:
        conversation.reasoning_effort = effort
    if isinstance(json.get("thinking"), dict) and json["thinking"].get("budget_tokens"):
        why = "thinking.budget_tokens is not enforced; max_tokens limits the whole reply"
        warnings.append(Notice("thinking_budget_ignored", why))
    sampling = {"max_tokens": body.integer("max_tokens", 1)}
    call = read_call(body, [conversation], rules, sampling, warnings, stop_key="stop_sequences")
    if choice.flag("disable_parallel_tool_use"):
        call.reply = call.reply._replace(parallel_tool_calls=False)
    return call


class _History:
    def __init__(self, match_vllm: bool) -> None:
        self.messages: list[Message] = []
        self.skipped: list[str] = []
        self.notices: dict[Notice, None] = {}
        self._match_vllm = match_vllm

    def add_system(self, owner: Fields, key: str) -> None:
        parts = []
        for part in self._parts(owner, key):
            if isinstance(part, str) and part.startswith(_BILLING):
                self._notice("billing_header_dropped", f"the {_BILLING} line was left out")
                part = "" if self._match_vllm else part.partition("\n")[2]
            if part:
                parts.append(part)
        if self._match_vllm and parts and all(isinstance(part, str) for part in parts):
            parts = ["".join(map(str, parts))]
        if parts:
            self.messages.append(Message("system", collapse(parts)))

    def add(self, message: Fields) -> None:
        role, content = message.json.get("role"), message.json.get("content")
        if role == "system":
            self.add_system(message, "content")
        elif role not in ("user", "assistant"):
            refuse(message.param("role"), "must be 'user', 'assistant' or 'system'")
        elif isinstance(content, str):
            self.messages.append(Message(role, content))
        elif isinstance(content, list):
            self._add_blocks(role, message.children("content"))
        else:
            wrong_type(message.param("content"), "a string or an array of blocks", content)

    def _add_blocks(self, role: str, blocks: list[Fields]) -> None:
        parts: list[str | Media] = []
        calls, thoughts, results = [], [], []
        for block in blocks:
            kind = block.required("type", str)
            if kind in ("tool_use", "thinking") and role != "assistant":
                refuse(block.param("type"), f"cannot be {kind!r} in a user message")
            if kind == "tool_use":
                call_id, arguments = block.optional("id", str), block.optional("input", dict)
                calls.append(ToolCall(call_id, block.name("name"), arguments or {}))
            elif kind == "thinking":
                thoughts.append(block.required("thinking", str))
            elif kind == "tool_result":
                if role != "user":
                    refuse(block.param("type"), "cannot be 'tool_result' in an assistant message")
                results.append(self._result(block))
            else:
                parts += self._block(block, kind)
        self.messages += results
        if parts or not results:
            reasoning = "".join(thoughts) or None
            content = collapse(parts) or (None if calls else "")
            self.messages.append(Message(role, content, tuple(calls), reasoning))

    def _result(self, block: Fields) -> Message:
        if block.flag("is_error"):
            self._notice("is_error_ignored", "a failed tool result is shown like any other")
        parts = [] if block.json.get("content") is None else self._parts(block, "content")
        return Message("tool", collapse(parts) or "", tool_call_id=block.name("tool_use_id"))

    def _parts(self, owner: Fields, key: str) -> list[str | Media]:
        value = owner.json.get(key)
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list):
            wrong_type(owner.param(key), "a string or an array of blocks", value)
        return [p for b in owner.children(key) for p in self._block(b, b.required("type", str))]

    def _block(self, block: Fields, kind: str) -> list[str | Media]:
        if kind == "text":
            text = block.required("text", str)
            return [text] if text else []
        if kind == "image":
            return [Media("image", block.path)]
        if kind == "tool_reference":
            return [block.name("tool_name")]
        if kind == "search_result":
            return [*_labels(block, "title", "source"), *self._parts(block, "content")]
        if kind == "document":
            source = block.child("source")
            key = {"text": "data", "content": "content"}.get(source.required("type", str))
            if key is None:
                return [Media("file", block.path)]
            return [*_labels(block, "title", "context"), *self._parts(source, key)]
        self.skipped.append(kind)
        return []

    def _notice(self, code: str, message: str) -> None:
        self.notices[Notice(code, message)] = None


def _labels(block: Fields, *keys: str) -> list[str]:
    return [text for key in keys if (text := block.optional(key, str))]


def _tools(body: Fields, rules: Rules, warnings: list[Notice]) -> list[Json]:
    check_count("tools", len(body.optional("tools", list) or ()), rules.max_tools, "--max-tools")
    tools, unusable = [], []
    for tool in body.children("tools"):
        kind, schema = tool.optional("type", str), tool.optional("input_schema", dict)
        if schema is None and kind not in (None, "custom"):
            unusable.append(str(kind))
        else:
            tools.append(function_tool(tool.name("name"), tool, schema))
    warnings += skipped("tools_skipped", "tools that only Anthropic's servers know", unusable)
    return tools


def _choice(choice: Fields) -> ToolChoice:
    mode = _MODES[choice.one_of("type", _MODES) or "auto"]
    return ToolChoice(mode, choice.name("name") if mode == "named" else None)


def _format(owner: Fields, key: str) -> Json | None:
    if owner.json.get(key) is None:
        return None
    fields = owner.child(key)
    fields.one_of("type", ("json_schema",))
    schema = {"name": "json_schema", "schema": fields.required("schema", dict)}
    return {"type": "json_schema", "json_schema": schema}
