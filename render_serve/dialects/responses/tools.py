"""The Responses API's tools as plain functions, which is all that a model's template knows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from render_serve.dialects.common_fields import function_tool
from render_serve.dialects.fields import Fields, quoted
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import refuse
from render_serve.render import budget, turns

# A custom tool takes free text. The model passes it as the one argument of a function.
CUSTOM_ARGUMENT = "input"
TOOLS_ITEM = "additional_tools"  # The type of an input item that declares tools.
SEARCH_TOOL = "tool_search"


class ToolOrigin(NamedTuple):
    """How the caller knows a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


class _Declared(NamedTuple):
    tool: Fields
    space: Fields | None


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
    """vLLM shows the model a client's tool search too, and no namespace's description."""
    items = found if isinstance(found := body.json.get("input"), list) else []

    def declared(start: int, stop: int, _: None) -> tuple[list[Fields], None]:
        tools = []
        for i, item in enumerate(items[start:stop], start):
            if isinstance(item, dict) and item.get("type") == TOOLS_ITEM:
                tools += Fields(item, f"input[{i}]").children("tools")
        return tools, None

    later = turns.fold(TOOLS_ITEM, items, None, None, declared)[0]
    shown = body.json.get("tools"), body.path, [(tool.json, tool.path) for tool in later]
    return turns.once(_flatten, (shown, match_vllm), lambda: _flatten(body, later, match_vllm))


def _flatten(body: Fields, later: list[Fields], match_vllm: bool) -> FlatTools:
    declared = _members([*body.children("tools"), *later])
    flat = FlatTools([], [], {}, [], [])
    for tool, space in _latest(declared) if match_vllm and later else declared:
        _add(flat, tool, space, match_vllm)
    return flat


def _members(tools: Iterable[Fields]) -> Iterator[_Declared]:
    for tool in tools:
        if tool.json.get("type") != "namespace":
            yield _Declared(tool, None)
            continue
        members = tool.children("tools")
        shared = sum(len(tool.optional(key, str) or "") for key in ("name", "description"))
        what = "a namespace's name and description, repeated for each tool"
        budget.spend(len(members) * shared * budget.CHAR_BYTES, what, tool.path)
        yield from (_Declared(member, tool) for member in members)


def _latest(declared: Iterable[_Declared]) -> list[_Declared]:
    """A tool that is declared again keeps its place, and a namespace's tools stay together."""
    groups: dict[object, dict[object, _Declared]] = {}
    for entry in declared:
        key = entry.tool.optional("type", str), entry.tool.optional("name", str)
        groups.setdefault(entry.space.name("name") if entry.space else key, {})[key] = entry
    return [entry for group in groups.values() for entry in group.values()]


def _join(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _add(flat: FlatTools, tool: Fields, space: Fields | None, match_vllm: bool) -> None:
    kind = tool.optional("type", str) or "function"
    if match_vllm and kind == SEARCH_TOOL and tool.json.get("execution") == "client":
        tool = Fields(tool.json | {"name": SEARCH_TOOL}, tool.path)
    elif kind not in ("function", "custom"):
        flat.skipped.append(kind)
        return
    origin = ToolOrigin(tool.name("name"), space.name("name") if space else None, kind == "custom")
    name = _join(origin.namespace, origin.name)
    if flat.origins.setdefault(name, origin) != origin:
        refuse(tool.param("name"), f"makes a second tool named {quoted(name)}")
    parameters = tool.optional("parameters", dict)
    if origin.custom:
        if grammar := tool.child("format").optional("definition", str):
            flat.unenforced.append(name)
        tool, parameters = (_vllms_custom if match_vllm else _custom)(tool, grammar)
    made = function_tool(name, tool, parameters)
    if space and not match_vllm and (about := space.optional("description", str)):
        own = made["function"].get("description")
        made["function"]["description"] = f"{about}\n{own}" if own else about
    flat.tools.append(made)
    flat.paths.append(tool.path)


def _custom(tool: Fields, grammar: str | None) -> tuple[Fields, Json]:
    """A custom tool's own fields and its parameters, as a function."""
    return tool, _one_argument(grammar and f"Must match this grammar:\n{grammar}")


def _vllms_custom(tool: Fields, grammar: str | None) -> tuple[Fields, Json]:
    """In the words that vLLM puts into the prompt."""
    about = tool.optional("description", str)
    if grammar:
        syntax = tool.child("format").optional("syntax", str)
        rule = f"The `{CUSTOM_ARGUMENT}` argument must match this {syntax} grammar:\n{grammar}"
        about = f"{about}\n\n{rule}" if about else rule
    parameters = _one_argument("The text payload for this tool.") | {"additionalProperties": False}
    return Fields(tool.json | {"description": about, "strict": None}, tool.path), parameters


def _one_argument(description: str | None) -> Json:
    argument = {"type": "string", **({"description": description} if description else {})}
    properties = {CUSTOM_ARGUMENT: argument}
    return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
