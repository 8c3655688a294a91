"""Reads Anthropic Messages requests."""

import re
from typing import Any, Literal, Self

from render_serve.dialects.chat.reader import CHAT_ONLY, read_media, unread_by_vllm
from render_serve.dialects.common_fields import (
    EFFORTS,
    NO_CONTEXT_MANAGEMENT,
    collapse,
    leaves_ending_open,
    read_call,
    read_conversation,
)
from render_serve.dialects.fields import (
    DEFAULT_RULES,
    Fields,
    Rules,
    check_count,
    skipped,
    wrong_type,
)
from render_serve.dialects.history import History
from render_serve.dialects.messages.tools import read_tools
from render_serve.protocol.call import Call, Sources
from render_serve.protocol.conversation import (
    InlineImage,
    Json,
    Media,
    Message,
    Notice,
    Notices,
    Part,
    ToolCall,
    ToolChoice,
)
from render_serve.protocol.errors import refuse
from render_serve.render import turns
from render_serve.render.adapt.vllm_habits import VllmHabits
from render_serve.render.adapt.vllm_profile import ToolReference

# Claude Code puts a hash of the request here, which would defeat every prefix cache.
_BILLING = "x-anthropic-billing-header"
# Also fits "ValueError" and "<tool_use_error>".
_SAYS_ERROR = re.compile(r"\W{0,8}\w{0,64}error", re.IGNORECASE)
_MODES: dict[str, Literal["auto", "none", "required", "named"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}
TOOL_CHANGES = ("tool_addition", "tool_removal")


def read_anthropic(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    body = Fields(json)
    body.unsupported("mcp_servers", "container", "compaction")
    why = "this server stores nothing, so send the whole history in messages"
    body.unsupported("thread", why=why)
    body.integer("n", 1, 1)
    items = body.required("messages", list)
    if not items:
        refuse("messages", "must not be empty")
    check_count("messages", len(items), rules.max_messages, "--max-messages")
    history = _VllmHistory(rules.vllm_habits) if rules.match_vllm else _History()
    if json.get("system") is not None:
        history.add_system(body, "system")
    history = history.after(items)
    history.close()
    check_count("messages", len(history.messages), rules.max_messages, "--max-messages")
    if not history.messages:
        refuse("messages", "hold nothing that can be rendered")
    warnings = [*history.notices.values()]
    warnings += skipped("blocks_skipped", "blocks of type", history.skipped, "messages")
    if rules.match_vllm:
        body = unread_by_vllm(body, (*CHAT_ONLY, "enable_thinking"), warnings)
    choice = body.child("tool_choice")
    named = [*history.named_tools, _choice(choice).name]
    context = json.get("tools"), [(c.json, c.path) for c in history.tool_changes], named, rules
    tools, unusable = turns.once(
        read_tools, context, lambda: read_tools(body, history.tool_changes, named, rules)
    )
    warnings += unusable
    conversation = read_conversation(
        body, rules, history.messages, [*tools.values()], _choice(choice)
    )
    last = history.messages[-1]
    begun = (last.content or last.reasoning) and not last.tool_calls
    if last.role == "assistant" and begun and not rules.match_vllm:
        # In this API a final assistant turn is the start of the answer, unless the caller objects.
        conversation.continue_final_message |= leaves_ending_open(body, conversation)
    config = body.child("output_config")
    owner, key = (body, "output_format")
    if config.json.get("format") is not None:
        owner, key = config, "format"
    conversation.response_format = _format(owner, key)
    effort = config.one_of("effort", EFFORTS)
    if (effort := history.effort or effort) and conversation.thinking is False:
        why = "effort has no effect while thinking is disabled"
        warnings.append(Notice("effort_ignored", why, "output_config.effort"))
    elif effort:
        conversation.reasoning_effort = effort
    if rules.match_vllm:  # It knows only efforts, so enabling thinking changes nothing.
        between = (
            isinstance(asked := json.get("thinking"), dict) and asked["type"] == "between_tools"
        )
        if between or conversation.thinking is False:
            conversation.reasoning_effort = rules.vllm_habits.least_effort
        conversation.thinking = None
    if body.child("context_management").json.get("edits"):
        warnings.append(NO_CONTEXT_MANAGEMENT)
    sampling = {"max_tokens": body.integer("max_tokens", 1)}
    if body.flag("logprobs"):
        sampling["logprobs"] = 0
    call = read_call(body, [conversation], rules, sampling, warnings, stop_key="stop_sequences")
    if "logprobs" in sampling:  # This API has a place for them only beside the IDs.
        call.reply = call.reply._replace(return_token_ids=True)
    if choice.flag("disable_parallel_tool_use"):
        call.reply = call.reply._replace(parallel_tool_calls=False)
    fields = (
        ("response_format.json_schema", owner.param(key)),
        ("response_format", owner.param(key)),
        ("reasoning_effort", "output_config.effort" if effort else "reasoning_effort"),
    )
    call.sources = Sources(history.paths, [*tools], "input_schema", fields)
    return call


def is_anthropic(body: Json) -> bool:
    """Whether a body that names no API has something that only this one has."""

    def objects(value: Any) -> list[Json]:
        return [item for item in value if type(item) is dict] if type(value) is list else []

    parts = (part for m in objects(body.get("messages")) for part in objects(m.get("content")))
    return "messages" in body and (
        body.get("system") is not None
        or any("input_schema" in tool for tool in objects(body.get("tools")))
        or any(part.get("type") in ("tool_use", "tool_result") for part in parts)
    )


class _History(History):
    def __init__(self) -> None:
        super().__init__()
        self.effort: str | None = None  # The last that a system message set.
        self.tool_changes: list[Fields] = []
        self.named_tools: dict[str, None] = {}  # In order. Naming a deferred tool loads it.
        self.notices = Notices()

    def after(self, items: list[Any]) -> Self:
        """A copy that has also read the body's messages."""
        if set(map(type, items)) != {dict}:
            Fields({"messages": items}).children("messages")
        users = (i for i in reversed(range(len(items))) if items[i].get("role") == "user")
        last_user = next(users, 0)

        def read(start: int, stop: int, before: Self) -> tuple[list[None], Self]:
            history = before.copy()
            for i in range(start, stop):
                history.add(Fields(items[i], f"messages[{i}]"), superseded=i < last_user)
            return [], history

        # What a message means may depend on whether a user speaks after it.
        settled = turns.fold("messages", items[:last_user], vars(self), self, read)[1]
        return read(last_user, len(items), settled)[1]

    def add_system(self, owner: Fields, key: str) -> None:
        parts = []
        for part in self._parts(owner, key):
            if self._is_billing(part, owner.param(key)):
                part = str(part).partition("\n")[2]
            if part:
                parts.append(part)
        if parts:
            self.append(Message("system", collapse(parts)), owner.path or key)

    def _is_billing(self, part: Part, param: str) -> bool:
        if found := isinstance(part, str) and part.startswith(_BILLING):
            self.notices.add("billing_header_dropped", f"the {_BILLING} line was left out", param)
        return found

    def add(self, message: Fields, *, superseded: bool) -> None:
        """`superseded`: a user message follows."""
        role, content = message.json.get("role"), message.json.get("content")
        if role == "system":
            self._add_directive(message, superseded)
        elif role not in ("user", "assistant"):
            refuse(message.param("role"), "must be 'user', 'assistant' or 'system'")
        elif isinstance(content, str):
            self.append(Message(role, content), message.path)
        elif isinstance(content, list):
            self._add_blocks(role, message)
        else:
            wrong_type(message.param("content"), "a string or an array of blocks", content)

    def close(self) -> None:
        """No more messages follow."""

    def _add_directive(self, message: Fields, superseded: bool) -> None:
        effort = message.child("output_config").one_of("effort", EFFORTS)
        if effort:
            self.effort = effort
        if effort and message.json.get("content") is None:
            return
        expires = message.one_of("clear_at", ("next_user_message", "never")) == "next_user_message"
        if expires and superseded:
            self._parts(message, "content")  # Its text goes, and its tool changes stay.
        else:
            self.add_system(message, "content")

    def _add_blocks(self, role: str, message: Fields) -> None:
        parts: list[Part] = []
        calls, thoughts, has_results = [], [], False
        for block in message.children("content"):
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
                self._add_result(self._result(block), block.path)
                has_results = True
            else:
                parts += self._block(block, kind)
        if parts or not has_results:
            turn = Message(
                role, collapse(parts), tuple(calls), "".join(thoughts) if thoughts else None
            )
            self._add_turn(turn, message.path)

    def _add_turn(self, turn: Message, path: str) -> None:
        content = turn.content or (None if turn.tool_calls else "")
        self.append(turn._replace(content=content, reasoning=turn.reasoning or None), path)

    def _add_result(self, result: Message, path: str) -> None:
        self.append(result, path)

    def _result(self, block: Fields) -> Message:
        parts = [] if block.json.get("content") is None else self._parts(block, "content")
        if block.flag("is_error"):
            parts = self._as_failure(parts)
        return Message("tool", collapse(parts) or "", tool_call_id=block.name("tool_use_id"))

    def _as_failure(self, parts: list[Part]) -> list[Part]:
        """No template has a place for the flag, so only the text can tell the model."""
        first = parts[0] if parts and isinstance(parts[0], str) else None
        if first and _SAYS_ERROR.match(first):
            return parts
        self.notices.add("is_error_as_text", "a failed tool result was made to start with 'Error'")
        label = f"Error: {first}" if first else "Error"
        return [label, *(parts if first is None else parts[1:])]

    def _parts(self, owner: Fields, key: str) -> list[Part]:
        value = owner.json.get(key)
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list):
            wrong_type(owner.param(key), "a string or an array of blocks", value)
        return [p for b in owner.children(key) for p in self._block(b, b.required("type", str))]

    def _block(self, block: Fields, kind: str) -> list[Part]:
        if kind == "text":
            text = block.required("text", str)
            return [text] if text else []
        if kind == "image":
            return [_image(block)]
        if kind == "tool_reference":
            self.named_tools[name := block.name("tool_name")] = None
            return [name]
        if kind == "search_result":
            return [*_labels(block, "title", "source"), *self._parts(block, "content")]
        if kind == "document":
            source = block.child("source")
            key = {"text": "data", "content": "content"}.get(source.required("type", str))
            if key is None:
                return [Media("file", block.path)]
            return [*_labels(block, "title", "context"), *self._parts(source, key)]
        if kind == "compaction" and block.json.get("content"):
            return [block.required("content", str)]
        if kind in TOOL_CHANGES:
            self.tool_changes.append(block)
        else:
            self.skipped.append(kind)
        return []


class _VllmHistory(_History):
    """As vLLM turns these messages into a chat."""

    def __init__(self, habits: VllmHabits) -> None:
        super().__init__()
        self._habits = habits
        self._hoisted: list[tuple[str, str]] = []  # Text and path.

    def add_system(self, owner: Fields, key: str) -> None:
        param = owner.param(key)
        if key == "system" and isinstance(text := owner.json[key], str):
            text = text.partition("\n")[2] if self._is_billing(text, param) else text
        else:
            parts = [part for part in self._parts(owner, key) if not self._is_billing(part, param)]
            text = "".join(part for part in parts if isinstance(part, str))
            self.skipped += [part.kind for part in parts if not isinstance(part, str)]
        if not text:
            return
        if not self._habits.hoists_system:
            self.append(Message("system", text), owner.path or key)
            return
        if self._hoisted or self.messages:
            self.notices.add("system_merged", "all system text was joined at the top", owner.path)
        self._hoisted.append((text, owner.path or key))

    def close(self) -> None:
        if self._hoisted:
            texts, paths = zip(*self._hoisted, strict=True)
            self.messages.insert(0, Message("system", "".join(texts)))
            self.paths.insert(0, paths[0])

    def _add_directive(self, message: Fields, superseded: bool) -> None:
        effort = message.child("output_config").one_of("effort", EFFORTS)
        if not effort or message.json.get("content") is not None:
            self.add_system(message, "content")

    def _add_turn(self, turn: Message, path: str) -> None:
        if turn.content or turn.role != "user":
            self.append(turn, path)

    def _add_result(self, result: Message, path: str) -> None:
        """Its images get a user's turn right after it, whatever the template can show."""
        parts = result.content if isinstance(result.content, tuple) else ()
        images = tuple(part for part in parts if not isinstance(part, str))
        if not (images and self._habits.sees_images):
            self.append(result, path)
            return
        texts = [part for part in parts if isinstance(part, str)]
        self.append(result._replace(content=collapse(texts) or ""), path)
        self.append(Message("user", images), path)

    def _result(self, block: Fields) -> Message:
        if block.flag("is_error"):
            self.notices.add("is_error_ignored", "a failed tool result is shown like any other")
        content = block.json.get("content")
        if content is not None and not isinstance(content, str):
            texts, others = [], list[Part]()
            for item in block.children("content"):
                if (kind := item.required("type", str)) == "text":
                    texts.append(item.required("text", str))
                elif kind == "tool_reference":
                    others.append(ToolReference(item.name("tool_name")))
                else:
                    others += self._block(item, kind)
            content = collapse([*others, *filter(None, ["\n".join(texts)])])
        return Message("tool", content or "", tool_call_id=block.name("tool_use_id"))

    def _block(self, block: Fields, kind: str) -> list[Part]:
        if kind in ("text", "image", *TOOL_CHANGES):
            return super()._block(block, kind)
        self.skipped.append(kind)
        return []


def _image(block: Fields) -> Part:
    source = block.json.get("source")
    if type(source) is not dict:
        return Media("image", block.path)
    if type(data := source.get("data")) is str:
        return InlineImage(data, block.path)
    return read_media(Fields(source, block.path), "image")


def _labels(block: Fields, *keys: str) -> list[str]:
    return [text for key in keys if (text := block.optional(key, str))]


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
