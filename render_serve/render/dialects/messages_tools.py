"""The Messages API's tools: those of the request, as blocks in its history have changed them."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Json, Notice
from render_serve.render.dialects.fields import Fields, Rules, check_count, skipped
from render_serve.render.dialects.options import function_tool

TOOL_CHANGES = ("tool_addition", "tool_removal")


def read_tools(
    body: Fields, changes: Sequence[Fields], rules: Rules, warnings: list[Notice]
) -> dict[str, Json]:
    """In chat form, by path. Templates show one list, so a change holds for the whole prompt."""
    declared = body.children("tools")
    check_count("tools", len(declared), rules.max_tools, "--max-tools")
    added: dict[str | None, Fields] = {}
    removed = set()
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
    if changes:
        kept = [tool for tool in declared if tool.optional("name", str) not in added]
        declared = [t for t in (*kept, *added.values()) if t.json.get("name") not in removed]
        check_count("tools", len(declared), rules.max_tools, "--max-tools")
    tools, unusable, with_examples = {}, [], []
    for tool in declared:
        kind, schema = tool.optional("type", str), tool.optional("input_schema", dict)
        if schema is None and kind not in (None, "custom"):
            unusable.append(str(kind))
            continue
        tools[tool.path] = function_tool(tool.name("name"), tool, schema)
        if tool.json.get("input_examples"):
            with_examples.append(tool.name("name"))
    warnings += skipped("tools_skipped", "tools that only Anthropic's servers know", unusable)
    warnings += skipped("tool_examples_skipped", "the input_examples of", with_examples)
    return tools
