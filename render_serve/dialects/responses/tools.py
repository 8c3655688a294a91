"""The Responses API's tools as plain functions, which is all that a model's template knows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from render_serve.dialects.common_fields import function_tool
from render_serve.dialects.fields import Fields, quoted
from render_serve.dialects.wishes import unmet_tool_wishes
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import refuse
from render_serve.render import budget, turns

# A custom tool takes free text. The model passes it as the one argument of a function.
CUSTOM_ARGUMENT = "input"
TOOLS_ITEM = "additional_tools"  # The type of an input item that declares tools.
SEARCH_TOOL = "tool_search"
SEARCH_CALL, SEARCH_OUTPUT = "tool_search_call", "tool_search_output"


class ToolOrigin(NamedTuple):
    """How the caller knows a function."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # Or "custom", or the client's own tool search.


class _Declared(NamedTuple):
    tool: Fields
    space: Fields | None

    @property
    def name(self) -> str:
        namespace = self.space.name("name") if self.space else None
        return _join(namespace, self.tool.optional("name", str) or "")


class FlatTools(NamedTuple):
    tools: list[Json]
    paths: list[str]
    origins: dict[str, ToolOrigin]  # By the name that the model sees, or will once it is loaded.
    skipped: list[str]  # Types of tool that the model is not shown.
    unenforced: list[str]  # Custom tools with a grammar.
    warnings: list[Notice]


def flat_name(owner: Fields) -> str:
    """The name that the model sees for the `name` and `namespace` of a call or a choice."""
    return _join(owner.optional("namespace", str), owner.name("name"))


def found_names(output: Fields) -> list[str]:
    """The tools in the result of a search, as the model knows them."""
    return [entry.name for entry in _members(output.children("tools")) if entry.name]


def flatten_tools(body: Fields, match_vllm: bool = False) -> FlatTools:
    """vLLM shows no namespace's description, and leaves deferred tools to the template."""
    items = found if isinstance(found := body.json.get("input"), list) else []
    kinds = (TOOLS_ITEM,) if match_vllm else (TOOLS_ITEM, SEARCH_OUTPUT)

    def declaring(start: int, stop: int, _: None) -> tuple[list[Fields], None]:
        return [
            Fields(item, f"input[{i}]")
            for i, item in enumerate(items[start:stop], start)
            if isinstance(item, dict) and item.get("type") in kinds
        ], None

    later = turns.fold(TOOLS_ITEM, items, match_vllm, None, declaring)[0]
    shown = body.json.get("tools"), body.path, [(item.json, item.path) for item in later]
    context = shown, body.json.get("tool_choice"), match_vllm
    return turns.once(_flatten, context, lambda: _flatten(body, later, match_vllm))


def _flatten(body: Fields, later: list[Fields], match_vllm: bool) -> FlatTools:
    def tools_of(kind: str) -> list[Fields]:
        return [t for item in later if item.json["type"] == kind for t in item.children("tools")]

    added, flat = tools_of(TOOLS_ITEM), FlatTools([], [], {}, [], [], [])
    declared = [*_members([*body.children("tools"), *added])]
    if not match_vllm:
        declared = _loaded(declared, _members(tools_of(SEARCH_OUTPUT)), body, flat)
    elif added:
        declared = _latest(declared)
    for tool, space in declared:
        _add(flat, tool, space, match_vllm)
    flat.warnings.extend(unmet_tool_wishes([entry.tool for entry in declared]))
    return flat


def _loaded(
    declared: list[_Declared], found: Iterable[_Declared], body: Fields, flat: FlatTools
) -> list[_Declared]:
    """Found tools come last, so that the prompt changes late. Deferred ones wait to be found.

    Without a search that the client runs, nothing would find them, and they are all shown.
    """
    if any(_is_client_search(entry.tool) for entry in declared):
        choice = body.json.get("tool_choice")
        chosen = choice.get("name") if isinstance(choice, dict) else None
        shown = []
        for entry in declared:
            name = entry.tool.optional("name", str)
            if name and name != chosen and entry.tool.flag("defer_loading"):
                flat.origins.setdefault(entry.name, _origin(*entry))
            else:
                shown.append(entry)
        declared = shown
    names = {entry.name for entry in declared if entry.name}
    return [*declared, *{e.name: e for e in found if e.name not in names}.values()]


def _is_client_search(tool: Fields) -> bool:
    return tool.json.get("type") == SEARCH_TOOL and tool.json.get("execution") == "client"


def _origin(tool: Fields, space: Fields | None) -> ToolOrigin:
    kind = tool.optional("type", str) or "function"
    name = SEARCH_TOOL if kind == SEARCH_TOOL else tool.name("name")
    return ToolOrigin(name, space.name("name") if space else None, kind)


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
    if kind not in ("function", "custom") and not _is_client_search(tool):
        flat.skipped.append(kind)
        return
    origin = _origin(tool, space)
    name = _join(origin.namespace, origin.name)
    if flat.origins.setdefault(name, origin) != origin:
        refuse(tool.param("name"), f"makes a second tool named {quoted(name)}")
    parameters = tool.optional("parameters", dict)
    if kind == "custom":
        if grammar := tool.child("format").optional("definition", str):
            flat.unenforced.append(name)
        tool, parameters = (_vllms_custom if match_vllm else _custom)(tool, grammar)
    made = function_tool(name, tool, parameters, defers=match_vllm)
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
