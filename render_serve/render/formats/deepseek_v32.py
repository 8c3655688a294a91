"""DeepSeek V3.2, which ships no chat template."""

import datetime
from collections.abc import Sequence

from render_serve.protocol.conversation import Conversation, Json, Message, Notice
from render_serve.render.formats import dsml
from render_serve.render.formats.building import check, opens_reply
from render_serve.render.formats.dsml import ASSISTANT, BOS, END_THINK, THINK, USER, text_of
from render_serve.render.formats.extension import Draft, Extension

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SECTION = "function_calls"
_TOOLS_INTRO = (
    "\n\n## Tools\nYou have access to a set of tools you can use to answer the user's question.\n"
    'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as '
    "part of your reply to the user:\n"
    f"{dsml.example_block(_SECTION, 'FUNCTION_NAME')}\n"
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
    model_types = ("deepseek_v32",)
    builds_prompt = True
    control_tokens = (BOS, dsml.EOS, USER, ASSISTANT, "｜DSML｜")

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notices = check(conversation, "DeepSeek V3.2", _ROLES, tool_roles=dsml.TOOL_ROLES)
        thinking = bool(conversation.thinking)
        messages = conversation.messages
        last, question = len(messages) - 1, dsml.last_question(messages)
        out = [BOS, _tools(conversation.tools)]
        for index, message in enumerate(messages):
            current = thinking and index >= question
            header = index < last or opens_reply(conversation)
            mode = THINK if current else END_THINK
            text = text_of(message)
            if message.role == "system":
                out += [text, _tools(dsml.message_tools(message))]
            elif message.role == "assistant":
                is_last = index == last
                out.append(
                    dsml.assistant_turn(conversation, message, _SECTION, current, is_last, notices)
                )
                if not _answered_in_order(messages, index):
                    notices.append(_OUT_OF_ORDER)
            elif message.role == "tool":
                if index == 0 or messages[index - 1].role != "tool":
                    out.append("\n\n<function_results>")
                out.append(f"\n<result>{text}</result>")
                if index == last or messages[index + 1].role != "tool":
                    out += ["\n</function_results>", f"\n\n{mode}" if header else ""]
            else:
                if message.role == "developer":
                    tools = _tools(dsml.message_tools(message))
                    text = f"{tools}\n\n# The user's message is: {text}"
                out += [USER, text, ASSISTANT + mode if header else ""]
        return Draft("".join(out), warnings=tuple(dict.fromkeys(notices)))


def _tools(tools: Sequence[Json]) -> str:
    return f"{_TOOLS_INTRO}<functions>\n{dsml.tool_lines(tools)}\n</functions>\n" if tools else ""


def _answered_in_order(messages: Sequence[Message], index: int) -> bool:
    calls = [call.id for call in messages[index].tool_calls]
    results = [message.tool_call_id for message in messages[index + 1 : index + 1 + len(calls)]]
    return results == calls or set(results) != set(calls)
