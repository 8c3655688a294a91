"""Tool definitions for templates that cannot take them as they were sent."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Json, Message
from render_serve.render.adapt.arguments import to_json
from render_serve.render.adapt.content import paragraphs, text_of
from render_serve.render.adapt.history import call_text
from render_serve.render.adapt.plan import Notes, Plan
from render_serve.render.adapt.turns import INSTRUCTION_ROLES

_EXAMPLE = '{"name": <tool name>, "arguments": <JSON object>}'


def tools_as_text(
    messages: Sequence[Message], tools: Sequence[Json], plan: Plan, notes: Notes
) -> list[Message]:
    notes.setdefault(
        "tools_as_text", "The template cannot show tools, so they were written into the first turn."
    )
    lines = ["You can call these tools:", *map(to_json, tools)]
    if not plan.calls:
        lines += ["To call one, write:", call_text([_EXAMPLE], plan.call_marker)]
    listing = "\n".join(lines)
    first, *rest = messages
    if first.role in INSTRUCTION_ROLES:
        return [first._replace(content=paragraphs(text_of(first, notes), listing)), *rest]
    if first.role == "user":  # A new system turn would displace the template's default one.
        return [first._replace(content=paragraphs(listing, text_of(first, notes))), *rest]
    return [Message("system", listing), *messages]


def complete_tool(tool: Json, notes: Notes) -> Json:
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict) and parameters.get("properties") is None:
        parameters = {**parameters, "properties": {}}
    whole = {**function, "description": function.get("description") or "", "parameters": parameters}
    if whole == function:
        return tool
    notes.setdefault(
        "tool_completed", "The template needs a description and parameters: empty ones were added."
    )
    return {**tool, "function": whole}
