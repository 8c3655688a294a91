"""The markup that DeepSeek V3.2 and V4 share. The models were trained on these exact strings."""

from collections.abc import Sequence
from typing import cast

from render_serve.protocol.conversation import (
    Conversation,
    Json,
    Message,
    Notice,
    Notices,
    ToolCall,
)
from render_serve.render.adapt.tool_calls import fit_arguments, to_json
from render_serve.render.adapt.traits import TemplateTraits
from render_serve.render.formats.building import REASONING_DROPPED, text_parts

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
THINK, END_THINK = "<think>", "</think>"
TOOL_ROLES = ("system", "developer")  # Their messages may bring tools.
_AS_OBJECT = TemplateTraits(arguments="object", verbatim_arguments=False)


def text_of(message: Message) -> str:
    return "\n".join(filter(None, text_parts(message)))


def message_tools(message: Message) -> Sequence[Json]:
    tools = (message.extra or {}).get("tools")
    return [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else ()


def tool_lines(tools: Sequence[Json]) -> str:
    return "\n".join(to_json(tool.get("function", tool)) for tool in tools)


def example_block(section: str, placeholder: str) -> str:
    """The sample of a call that both models' tool instructions show."""
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="${placeholder}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE'
        "</｜DSML｜parameter>\n...\n</｜DSML｜invoke>\n"
        f'<｜DSML｜invoke name="${placeholder}2">\n...\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


def last_question(messages: Sequence[Message]) -> int:
    """The index of the last user or developer message, or -1."""
    asking = (i for i, message in enumerate(messages) if message.role in ("user", "developer"))
    return max(asking, default=-1)


def assistant_turn(
    conversation: Conversation,
    message: Message,
    section: str,
    with_reasoning: bool,
    is_last: bool,
    notices: list[Notice],
) -> str:
    """What follows the `<think>` or `</think>` that ends the turn before."""
    reasoning, text = message.reasoning or "", text_of(message)
    unfinished = is_last and conversation.continue_final_message
    if with_reasoning:
        text = reasoning if unfinished and not text else reasoning + END_THINK + text
    elif reasoning:
        notices.append(REASONING_DROPPED)
    if message.tool_calls:
        calls = "\n".join(_invoke(call, notices) for call in message.tool_calls)
        text += f"\n\n<｜DSML｜{section}>\n{calls}\n</｜DSML｜{section}>"
    return text if unfinished else text + EOS


def _invoke(call: ToolCall, notices: list[Notice]) -> str:
    parameters = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{to_json(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else to_json(value)}</｜DSML｜parameter>"
        for key, value in _arguments(call, notices).items()
    )
    return f'<｜DSML｜invoke name="{call.name}">\n{parameters}\n</｜DSML｜invoke>'


def _arguments(call: ToolCall, notices: list[Notice]) -> Json:
    notes = Notices()
    arguments = fit_arguments(call, _AS_OBJECT, notes)
    notices += notes.values()
    return cast(Json, arguments)
