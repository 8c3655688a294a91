"""DeepSeek V3.2 and V4, which ship no chat template. They were trained on these exact strings."""

import datetime
from collections.abc import Sequence
from itertools import groupby
from typing import cast

from render_serve.protocol.conversation import (
    Conversation,
    Json,
    Message,
    Notice,
    Notices,
    ToolCall,
)
from render_serve.render.adapt.prefill import continues_reasoning
from render_serve.render.adapt.tool_calls import fit_arguments, to_json
from render_serve.render.adapt.traits import TemplateTraits, texts_of
from render_serve.render.formats.checks import REASONING_DROPPED, check, message_tools
from render_serve.render.formats.extension import Draft, Extension

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
THINK, END_THINK = "<think>", "</think>"
_TOOL_ROLES = ("system", "developer")  # Their messages may bring tools.
_AS_OBJECT = TemplateTraits(arguments="object", verbatim_arguments=False)


def _text_of(message: Message) -> str:
    return "\n".join(filter(None, texts_of(message)))


def _tool_lines(tools: Sequence[Json]) -> str:
    return "\n".join(to_json(tool.get("function", tool)) for tool in tools)


def _example_block(section: str, placeholder: str) -> str:
    """The sample of a call that both models' tool instructions show."""
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="${placeholder}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE'
        "</｜DSML｜parameter>\n...\n</｜DSML｜invoke>\n"
        f'<｜DSML｜invoke name="${placeholder}2">\n...\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


def _last_question(messages: Sequence[Message]) -> int:
    """The index of the last user or developer message, or -1."""
    asking = (i for i, message in enumerate(messages) if message.role in ("user", "developer"))
    return max(asking, default=-1)


def _assistant_turn(
    conversation: Conversation,
    message: Message,
    section: str,
    with_reasoning: bool,
    is_last: bool,
    notes: Notices,
) -> str:
    """What follows the `<think>` or `</think>` that ends the turn before."""
    reasoning, text = message.reasoning or "", _text_of(message)
    unfinished = is_last and conversation.continue_final_message
    if with_reasoning:
        text = reasoning if unfinished and not text else reasoning + END_THINK + text
    elif reasoning:
        notes.add(*REASONING_DROPPED)
    if message.tool_calls:
        calls = "\n".join(_invoke(call, notes) for call in message.tool_calls)
        text += f"\n\n<｜DSML｜{section}>\n{calls}\n</｜DSML｜{section}>"
    return text if unfinished else text + EOS


def _invoke(call: ToolCall, notes: Notices) -> str:
    parameters = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{to_json(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else to_json(value)}</｜DSML｜parameter>"
        for key, value in cast(Json, fit_arguments(call, _AS_OBJECT, notes)).items()
    )
    return f'<｜DSML｜invoke name="{call.name}">\n{parameters}\n</｜DSML｜invoke>'


_V32_ROLES = ("system", "developer", "user", "assistant", "tool")
_V32_SECTION = "function_calls"
_V32_TOOLS_INTRO = (
    "\n\n## Tools\nYou have access to a set of tools you can use to answer the user's question.\n"
    'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as '
    "part of your reply to the user:\n"
    f"{_example_block(_V32_SECTION, 'FUNCTION_NAME')}\n"
    "String and scalar parameters should be specified as is without any escaping or quotes, while "
    'lists and objects should use JSON format. The "string" attribute should be set to "true" for '
    'string type parameters and "false" for other types (numbers, booleans, arrays, objects).\n'
    "If the thinking_mode is enabled, then after function results you should strongly consider "
    "outputting a thinking block. Here is an example:\n"
    "<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n"
    "<function_results>\n...\n</function_results>\n<think>...thinking about results</think>\n"
    "Here are the functions available in JSONSchema format:\n"
)
_OUT_OF_ORDER = Notice(
    "tool_results_out_of_order",
    "This format pairs results with calls by position, and the results are in another order.",
)


class DeepSeekV32(Extension):
    name = "deepseek_v32"
    version = 2
    model_types = ("deepseek_v32",)
    builds_prompt = True
    control_tokens = (BOS, EOS, USER, ASSISTANT, "｜DSML｜")

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notes = check(conversation, "DeepSeek V3.2", _V32_ROLES, tool_roles=_TOOL_ROLES)
        thinking = bool(conversation.thinking)
        if conversation.thinking is None and not self.like_vllm:
            thinking = continues_reasoning(conversation)
        messages = conversation.messages
        last, question = len(messages) - 1, _last_question(messages)
        out = [BOS, _v32_tools(conversation.tools)]
        for index, message in enumerate(messages):
            current = thinking and index >= question
            header = index < last or conversation.opens_reply
            mode = THINK if current else END_THINK
            text = _text_of(message)
            if message.role == "system":
                out += [text, _v32_tools(message_tools(message))]
            elif message.role == "assistant":
                is_last = index == last
                out.append(
                    _assistant_turn(conversation, message, _V32_SECTION, current, is_last, notes)
                )
                if not _answered_in_order(messages, index):
                    notes.add(*_OUT_OF_ORDER)
            elif message.role == "tool":
                if index == 0 or messages[index - 1].role != "tool":
                    out.append("\n\n<function_results>")
                out.append(f"\n<result>{text}</result>")
                if index == last or messages[index + 1].role != "tool":
                    out += ["\n</function_results>", f"\n\n{mode}" if header else ""]
            else:
                if message.role == "developer":
                    tools = _v32_tools(message_tools(message))
                    text = f"{tools}\n\n# The user's message is: {text}"
                out += [USER, text, ASSISTANT + mode if header else ""]
        closed = ("assistant",) if self.like_vllm else ("assistant", "system")
        if conversation.opens_reply and messages[-1].role in closed:
            out += [ASSISTANT, THINK if thinking else END_THINK]
        return Draft("".join(out), tuple(notes.values()))


def _v32_tools(tools: Sequence[Json]) -> str:
    return f"{_V32_TOOLS_INTRO}<functions>\n{_tool_lines(tools)}\n</functions>\n" if tools else ""


def _answered_in_order(messages: Sequence[Message], index: int) -> bool:
    calls = [call.id for call in messages[index].tool_calls]
    results = [message.tool_call_id for message in messages[index + 1 : index + 1 + len(calls)]]
    return results == calls or set(results) != set(calls)


_V4_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_REMINDER = "<｜latest_reminder｜>"
_V4_SECTION = "tool_calls"
_V4_TOOLS_INTRO = (
    "\n\n## Tools\n\nYou have access to a set of tools to help answer the user's question. You can "
    'invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:\n\n'
    f"{_example_block(_V4_SECTION, 'TOOL_NAME')}\n\n"
    'String parameters should be specified as is and set `string="true"`. For all other types '
    "(numbers, booleans, arrays, objects), pass the value in JSON format and set "
    '`string="false"`.\n\n'
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning "
    "inside <think>...</think> BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n"
)
_TOOLS_OUTRO = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
    "calls.\n"
)
_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n"
)
_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "
    "exhaustively decompose the problem into its most fundamental components, trace every causal "
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles "
    "and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_EFFORT_TEXT = {"minimal": "", "low": "", "medium": "", "max": _MAX_EFFORT}
_DEVELOPER_DROPPED = Notice(
    "developer_dropped",
    "In thinking mode, this format leaves out developer messages before the last user message.",
)


class DeepSeekV4(Extension):
    name = "deepseek_v4"
    version = 2
    model_types = ("deepseek_v4",)
    builds_prompt = True
    control_tokens = (BOS, EOS, USER, ASSISTANT, _REMINDER, "｜DSML｜")

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notes = check(conversation, "DeepSeek V4", _V4_ROLES, ("drop_thinking",), _TOOL_ROLES)
        kwargs = conversation.chat_template_kwargs
        effort = conversation.reasoning_effort or "high"
        thinking = conversation.thinking is not False
        turns = _with_tools(_merge_user_turns(conversation.messages), conversation.tools)
        # With tools, the model keeps all its reasoning; without, only that since the last question.
        first_thought = _last_question(turns)
        if not kwargs.get("drop_thinking", True) or any(map(message_tools, turns)):
            first_thought = 0
        elif thinking and any(turn.role == "developer" for turn in turns[: max(first_thought, 0)]):
            notes.add(*_DEVELOPER_DROPPED)
            earlier = [turn for turn in turns[:first_thought] if turn.role != "developer"]
            turns, first_thought = earlier + turns[first_thought:], len(earlier)

        out = [BOS, _EFFORT_TEXT.get(effort, _HIGH_EFFORT) if thinking else ""]
        for index, turn in enumerate(turns):
            current = thinking and index >= first_thought
            following = turns[index + 1].role if index + 1 < len(turns) else None
            if turn.role == "assistant":
                is_last = following is None
                out.append(
                    _assistant_turn(conversation, turn, _V4_SECTION, current, is_last, notes)
                )
            elif turn.role == "latest_reminder":
                out += [_REMINDER, _text_of(turn)]
            else:
                asks = turn.role != "system"
                out += [USER if asks else "", _text_of(turn), _v4_tools(message_tools(turn))]
                answered = following == "assistant" or (asks and following == "latest_reminder")
                if answered or (following is None and conversation.opens_reply):
                    out += [ASSISTANT, THINK if current else END_THINK]
        if conversation.opens_reply and turns[-1].role == "assistant" and not self.like_vllm:
            out += [ASSISTANT, THINK if thinking else END_THINK]
        return Draft("".join(out), tuple(notes.values()))


def _v4_tools(tools: Sequence[Json]) -> str:
    return _V4_TOOLS_INTRO + _tool_lines(tools) + _TOOLS_OUTRO if tools else ""


def _with_tools(turns: list[Message], tools: Sequence[Json]) -> list[Message]:
    """Puts the request's tools on the first system message, making one if there is none."""
    if not tools:
        return turns
    for index, turn in enumerate(turns):
        if turn.role == "system":
            extra = {"tools": [*tools, *message_tools(turn)]}
            return [*turns[:index], turn._replace(extra=extra), *turns[index + 1 :]]
    return [Message("system", "", extra={"tools": list(tools)}), *turns]


def _joined(message: Message) -> str:
    return ("\n" if message.role == "tool" else "\n\n").join(texts_of(message))


def _merge_user_turns(messages: Sequence[Message]) -> list[Message]:
    """There is no tool role: results join the user's turn, in the order of their calls."""
    turns: list[Message] = []
    order: dict[str | None, int] = {}
    messages = [m._replace(content=_joined(m)) if type(m.content) is tuple else m for m in messages]
    for from_user, group in groupby(messages, lambda message: message.role in ("user", "tool")):
        run = list(group)
        if not from_user:
            turns += run
            for calls in filter(None, (message.tool_calls for message in run)):
                order = {call.id: position for position, call in enumerate(calls)}
            continue
        results = [message for message in run if message.role == "tool"]
        results.sort(key=lambda result: order.get(result.tool_call_id, 0))
        blocks = (f"<tool_result>{_text_of(result)}</tool_result>" for result in results)
        texts = [next(blocks) if message.role == "tool" else _text_of(message) for message in run]
        turns.append(Message("user", "\n\n".join(texts)))
    return turns
