"""Kimi-K3's rules for tools, template kwargs and usage. A chat template writes the prompt."""

import dataclasses
import re

from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.errors import RenderError, refuse
from render_serve.render.formats.extension import Extension

_TOOL_NAME = re.compile(r"(?!\d).{1,256}")
_EFFORTS = ("low", "high", "max")


class KimiK3(Extension):
    name = "kimi_k3"
    version = 2
    model_types = ("kimi_k3",)
    uncounted_tokens = 3
    efforts = ("none", *_EFFORTS)

    def edit(self, conversation: Conversation) -> Conversation:
        _check_message_tools(conversation)
        kwargs = _derived_kwargs(conversation) | dict(conversation.chat_template_kwargs)
        if kwargs.get("thinking_effort") not in (None, *_EFFORTS):
            message = f"Kimi-K3's reasoning effort must be none, {', '.join(_EFFORTS)}"
            raise RenderError(message, param="reasoning_effort")
        return dataclasses.replace(conversation, chat_template_kwargs=kwargs, reasoning_effort=None)

    def serialize_tool(self, tool: Json) -> Json:
        kept = _without_nulls(tool)
        if isinstance(kept.get("function"), dict):
            kept["function"] = _without_nulls(kept["function"])
        return kept


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _derived_kwargs(conversation: Conversation) -> Json:
    effort, mode = conversation.reasoning_effort, conversation.tool_choice.mode
    response_format = conversation.response_format or {}
    wrapper = response_format.get("json_schema")
    return _without_nulls(
        {
            "thinking": conversation.thinking,
            "thinking_effort": None if effort == "none" else effort,
            "tool_choice": mode if mode in ("required", "none") else None,
            "response_format": response_format.get("type"),
            "response_schema": wrapper.get("schema") if isinstance(wrapper, dict) else None,
        }
    )


def _check_message_tools(conversation: Conversation) -> None:
    """Tools may join in mid-conversation, on a system message that holds nothing else."""
    names = set(map(_name, conversation.tools))
    for index, message in enumerate(conversation.messages):
        tools = (message.extra or {}).get("tools")
        if not tools:
            continue
        param = f"messages[{index}].tools"
        if message.role != "system" or message.content or not isinstance(tools, list):
            refuse(param, "must be a list, on an empty system message")
        for name in map(_name, tools):
            if not _TOOL_NAME.fullmatch(name) or name in names:
                rule = "be unique, have 1 to 256 characters and not start with a digit"
                raise RenderError(f"each name in {param} must {rule}", param=param)
            names.add(name)


def _name(tool: object) -> str:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""
