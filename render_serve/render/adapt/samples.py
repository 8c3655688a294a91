"""The small conversations that are rendered to learn about a prompt format.

Every text is a mark that no template would write by itself.
"""

import datetime
import re
from typing import Any

from render_serve.protocol.conversation import Json, Message, ToolCall

DATE = datetime.date(2025, 1, 15)
MARKS = re.compile(r"zq[a-z]+?qz")
_CALL_IDS = ("abcDEF123", "ghiJKL456", "mnoPQR789")


def mark(label: str) -> str:
    return f"zq{label}qz"


def turn(role: str, label: str) -> Message:
    return Message(role, mark(label))


def tool(properties: Json, purpose: str = mark("purpose")) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": "look_up", "description": purpose, "parameters": schema}
    return {"type": "function", "function": function}


def calling(*arguments: Any, ids: tuple[str | None, ...] = _CALL_IDS) -> Message:
    calls = (ToolCall(ids[i], "look_up", value) for i, value in enumerate(arguments))
    return Message("assistant", "", tuple(calls))


def result(label: str, call_id: str | None = "abcDEF123") -> Message:
    return Message("tool", mark(label), tool_call_id=call_id)


SYSTEM = turn("system", "rules")
ASK = turn("user", "ask")
ANSWER = turn("assistant", "answer")
ASK_AGAIN = turn("user", "again")
ARGUMENTS = {mark("key"): mark("value")}
CALL = calling(ARGUMENTS)
RESULT = result("result")
TOOL = tool({mark("key"): {"type": "string", "description": "What to look up."}})
# A template may keep the first line of a text, one end of it, or both ends.
_LONG = ("so on\n" * 5000).join(map(mark, ("start", "middle", "end")))
DEEP_TOOLS = [
    tool(
        {
            mark("key"): {"type": "string", "description": mark("hint"), "enum": [mark("choice")]},
            "filter": {
                "type": "object",
                "description": "How to narrow it.",
                "properties": {mark("inner"): {"type": "string", "description": mark("deep")}},
                "anyOf": [{"description": mark("branch")}],
            },
        },
        _LONG,
    ),
    tool({"words": {"type": "array", "description": "Some.", "items": {"const": mark("item")}}}),
]
# Calls with all kinds of arguments, side by side and long ago.
DEEP_CALLS = [
    ASK,
    calling(
        {"word": _LONG, mark("count"): 2, "filter": {mark("inner"): [mark("item")]}},
        ARGUMENTS,
        {"word": mark("third")},
    ),
    *(result("result", call_id) for call_id in _CALL_IDS),
    *[ANSWER, ASK_AGAIN] * 20,
]
DOCUMENT = {"title": "A title", "text": mark("document")}
