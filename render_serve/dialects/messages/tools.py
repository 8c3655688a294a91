"""The tools that an Anthropic request shows the model, after its history's changes to them."""

from collections.abc import Sequence

from render_serve.dialects.common_fields import function_tool
from render_serve.dialects.fields import Fields, Rules, check_count, skipped
from render_serve.dialects.wishes import unmet_tool_wishes
from render_serve.protocol.conversation import Json, Notice


def read_tools(
    body: Fields, changes: Sequence[Fields], named: Sequence[str | None], rules: Rules
) -> tuple[dict[str, Json], list[Notice]]:
    """In chat form, by path. Templates show one list, so a change holds for the whole prompt.

    `named` are the tools that the history referred to, and the one that is chosen.
    """
    declared = body.children("tools")
    check_count("tools", len(declared), rules.max_tools, "--max-tools")
    added: dict[str | None, Fields] = {}
    removed, loaded = set(), set()
    for change in changes:
        target = change.child("tool")
        defines = target.json.get("definition") is not None
        tool = target.child("definition") if defines else target
        name = tool.optional("name", str)
        if change.json["type"] == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
            if defines:
                added[name] = tool
                loaded.discard(name)
            else:
                loaded.add(name)
    if changes:
        if rules.match_vllm:  # A new definition takes the place of the old one.
            declared = [added.pop(tool.optional("name", str), tool) for tool in declared]
        kept = [tool for tool in declared if tool.optional("name", str) not in added]
        declared = [t for t in (*kept, *added.values()) if t.json.get("name") not in removed]
        check_count("tools", len(declared), rules.max_tools, "--max-tools")
    if not rules.match_vllm:
        declared = _without_unloaded(declared, [*named, *sorted(loaded | added.keys(), key=str)])
    tools, unusable, with_examples = {}, [], []
    for tool in declared:
        kind, schema = tool.optional("type", str), tool.optional("input_schema", dict)
        if schema is None and kind not in (None, "custom"):
            unusable.append(str(kind))
            continue
        if rules.match_vllm and schema is not None and "type" not in schema:
            schema = {**schema, "type": "object"}
        name = tool.name("name")
        defers = rules.match_vllm and name not in loaded
        tools[tool.path] = function_tool(name, tool, schema, defers=defers)
        if tool.json.get("input_examples"):
            with_examples.append(name)
    warnings = skipped(
        "tools_skipped", "tools that only Anthropic's servers know", unusable, "tools"
    )
    warnings += skipped("tool_examples_skipped", "the input_examples of", with_examples, "tools")
    return tools, warnings + unmet_tool_wishes(declared)


def _without_unloaded(declared: list[Fields], loaded: Sequence[str | None]) -> list[Fields]:
    """Deferred tools come last, as they were loaded, so that the prompt changes late."""
    if any(str(tool.json.get("type")).startswith("tool_search_tool") for tool in declared):
        return declared  # That search runs on Anthropic's servers, so nothing would load them.
    deferred = {tool.name("name"): tool for tool in declared if _is_deferred(tool)}
    shown = [tool for tool in declared if not _is_deferred(tool)]
    return shown + [deferred[name] for name in dict.fromkeys(loaded) if name in deferred]


def _is_deferred(tool: Fields) -> bool:
    return tool.json.get("input_schema") is not None and tool.flag("defer_loading")
