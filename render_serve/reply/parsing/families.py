"""How each family of models writes tool calls and reasoning. The names are vLLM's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from render_serve.reply.parsing.argument_syntax import (
    gap,
    json_arguments,
    json_calls,
    literal_arguments,
    tagged_arguments,
)
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.parser import Edge, State, Table, go
from render_serve.reply.parsing.syntax import (
    JSON_TYPES,
    CallSyntax,
    Literals,
    ReasoningFormat,
    Tags,
)


class CallFormat(NamedTuple):
    openers: Mapping[str, Edge]  # Markers that may begin a call in content.
    table: Table
    token: str | None = None  # A token whose presence in a vocabulary points to this format.
    stop_tokens: tuple[str, ...] = ()
    ends_reasoning: bool = False  # Whether the model may call without closing its reasoning.
    syntax: CallSyntax = CallSyntax("")


def _json(openers: Sequence[str], closers: Sequence[str], token: str | None = None) -> CallFormat:
    return CallFormat(dict.fromkeys(openers, go("calls")), json_calls(openers, closers), token)


def _section(begin: str, call: str, end: str) -> tuple[dict[str, Edge], Table]:
    """Calls that each start with `call`, between `begin` and `end`. Models may skip `begin`."""
    inside = gap({call: go("name"), end: go("content", W.after_call)})
    return {begin: go("section"), call: go("name")}, {"section": inside}


def _json_section(begin: str, call: str, name: State, call_end: str, end: str) -> CallFormat:
    """A section in which each call is a name and then JSON arguments."""
    openers, table = _section(begin, call, end)
    table |= json_arguments("json", go("end", W.end_call), {call_end: go("section", W.end_call)})
    table["json"] = gap({**table["json"].edges, "```json": go("json")})
    table["end"] = gap({"```": go("end", W.after_call), call_end: go("section", W.after_call)})
    return CallFormat(openers, table | {"name": name}, begin)


def _invokes(prefix: str, section: str, values: Mapping[str, Edge]) -> CallFormat:
    """`<invoke name="...">` elements that hold `<parameter name="...">` elements."""
    openers, table = _section(f"<{section}>", f'<{prefix}invoke name="', f"</{section}>")
    table["name"] = State(W.name, {'">': go("arguments", W.end_name, W.open_arguments)})
    table |= tagged_arguments(
        f'<{prefix}parameter name="',
        values,
        [f"</{prefix}parameter>"],
        {f"</{prefix}invoke>": "section"},
    )
    return CallFormat(openers, table, f"<{section}>")


def _dsml(section: str) -> CallFormat:
    values = {
        '" string="true">': go("value", W.end_key, W.open_string),
        '" string="false">': go("value", W.end_key, W.open_json),
        '">': _TYPED_VALUE,
    }
    return _invokes("｜DSML｜", f"｜DSML｜{section}", values)


def _deepseek(name: State) -> CallFormat:
    return _json_section(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        name,
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    )


def _qwen3_coder() -> CallFormat:
    openers, table = _section("<tool_call>", "<function=", "</tool_call>")
    table["name"] = State(W.name, {">": go("arguments", W.end_name, W.open_arguments)})
    table |= tagged_arguments(
        "<parameter=",
        dict.fromkeys((">\n", ">"), _TYPED_VALUE),
        ["\n</parameter>", "</parameter>"],
        {"</function>": "section", "</tool_call>": "content"},
    )
    unclosed = {
        "\n<parameter=": go("key", W.close_value),
        "\n</function>\n</tool_call>": go("content", W.close_value, W.close_arguments, W.end_call),
    }
    table["value"] = State(W.value, {**table["value"].edges, **unclosed})
    return CallFormat(openers, table, ends_reasoning=True)


def _glm() -> CallFormat:
    name = {
        "<arg_key>": go("key", W.end_name, W.open_arguments),
        "</tool_call>": go("content", W.end_name, W.end_call),
    }
    table = tagged_arguments(
        "<arg_key>",
        {"</arg_key>": go("before_value", W.end_key)},
        ["</arg_value>"],
        {"</tool_call>": "content"},
    )
    table["name"] = State(W.name, name)
    table["before_value"] = gap({"<arg_value>": go("value", W.open_value)})
    return CallFormat({"<tool_call>": go("name")}, table, "<arg_key>")


def _mistral() -> CallFormat:
    name = {
        "[": go("calls", W.no_name),
        "[CALL_ID]": go("id", W.end_name),
        "[ARGS]": go("json", W.end_name),
        "{": go("json.body", W.end_name, W.open_arguments),
    }
    table = json_arguments("json", go("content", W.end_call), {})
    table["name"] = State(W.name, name)
    table["id"] = State(W.id, {"[ARGS]": go("json", W.end_id)})
    table["calls"] = gap({**json_calls()["calls"].edges, "[TOOL_CALLS]": go("name")})
    return CallFormat({"[TOOL_CALLS]": go("name")}, table, "[TOOL_CALLS]")


def _pythonic() -> CallFormat:
    table = literal_arguments(['"', "'", '"""', "'''"], escapes=True, then="next")
    table |= {
        "list": gap({"[": go("name")}),
        "name": State(W.name, {"(": go("first", W.end_name), "{": go("call", W.no_name)}),
        # Only a keyword or an empty list shows a call: positional arguments have no JSON form.
        "first": State(
            W.id,
            {
                "=": go("literal", W.has_word, W.open_arguments, W.end_key),
                ")": go("next", W.no_name, W.open_arguments, W.close_arguments, W.end_call),
            },
        ),
        "next": gap(
            {
                ",": go("name", W.after_call),
                "]": go("next", W.after_call),
                "<|python_end|>": go("content", W.after_call),
            }
        ),
    }
    openers = {"[": go("name"), "<|python_start|>": go("list"), "<|python_tag|>": go("list")}
    return CallFormat(openers, table, "<|python_start|>", ("<|eom_id|>", "<|eom|>"))


def _llama_json() -> CallFormat:
    tags = ["<|python_tag|>", "<|python_start|>"]
    openers = {"{": go("call"), **dict.fromkeys(tags, go("calls"))}
    table = json_calls(tags, ["<|python_end|>"])
    return CallFormat(openers, table, "<|python_tag|>", ("<|eom_id|>", "<|eom|>"))


def _gemma4() -> CallFormat:
    table = literal_arguments(['<|"|>'], escapes=False, then="end")
    table |= {
        "prefix": gap({"call:": go("name")}),
        "name": State(W.name, {"{": go("literal", W.end_name, W.open_arguments)}),
        "end": gap({"<tool_call|>": go("content", W.after_call)}),
    }
    return CallFormat({"<|tool_call>": go("prefix")}, table, "<|tool_call>", ("<|tool_response>",))


_TYPED_VALUE = go("value", W.end_key, W.open_value)
_NAMED = go("json", W.end_name)

# Harmony's calls are messages like any other, so its table is in `reply_table`.
HARMONY_CALLS = CallFormat({}, {}, "<|call|>", ("<|return|>", "<|call|>"))
HARMONY_REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)

# Detection takes the first that fits, so formats without markers of their own come last.
CALL_FORMATS: Mapping[str, CallFormat] = {
    "openai": HARMONY_CALLS,
    "gemma4": _gemma4(),
    "kimi_k2": _json_section(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        State(W.id, {"<|tool_call_argument_begin|>": go("json", W.end_naming_id)}),
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    )._replace(ends_reasoning=True),
    "deepseek_v3": _deepseek(
        State(W.name, {"function<｜tool▁sep｜>": go("name", W.no_name), "\n": _NAMED})
    ),
    "deepseek_v31": _deepseek(State(W.name, {"<｜tool▁sep｜>": _NAMED})),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "minimax_m2": _invokes("", "minimax:tool_call", {'">': _TYPED_VALUE}),
    "minimax": _json(["<tool_calls>"], ["</tool_calls>"], "<tool_calls>"),
    "mistral": _mistral(),
    "glm45": _glm(),
    "hermes": _json(["<tool_call>"], ["</tool_call>"], "<tool_call>"),
    "qwen3_coder": _qwen3_coder(),
    # Granite 3.1 is asked for the first of these, and mostly writes one of the others.
    "granite": _json(
        ["<|tool_call|>", "<tool_call>", "<function_call>"],
        ["</tool_call>", "</function_call>"],
        "<|tool_call|>",
    ),
    "llama3_json": _llama_json(),
    "pythonic": _pythonic(),
}


def _tags(key: str, value: str, end: str, other: str = "") -> Tags:
    return Tags(key, dict.fromkeys(JSON_TYPES, other or value) | {"string": value}, end)


def _dsml_syntax(section: str) -> CallSyntax:
    return CallSyntax(
        '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
        _tags(
            '<｜DSML｜parameter name="',
            '" string="true">',
            "</｜DSML｜parameter>\n",
            '" string="false">',
        ),
        begin=f"<｜DSML｜{section}>\n",
        end=f"</｜DSML｜{section}>",
    )


def _deepseek_syntax(body: str, between: str) -> CallSyntax:
    form = f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
    return CallSyntax(form, None, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_SYNTAXES = {
    "openai": CallSyntax(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"
    ),
    "gemma4": CallSyntax(
        "<|tool_call>call:$name$arguments<tool_call|>", Literals("{}", ":", ",", '<|"|>')
    ),
    "kimi_k2": CallSyntax(
        "<|tool_call_begin|>functions.$name:$index"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        begin="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
    ),
    "deepseek_v3": _deepseek_syntax("function<｜tool▁sep｜>$name\n```json\n$arguments\n```", "\n"),
    "deepseek_v31": _deepseek_syntax("$name<｜tool▁sep｜>$arguments", ""),
    "deepseek_v32": _dsml_syntax("function_calls"),
    "deepseek_v4": _dsml_syntax("tool_calls"),
    "minimax_m2": CallSyntax(
        '<invoke name="$name">\n$arguments</invoke>\n',
        _tags('<parameter name="', '">', "</parameter>\n"),
        begin="<minimax:tool_call>\n",
        end="</minimax:tool_call>",
    ),
    "minimax": CallSyntax(_OBJECT + "\n", begin="<tool_calls>\n", end="</tool_calls>"),
    "mistral": CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments"),
    "glm45": CallSyntax(
        "<tool_call>$name\n$arguments</tool_call>",
        _tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        between="\n",
    ),
    "hermes": CallSyntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "qwen3_coder": CallSyntax(
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        _tags("<parameter=", ">\n", "\n</parameter>\n"),
        between="\n",
    ),
    "granite": CallSyntax(_OBJECT, None, "<|tool_call|>[", ", ", "]"),
    "llama3_json": CallSyntax('{"name": "$name", "parameters": $arguments}', between="; "),
    "pythonic": CallSyntax("$name$arguments", Literals("()", "=", ", ", '"'), "[", ", ", "]"),
}
CALL_FORMATS = {name: form._replace(syntax=_SYNTAXES[name]) for name, form in CALL_FORMATS.items()}
CALL_ALIASES = {
    "harmony": "openai",
    "glm47": "glm45",
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "qwen3_xml": "qwen3_coder",
}

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "openai_gptoss": HARMONY_REASONING,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "think_response": ReasoningFormat("<think>", "</think>", "<response>", "</response>"),
    "think": ReasoningFormat("<think>", "</think>"),
}
REASONING_ALIASES = {"harmony": "openai_gptoss"} | dict.fromkeys(
    (
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"),
        *("minimax_m2", "nemotron_v3", "qwen3"),
    ),
    "think",
)


def with_hermes(own: CallFormat | None) -> CallFormat:
    """Also reads Hermes tags, which a model copies if its prompts show earlier calls in them."""
    hermes = CALL_FORMATS["hermes"]
    if own is None or own is HARMONY_CALLS:
        return own or hermes
    return own._replace(openers={**hermes.openers, **own.openers}, table=hermes.table | own.table)


def of_syntax(syntax: CallSyntax) -> CallFormat:
    return CallFormat({}, {}, syntax=syntax)
