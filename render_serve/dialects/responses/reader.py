"""Reads OpenAI Responses requests. Nothing is stored, so each one holds its whole history."""

from collections.abc import Collection, Sequence
from typing import Any, Self, TypeVar

from render_serve.dialects.chat.reader import (
    CHAT_ONLY,
    CHOICE_MODES,
    read_media,
    read_parts,
    unread_by_vllm,
)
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
from render_serve.dialects.responses.tools import (
    CUSTOM_ARGUMENT,
    SEARCH_CALL,
    SEARCH_OUTPUT,
    SEARCH_TOOL,
    TOOLS_ITEM,
    flat_name,
    flatten_tools,
    found_names,
)
from render_serve.dialects.sampling import MAX_LOGPROBS
from render_serve.protocol.call import Call, Sources
from render_serve.protocol.conversation import (
    Json,
    Message,
    Notice,
    Part,
    ToolCall,
    ToolChoice,
    Truncation,
)
from render_serve.protocol.errors import refuse
from render_serve.render import turns
from render_serve.render.adapt.tool_calls import to_json
from render_serve.render.adapt.vllm_profile import ResponsesCall, ToolReference

T = TypeVar("T")

_STATELESS = "this server stores nothing, so send the whole history in input"


def read_responses(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    body = Fields(json)
    stateful = ("previous_response_id", "previous_input_messages", "conversation", "prompt")
    body.unsupported(*stateful, "background", why=_STATELESS)
    body.integer("n", 1, 1)
    flat = flatten_tools(body, rules.match_vllm)
    known = flat.origins if rules.vllm_habits.shows_references else ()
    history = _read_history(body, rules, _VllmHistory(known) if rules.match_vllm else _History())
    check_count("tools", len(flat.tools), rules.max_tools, "--max-tools")
    warnings = [
        *skipped("items_skipped", "input items of type", history.skipped, "input"),
        *skipped("tools_skipped", "tools of type", flat.skipped, "tools"),
        *skipped("tool_grammar_ignored", "the check of the grammar of", flat.unenforced, "tools"),
        *flat.warnings,
    ]
    if json.get("context_management"):
        warnings.append(NO_CONTEXT_MANAGEMENT)
    if body.flag("store"):
        warnings.append(Notice("not_stored", f"store has no effect: {_STATELESS}", "store"))
    if rules.match_vllm:
        body = unread_by_vllm(body, (*CHAT_ONLY, "thinking", "enable_thinking"), warnings)
    conversation = read_conversation(body, rules, history.messages, flat.tools, _choice(body))
    # vLLM adds them for this API alone, so a template that writes BOS gets two.
    conversation.add_special_tokens |= rules.match_vllm
    conversation.continue_final_message |= history.unfinished
    if history.ends_in_thought and not rules.match_vllm:
        conversation.continue_final_message |= leaves_ending_open(body, conversation)
    conversation.response_format = _format(body.child("text").child("format"))
    if effort := body.child("reasoning").one_of("effort", EFFORTS):
        conversation.reasoning_effort = effort
    truncates = body.one_of("truncation", ("auto", "disabled")) == "auto"
    logprobs = body.integer("top_logprobs", 0, MAX_LOGPROBS) or None
    include = body.optional("include", list) or []
    if not all(isinstance(item, str) for item in include):
        refuse("include", "must be an array of strings")
    if "message.output_text.logprobs" in include:
        logprobs = logprobs or 0
    sampling = {"max_tokens": body.integer("max_output_tokens", 1), "logprobs": logprobs}
    call = read_call(body, [conversation], rules, sampling, warnings)
    call.max_tokens_param = "max_output_tokens"
    if truncates and conversation.truncation is None and call.prefix is None:
        if rules.match_vllm:
            conversation.truncation = Truncation(-1, "left")
        else:
            call.trims_history = True
    fields = (
        ("messages", "input"),
        ("response_format.json_schema", "text.format"),
        ("response_format", "text.format"),
        ("reasoning_effort", "reasoning.effort" if effort else "reasoning_effort"),
    )
    call.sources = Sources(history.paths, flat.paths, "parameters", fields)
    return call


class _History(History):
    """A turn of the assistant arrives as several items: reasoning, then text, then calls."""

    def __init__(self) -> None:
        super().__init__()
        self.unfinished = False  # The last item is an answer that a limit cut short.
        self._reasoning: list[str] = []
        self._content: str | tuple[Part, ...] | None = None
        self._later: list[Part] = []  # More content, from items after the calls.
        self._calls: list[ToolCall] = []
        self._turn_path = ""  # Of the first item of the assistant's open turn.

    def after(self, body: Fields, items: list[Any]) -> Self:
        """A copy that has also read the body's items."""
        if set(map(type, items)) != {dict}:
            body.children("input")

        def read(start: int, stop: int, before: Self) -> tuple[list[None], Self]:
            history = before.copy()
            for i in range(start, stop):
                history.add(Fields(items[i], f"input[{i}]"))
            return [], history

        history = turns.fold("input", items, vars(self), self, read)[1].copy()
        history.end_turn()
        return history

    def add(self, item: Fields) -> None:
        kind = item.optional("type", str) or "message"
        self.unfinished = False
        if kind == "message":
            self._add_message(item)
        elif kind == "function_call":
            arguments = item.json.get("arguments")
            self._calls.append(ToolCall(item.name("call_id"), flat_name(item), arguments))
        elif kind == "custom_tool_call":
            arguments = {CUSTOM_ARGUMENT: item.required("input", str)}
            self._calls.append(ToolCall(item.name("call_id"), flat_name(item), arguments))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self.end_turn()
            content = _content(item, "output")
            self.append(Message("tool", content, tool_call_id=item.name("call_id")), item.path)
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "item_reference":
            refuse(item.param("type"), f"cannot be 'item_reference': {_STATELESS}")
        elif kind != TOOLS_ITEM:
            self._add_other(item, kind)
        if not self._turn_path and (self._reasoning or self._calls or self._content is not None):
            self._turn_path = item.path

    def end_turn(self) -> None:
        if self._turn_path:
            reasoning = self._joined_reasoning()
            if self._later and self._content is not None:
                self._content, self._later = (*_as_parts(self._content), *self._later), []
            turn = Message("assistant", self._content, tuple(self._calls), reasoning)
            self.append(turn, self._turn_path)
            self._reasoning, self._content, self._calls, self._turn_path = [], None, [], ""

    @property
    def ends_in_thought(self) -> bool:
        """Whether the last turn holds reasoning that led to nothing yet."""
        return any(m.reasoning and not (m.content or m.tool_calls) for m in self.messages[-1:])

    def _joined_reasoning(self) -> str | None:
        return "\n".join(self._reasoning) or None

    def _add_other(self, item: Fields, kind: str) -> None:
        if kind == SEARCH_CALL and self._shows_search(item):
            call_id = item.optional("call_id", str) or item.optional("id", str)
            self._calls.append(ToolCall(call_id, SEARCH_TOOL, item.json.get("arguments")))
        elif kind == SEARCH_OUTPUT and self._shows_search(item):
            self.end_turn()
            call_id = item.optional("call_id", str)
            self.append(Message("tool", self._found(item), tool_call_id=call_id), item.path)
        elif kind == "agent_message":
            self.end_turn()
            self.append(Message("user", _from_agent(item)), item.path)
        else:
            self.skipped.append(kind)

    def _shows_search(self, item: Fields) -> bool:
        """The model would copy a search that OpenAI's servers ran, and nobody would answer."""
        return item.json.get("execution") != "server"

    def _found(self, item: Fields) -> str | tuple[str, ...]:
        """Their definitions join the other tools."""
        names = ", ".join(found_names(item))
        return f"These tools can now be called: {names}" if names else "No tools were found."

    def _add_message(self, item: Fields) -> None:
        role = item.name("role")
        if role not in ("user", "assistant", "system", "developer"):
            refuse(item.param("role"), "must be 'user', 'assistant', 'system' or 'developer'")
        content = _content(item, "content")
        cut = item.json.get("status") in ("in_progress", "incomplete")
        self.unfinished = role == "assistant" and cut and not self._calls
        if role != "assistant":
            self.end_turn()
            self.append(Message(role, content), item.path)
        else:
            self._add_answer(content)

    def _add_answer(self, content: str | tuple[Part, ...]) -> None:
        if self._content is None:
            self._content = content
        elif self._calls:  # A new turn here would part the calls from their results.
            self._later += _as_parts(content)
        else:
            self.end_turn()
            self._content = content

    def _add_reasoning(self, item: Fields) -> None:
        parts = self._reasoning_parts(item)
        if parts and self._content is not None and not self._calls:
            self.end_turn()
        self._reasoning += parts

    def _reasoning_parts(self, item: Fields) -> list[str]:
        parts = item.children("content") or item.children("summary")
        if not parts and item.json.get("encrypted_content"):
            self.skipped.append("encrypted reasoning")
        return [part.required("text", str) for part in parts]


class _VllmHistory(_History):
    """vLLM fills a turn's one place for text and its one for reasoning, and then starts another."""

    def __init__(self, known_tools: Collection[str]) -> None:
        """`known_tools` are those that the template can write out from their names."""
        super().__init__()
        self._known_tools = known_tools

    def end_turn(self) -> None:
        self._calls = [ResponsesCall(*call) for call in self._calls]
        super().end_turn()

    def _add_answer(self, content: str | tuple[Part, ...]) -> None:
        if self._content is not None:
            self.end_turn()
        self._content = collapse(self._first(_as_parts(content))) or ""

    def _add_reasoning(self, item: Fields) -> None:
        if self._reasoning:
            self.end_turn()
        self._reasoning = [*self._first(self._reasoning_parts(item))] or [""]

    def _joined_reasoning(self) -> str | None:
        return next(iter(self._reasoning), None)

    def _first(self, parts: Sequence[T]) -> Sequence[T]:
        if len(parts) > 1:
            self.skipped.append("assistant parts after the first")
        return parts[:1]

    def _shows_search(self, item: Fields) -> bool:
        return True

    def _found(self, item: Fields) -> str | tuple[str, ...]:
        functions = [tool["function"] for tool in flatten_tools(item, match_vllm=True).tools]
        if functions and all(function["name"] in self._known_tools for function in functions):
            return tuple(ToolReference(function["name"]) for function in functions)
        shown = ("name", "parameters", "type", "description")
        typed = (function | {"type": "function"} for function in functions)
        return "\n".join(to_json({k: found[k] for k in shown if k in found}) for found in typed)


def _from_agent(item: Fields) -> str | tuple[Part, ...]:
    """For models other than OpenAI's, clients put plain text where it would be encrypted."""
    texts, images = [], []
    for part in item.children("content"):
        if (kind := part.required("type", str)) == "input_image":
            images.append(read_media(part, kind))
        else:
            texts.append(part.required(kind if kind == "encrypted_content" else "text", str))
    return collapse(["".join(texts), *images]) or ""


def _read_history(body: Fields, rules: Rules, history: _History) -> _History:
    if instructions := body.optional("instructions", str):
        history.append(Message("system", instructions), "instructions")
    items = body.json.get("input")
    if isinstance(items, str):
        history.append(Message("user", items), "input")
    elif isinstance(items, list):
        check_count("input", len(items), rules.max_messages, "--max-messages")
        history = history.after(body, items)
    elif items is not None or not instructions:
        wrong_type("input", "a string or an array of items", items)
    if not history.messages:
        refuse("input", "holds nothing that can be rendered")
    return history


def _as_parts(content: str | tuple[Part, ...]) -> tuple[Part, ...]:
    return (content,) if isinstance(content, str) else content


def _content(item: Fields, key: str) -> str | tuple[Part, ...]:
    value = item.json.get(key)
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        wrong_type(item.param(key), "a string or an array of parts", value)
    parts, thoughts = read_parts(value, item.param(key))
    if thoughts:
        refuse(item.param(key), "cannot hold thinking parts: send a reasoning item")
    return collapse(parts) or ""


def _choice(body: Fields) -> ToolChoice:
    if not isinstance(body.json.get("tool_choice"), dict):
        return ToolChoice(body.one_of("tool_choice", CHOICE_MODES) or "auto")
    choice = body.child("tool_choice")
    choice.one_of("type", ("function", "custom"))
    return ToolChoice("named", flat_name(choice))


def _format(fields: Fields) -> Json | None:
    kind = fields.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        fields.required("schema", dict)
        schema = {key: value for key, value in fields.json.items() if key != "type"}
        return {"type": kind, "json_schema": schema}
    return {"type": kind} if kind == "json_object" else None
