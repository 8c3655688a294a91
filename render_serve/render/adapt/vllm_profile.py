"""`--match vllm`: gives a template what vLLM's Python server would give it, losses included."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import nodes

from render_serve.protocol.conversation import Conversation, Json, Message, Notices, ToolCall
from render_serve.render import turns
from render_serve.render.adapt.images import is_image
from render_serve.render.adapt.stretches import by_stretch
from render_serve.render.adapt.tool_calls import parse_object, parsed_size
from render_serve.render.adapt.traits import paragraphs, texts_of
from render_serve.render.templates.template import ChatTemplate

# Part of the fingerprint under `--match vllm`. Raise it when that alone changes a prompt's IDs.
VLLM_RULES_VERSION = 2
_BILLING_HEADER = "x-anthropic-billing-header"


class ToolReference(str):
    """The name of a tool that a search found. A template that takes parts gets it as its own."""


class ResponsesCall(ToolCall):
    """vLLM puts the name of such a call before its arguments, and in other APIs after them."""

    __slots__ = ()


class VllmProfile:
    def __init__(self, template: ChatTemplate) -> None:
        self._parts = loops_over_content(template.tree)
        self._developer = names_developer(template)

    def fit(self, conversation: Conversation, notes: Notices) -> Json:
        messages = _as_dicts(conversation.messages, self, notes)
        if not self._developer and any(m["role"] == "developer" for m in messages):
            notes.add("developer_as_system", "Developer turns became part of the system turn.")
            messages = _one_system_turn(messages)
        return {"messages": messages, "tools": [vllm_tool(t) for t in conversation.tools] or None}

    def as_dict(self, message: Message, notes: Notices) -> Json:
        role, extra = message.role, message.extra or {}
        texts = list(texts_of(message))
        if role == "system":
            texts = list(_without_billing(texts))
        item: Json = {"role": role}
        if any(map(is_image, texts)):
            item["content"] = [_part(text) for text in texts]
        elif not self._parts:
            item["content"] = "\n".join(filter(None, texts))
        elif role == "tool" and ToolReference not in map(type, texts):
            item["content"] = "\n".join(texts)
        else:
            item["content"] = [_part(text) for text in texts]
        if role == "assistant":
            if message.tool_calls:
                item["tool_calls"] = [_call(call, notes) for call in message.tool_calls]
            if message.reasoning is not None:
                item["reasoning"] = item["reasoning_content"] = message.reasoning
                item = {"thinking": message.reasoning, **item}  # transformers adds this one.
        elif role == "tool" and message.tool_call_id is not None:
            item["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            item["name"] = message.name
        if isinstance(extra.get("task"), str):
            item["task"] = extra["task"]
        if role == "developer":
            item["tools"] = extra.get("tools")
        return item


@by_stretch
def _as_dicts(messages: Sequence[Message], profile: VllmProfile, notes: Notices) -> list[Json]:
    return [profile.as_dict(message, notes) for message in messages]


def names_developer(template: ChatTemplate) -> bool:
    """vLLM's test for a template that has the role. A comment will do."""
    return any(word in template.source for word in ('"developer"', "'developer'"))


def vllm_settings(request: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """In place of `settings.resolve`: no aliases, and null or "auto" means not set."""
    own = request.chat_template_kwargs
    kwargs = {**defaults, **{k: v for k, v in own.items() if v not in (None, "auto")}}
    if request.reasoning_effort and "enable_thinking" not in own:
        kwargs["enable_thinking"] = request.reasoning_effort != "none"
    for name in ("add_generation_prompt", "continue_final_message", "messages"):
        kwargs.pop(name, None)
    if request.reasoning_effort:
        kwargs["reasoning_effort"] = request.reasoning_effort
    if request.documents is not None:
        kwargs.pop("documents", None)
    template = kwargs.pop("chat_template", None)
    return replace(
        request,
        chat_template=request.chat_template or (None if template is None else str(template)),
        chat_template_kwargs=kwargs,
    )


def _part(text: str) -> Json:
    if is_image(text):
        return {"type": "image"}
    if isinstance(text, ToolReference):
        return {"type": "tool_reference", "name": str(text)}
    return {"type": "text", "text": text}


def _without_billing(texts: list[str]) -> Iterator[str]:
    for text in texts:
        if not text.startswith(_BILLING_HEADER):
            yield text
        elif rest := text.partition("\n")[2]:
            yield rest


def _call(call: ToolCall, notes: Notices) -> Json:
    arguments = parse_object(call.arguments)
    if isinstance(call.arguments, str):
        turns.hold(parsed_size(call.arguments))
    if arguments is None and call.arguments:
        notes.add(
            "arguments_not_object",
            f"The arguments of {call.name} are not a JSON object. They were dropped, as vLLM does.",
        )
    function = {"arguments": arguments or {}, "name": call.name}
    if isinstance(call, ResponsesCall):
        function = {"name": call.name, **function}
    return {"id": call.id, "function": function, "type": "function"}


def vllm_tool(tool: Json) -> Json:
    sent = tool.get("function")
    if not isinstance(sent, dict):
        return tool
    function = {key: sent.get(key) for key in ("name", "description", "parameters")}
    function |= {key: sent[key] for key in ("strict", "defer_loading") if sent.get(key) is not None}
    if (deferred := tool.get("defer_loading")) is None:
        return {"type": "function", "function": function}
    function.setdefault("defer_loading", deferred)
    return {"type": "function", "function": function, "defer_loading": deferred}


def _one_system_turn(messages: list[Json]) -> list[Json]:
    instructions = [m for m in messages if m["role"] in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        first = {key: value for key, value in messages[0].items() if key != "tools"}
        return [{**first, "role": "system"}, *messages[1:]]
    texts = (
        content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)
        for content in (m["content"] for m in instructions)
    )
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    return [{"role": "system", "content": paragraphs(*texts)}, *others]


def _path(node: nodes.Node | None) -> str | None:
    """`a.b` for an expression such as `a['b'][1:] | list`; None for anything else."""
    match node:
        case nodes.Name(name=name):
            return str(name)
        case nodes.NSRef(name=name, attr=attr):
            return f"{name}.{attr}"
        case nodes.Filter(node=inner) | nodes.Test(node=inner):
            return _path(inner)
        case nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _path(inner)
        case (
            nodes.Getattr(node=inner, attr=key)
            | nodes.Getitem(node=inner, arg=nodes.Const(value=key))
        ):
            base = _path(inner)
            return base and f"{base}.{key}"
    return None


def loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's test for a template that wants parts. It reads the syntax and renders nothing."""
    bindings = []
    for assign in tree.find_all(nodes.Assign):
        target, value = _path(assign.target), assign.node
        bindings.append((target, _path(value)))
        if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            bindings += [(f"{target}.{kw.key}", _path(kw.value)) for kw in value.kwargs]
    lists: set[str | None] = {"messages"}
    while more := {name for name, source in bindings if name and source in lists} - lists:
        lists |= more
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_path(loop.target)}.content" for loop in loops if _path(loop.iter) in lists}
    aliases = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        fed = set(_fed_with(macro, tree, contents))
        aliases |= {id(loop): fed for loop in macro.find_all(nodes.For)}
    return any(
        _path(loop.iter) in contents
        or (isinstance(loop.iter, nodes.Name) and loop.iter.name in aliases[id(loop)])
        for loop in loops
    )


def _fed_with(macro: nodes.Macro, tree: nodes.Template, contents: set[str]) -> Iterator[str]:
    """The parameters of `macro` to which some call passes a message's content."""
    for call in tree.find_all(nodes.Call):
        if _path(call.node) == macro.name:
            passed = [*zip((arg.name for arg in macro.args), call.args, strict=False)]
            passed += [(kw.key, kw.value) for kw in call.kwargs]
            yield from (name for name, value in passed if _path(value) in contents)
