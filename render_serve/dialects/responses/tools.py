"""The Responses API's tools as plain functions, which is all that a model's template knows."""

from typing import NamedTuple

from render_serve.dialects.common_fields import function_tool
from render_serve.dialects.fields import Fields, quoted
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import refuse
from render_serve.render import budget

# A custom tool takes free text. The model passes it as the one argument of a function.
CUSTOM_ARGUMENT = "input"
TOOLS_ITEM = "additional_tools"  # The type of an input item that declares tools.


class ToolOrigin(NamedTuple):
    """How the caller knows a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


class FlatTools(NamedTuple):
    tools: list[Json]
    paths: list[str]
    origins: dict[str, ToolOrigin]  # By the name that the model sees.
    skipped: list[str]  # Types of tool that the model is not shown.
    unenforced: list[str]  # Custom tools with a grammar.


def flat_name(owner: Fields) -> str:
    """The name that the model sees for the `name` and `namespace` of a call or a choice."""
    return _join(owner.optional("namespace", str), owner.name("name"))


def flatten_tools(body: Fields, match_vllm: bool = False) -> FlatTools:
    """vLLM shows the model no custom tools, no tools from items and no namespace's description."""
    flat = FlatTools([], [], {}, [], [])
    declared = body.children("tools")
    if isinstance(items := body.json.get("input"), list) and not match_vllm:
        for i, item in enumerate(items):
            if isinstance(item, dict) and item.get("type") == TOOLS_ITEM:
                declared += Fields(item, f"input[{i}]").children("tools")
    for tool in declared:
        if tool.json.get("type") != "namespace":
            _add(flat, tool, None, match_vllm)
            continue
        members = tool.children("tools")
        shared = sum(len(tool.optional(key, str) or "") for key in ("name", "description"))
        what = "a namespace's name and description, repeated for each tool"
        budget.spend(len(members) * shared * budget.CHAR_BYTES, what, tool.path)
        for member in members:
            _add(flat, member, tool, match_vllm)
    return flat


def _join(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _add(flat: FlatTools, tool: Fields, space: Fields | None, match_vllm: bool) -> None:
    kind = tool.optional("type", str) or "function"
    if kind != "function" and (kind != "custom" or match_vllm):
        flat.skipped.append(kind)
        return
    origin = ToolOrigin(tool.name("name"), space.name("name") if space else None, kind == "custom")
    name = _join(origin.namespace, origin.name)
    if flat.origins.setdefault(name, origin) != origin:
        refuse(tool.param("name"), f"makes a second tool named {quoted(name)}")
    parameters = tool.optional("parameters", dict)
    if origin.custom:
        argument = {"type": "string"}
        if grammar := tool.child("format").optional("definition", str):
            argument["description"] = f"Must match this grammar:\n{grammar}"
            flat.unenforced.append(name)
        properties = {CUSTOM_ARGUMENT: argument}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
    made = function_tool(name, tool, parameters)
    if space and not match_vllm and (about := space.optional("description", str)):
        own = made["function"].get("description")
        made["function"]["description"] = f"{about}\n{own}" if own else about
    flat.tools.append(made)
    flat.paths.append(tool.path)
