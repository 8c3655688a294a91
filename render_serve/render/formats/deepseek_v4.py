"""DeepSeek V4, which ships no chat template."""

import datetime
from collections.abc import Sequence
from itertools import groupby

from render_serve.protocol.conversation import Conversation, Json, Message, Notice
from render_serve.render.formats import dsml
from render_serve.render.formats.building import check, opens_reply, text_parts
from render_serve.render.formats.dsml import ASSISTANT, BOS, END_THINK, THINK, USER, text_of
from render_serve.render.formats.extension import Draft, Extension

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_REMINDER = "<｜latest_reminder｜>"
_SECTION = "tool_calls"
_TOOLS_INTRO = (
    "\n\n## Tools\n\nYou have access to a set of tools to help answer the user's question. You can "
    'invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:\n\n'
    f"{dsml.example_block(_SECTION, 'TOOL_NAME')}\n\n"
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
    model_types = ("deepseek_v4",)
    builds_prompt = True
    control_tokens = (BOS, dsml.EOS, USER, ASSISTANT, _REMINDER, "｜DSML｜")

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notices = check(conversation, "DeepSeek V4", _ROLES, ("drop_thinking",), dsml.TOOL_ROLES)
        kwargs = conversation.chat_template_kwargs
        effort = conversation.reasoning_effort or "high"
        thinking = conversation.thinking is not False
        turns = _with_tools(_merge_user_turns(conversation.messages), conversation.tools)
        # With tools, the model keeps all its reasoning; without, only that since the last question.
        first_thought = dsml.last_question(turns)
        if not kwargs.get("drop_thinking", True) or any(map(dsml.message_tools, turns)):
            first_thought = 0
        elif thinking and any(turn.role == "developer" for turn in turns[: max(first_thought, 0)]):
            notices.append(_DEVELOPER_DROPPED)
            earlier = [turn for turn in turns[:first_thought] if turn.role != "developer"]
            turns, first_thought = earlier + turns[first_thought:], len(earlier)

        out = [BOS, _EFFORT_TEXT.get(effort, _HIGH_EFFORT) if thinking else ""]
        for index, turn in enumerate(turns):
            current = thinking and index >= first_thought
            following = turns[index + 1].role if index + 1 < len(turns) else None
            if turn.role == "assistant":
                is_last = following is None
                out.append(
                    dsml.assistant_turn(conversation, turn, _SECTION, current, is_last, notices)
                )
            elif turn.role == "latest_reminder":
                out += [_REMINDER, text_of(turn)]
            else:
                asks = turn.role != "system"
                out += [USER if asks else "", text_of(turn), _tools(dsml.message_tools(turn))]
                answered = following == "assistant" or (asks and following == "latest_reminder")
                if answered or (following is None and opens_reply(conversation)):
                    out += [ASSISTANT, THINK if current else END_THINK]
        return Draft("".join(out), warnings=tuple(dict.fromkeys(notices)))


def _tools(tools: Sequence[Json]) -> str:
    return _TOOLS_INTRO + dsml.tool_lines(tools) + _TOOLS_OUTRO if tools else ""


def _with_tools(turns: list[Message], tools: Sequence[Json]) -> list[Message]:
    """Puts the request's tools on the first system message, making one if there is none."""
    if not tools:
        return turns
    for index, turn in enumerate(turns):
        if turn.role == "system":
            extra = {"tools": [*tools, *dsml.message_tools(turn)]}
            return [*turns[:index], turn._replace(extra=extra), *turns[index + 1 :]]
    return [Message("system", "", extra={"tools": list(tools)}), *turns]


def _joined(message: Message) -> str:
    return ("\n" if message.role == "tool" else "\n\n").join(text_parts(message))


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
        blocks = (f"<tool_result>{text_of(result)}</tool_result>" for result in results)
        texts = [next(blocks) if message.role == "tool" else text_of(message) for message in run]
        turns.append(Message("user", "\n\n".join(texts)))
    return turns
