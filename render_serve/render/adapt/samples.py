"""The small conversations that are rendered to learn about a prompt format.

Every text is a mark that no template would write by itself.
"""

import datetime
import re
from typing import Any

from render_serve.protocol.conversation import Json, Message, ToolCall

DATE = datetime.date(2025, 1, 15)
MARKS = re.compile(r"zq[a-z]+?qz")


def mark(label: str) -> str:
    return f"zq{label}qz"


def turn(role: str, label: str) -> Message:
    return Message(role, mark(label))


def tool(properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": "look_up", "description": mark("purpose"), "parameters": schema}
    return {"type": "function", "function": function}


def calling(*arguments: Any, ids: tuple[str | None, ...] = ("abcDEF123", "ghiJKL456")) -> Message:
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
DEEP_TOOL = tool(
    {
        mark("key"): {"type": "string", "description": mark("hint"), "enum": [mark("choice")]},
        "filter": {
            "type": "object",
            "description": "How to narrow it.",
            "properties": {mark("inner"): {"type": "string", "description": mark("innerhint")}},
            "anyOf": [{"description": mark("branch")}],
        },
    }
)
DOCUMENT = {"title": "A title", "text": mark("document")}
