"""Turns `tool_choice` and `response_format` into a constraint that an engine can enforce."""

import dataclasses
import json
import re
from collections.abc import Mapping

from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from render_serve.reply.bounds.fields import check_constraint, check_length
from render_serve.reply.grammars import lark
from render_serve.reply.parsing.reply_table import Opening
from render_serve.reply.parsing.syntax import ReasoningFormat
from render_serve.reply.schemas import checked, without_unreachable_limits

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_IN_REGEX = {"/": r"\/", "\n": r"\n"}  # What would end a regular expression in Lark.
_FORMAT_PARAM = "response_format.json_schema.schema"


def function_of(tool: Json) -> Json:
    function = tool.get("function", tool)
    return function if isinstance(function, dict) else {}


def answer_schema(
    conversation: Conversation, parallel_calls: bool, loosened: set[str]
) -> Json | None:
    """The schema that the answer must fit, if the request sets one.

    Keywords that are left unenforced in tools that are not `strict` are added to `loosened`.
    """
    mode = conversation.tool_choice.mode
    if mode in ("required", "named"):
        calls = _calls_schema(conversation, parallel_calls and mode == "required", loosened)
        check_constraint("json", calls, "tools")
        return calls
    alone = format_schema(conversation)
    if alone is None or mode == "none" or not conversation.tools:
        return alone
    # The format binds the answer, and must not keep the model from calling a tool first.
    calls = _calls_schema(conversation, parallel_calls, loosened)
    definitions = calls.pop("$defs") | {"answer": checked(alone, _FORMAT_PARAM, "#/$defs/answer")}
    either = {"anyOf": [{"$ref": "#/$defs/answer"}, calls], "$defs": definitions}
    check_constraint("json", either, "tools")
    return either


def checked_format(schema: Json, param: str) -> Json:
    """A copy of a response format's schema. Raises `RenderError` if it is invalid or too costly."""
    schema = without_unreachable_limits(schema)
    check_constraint("json", schema, param)
    return dict(checked(schema, param))


def has_format(conversation: Conversation) -> bool:
    return bool((conversation.response_format or {}).get("type", "text") != "text")


def format_schema(conversation: Conversation) -> Json | None:
    if not has_format(conversation):
        return None
    response_format = conversation.response_format or {}
    kind = response_format["type"]
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        message = f"response_format.type must be text, json_object or json_schema, not {kind!r}"
        raise RenderError(message, param="response_format.type")
    wrapper = response_format.get("json_schema")
    schema = wrapper.get("schema") if isinstance(wrapper, dict) else None
    if not isinstance(schema, dict):
        raise RenderError(f"{_FORMAT_PARAM} must be a JSON Schema object", param=_FORMAT_PARAM)
    return checked_format(schema, _FORMAT_PARAM)


def callable_functions(conversation: Conversation) -> dict[int, Json]:
    """Those that `tool_choice` leaves, by their place in `tools`."""
    choice = conversation.tool_choice
    return {
        index: function
        for index, function in enumerate(map(function_of, conversation.tools))
        if isinstance(function.get("name"), str)
        and (choice.mode != "named" or function["name"] == choice.name)
    }


def parameters_of(
    function: Json, param: str, location: str, loosened: set[str] | None, bare: bool = False
) -> Json:
    """The schema of its arguments, as `checked` copies it."""
    parameters = without_unreachable_limits(function.get("parameters") or _NO_ARGUMENTS)
    schema = checked(parameters, param, location, loosened, bare)
    if not isinstance(schema, dict) or "object" not in schema.get("type", "object"):
        raise RenderError(f"{param} must describe an object", param=param)
    return schema | {"type": "object"}


def _calls_schema(conversation: Conversation, several: bool, loosened: set[str]) -> Json:
    choice, functions = conversation.tool_choice, callable_functions(conversation)
    check_length([function.get("parameters") for function in functions.values()], "tools")
    definitions: Json = {}
    calls = []
    for index, function in functions.items():
        name = function["name"]
        param, location = f"tools[{index}].function.parameters", f"#/$defs/tool{index}"
        loose = None if function.get("strict") else loosened
        definitions[f"tool{index}"] = parameters_of(function, param, location, loose)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"enum": [name]}, "arguments": {"$ref": location}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    if not calls:
        wanted = f"the tool {choice.name!r}" if choice.mode == "named" else "a function"
        raise RenderError(f"tool_choice needs {wanted} in tools", param="tool_choice")
    limits = {"minItems": 1} if several else {"minItems": 1, "maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, **limits, "$defs": definitions}


def has_strict_tool(conversation: Conversation) -> bool:
    return any(function_of(tool).get("strict") for tool in conversation.tools)


def of_schema(schema: Json) -> StructuredOutputs:
    if schema == {"type": "object"}:
        return StructuredOutputs(json_object=True)
    return StructuredOutputs(json=schema)


def after_reasoning(
    answer: StructuredOutputs,
    reasoning: ReasoningFormat | None,
    opening: Opening,
    tokens: Mapping[str, int],
) -> StructuredOutputs:
    """Lets the model reason freely first. `tokens` holds the IDs of the added tokens."""
    if reasoning is None or opening in ("answer", "content"):
        return answer
    if "::=" in (answer.grammar or ""):
        return answer  # GBNF cannot be put inside Lark. Only vLLM reads it, and delays it itself.
    if opening == "start" or reasoning.answer or reasoning.close not in tokens:
        grammar = _grammar(answer, reasoning, opening, tokens)
        # It is a little larger than the answer's own, and the worker will check it as it stands.
        check_constraint("grammar", grammar, "structured_outputs")
        return StructuredOutputs(grammar=grammar)
    return dataclasses.replace(answer, after_token_ids=(tokens[reasoning.close],))


def _grammar(
    answer: StructuredOutputs,
    reasoning: ReasoningFormat,
    opening: Opening,
    tokens: Mapping[str, int],
) -> str:
    """For when no run of tokens is sure to come: the model may skip its reasoning, say."""
    close = _terminals(reasoning.close, tokens)
    if close[0].startswith("<["):
        thought = r"thought: /(?s:.*)/ " + " ".join(close)
    else:
        thought = r"thought[lazy]: /(?s:.*)/ " + json.dumps(reasoning.close)
    before = "thought SPACE?"
    if opening == "start":
        before = f"({' '.join(_terminals(reasoning.open, tokens))} {before})?"
    header = " ".join(_terminals(reasoning.answer, tokens))
    rules = f"start: {before} {header} body\n{thought}\nSPACE: /\\n{{1,2}}| /\n"
    return f"{rules}body: {_in_lark(answer)}\n"


def _in_lark(answer: StructuredOutputs) -> str:
    if answer.grammar is not None:
        return f"%lark {{\n{answer.grammar}\n}}"
    if answer.choice is not None:
        return " | ".join(json.dumps(text, ensure_ascii=False) for text in answer.choice)
    if answer.regex is not None:
        escaped = re.sub(r"(?s)\\?[/\n]|\\.", lambda m: _IN_REGEX.get(m[0][-1], m[0]), answer.regex)
        return f"/(?:{escaped})/"
    return lark.of_schema(answer.schema or {})


def _terminals(marker: str, tokens: Mapping[str, int]) -> list[str]:
    """`marker` in Lark. A grammar can reach an added token only by its ID."""
    parts = filter(None, re.split(r"(<[^<>]+>|\[[^][]+\])", marker))
    return [f"<[{tokens[part]}]>" if part in tokens else json.dumps(part) for part in parts]
