"""The formats that have a name, which is vLLM's, and the quirks that no template shows."""

from collections.abc import Mapping
from typing import NamedTuple

from render_serve.reply.parsing.syntax import (
    JSON_TYPES,
    CallSyntax,
    Literals,
    ReasoningFormat,
    Tags,
)


class CallFormat(NamedTuple):
    syntax: CallSyntax
    token: str | None = None  # A token whose presence in a vocabulary points to this format.
    stop_tokens: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()  # What the model also writes in place of the first marker.
    closers: tuple[str, ...] = ()  # And after its calls.
    reads: CallSyntax | None = None  # For the parser: `syntax` with more parts, or finer ones.
    messages: str = ""  # The table in `messages.py`, where a reply is a row of messages.


def of_syntax(syntax: CallSyntax) -> CallFormat:
    return CallFormat(syntax)


def _tags(key: str, value: str, end: str, other: str = "") -> Tags:
    return Tags(key, dict.fromkeys(JSON_TYPES, other or value) | {"string": value}, end)


def _dsml(section: str) -> CallSyntax:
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


def _deepseek(body: str, between: str) -> CallSyntax:
    form = f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
    return CallSyntax(form, None, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")


def _marked(syntax: CallSyntax) -> CallFormat:
    return CallFormat(syntax, (syntax.begin or syntax.parts[0]).strip())


def _llama(syntax: CallSyntax, token: str) -> CallFormat:
    tags = ("<|python_tag|>", "<|python_start|>")
    return CallFormat(syntax, token, ("<|eom_id|>", "<|eom|>"), tags, ("<|python_end|>",))


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_FENCED = "$name\n```json\n$arguments\n```"
_PYTHONIC = CallSyntax("$name$arguments", Literals("()", "=", ", ", '"'), "[", ", ", "]")

HARMONY_CALLS = CallFormat(
    CallSyntax("<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"),
    "<|call|>",
    ("<|return|>", "<|call|>"),
    messages="harmony",
)
HARMONY_REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
INKLING_CALLS = CallFormat(
    CallSyntax(
        '$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}<|end_message|>',
        between="<|message_model|>",
    ),
    "<|content_invoke_tool_json|>",
    ("<|content_model_end_sampling|>",),
    messages="inkling",
)
INKLING_REASONING = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|><|message_model|>",
    "<|content_text|>",
    "<|end_message|>",
)
# In these, calls and reasoning cannot be read without each other.
MESSAGE_CALLS = {HARMONY_REASONING: HARMONY_CALLS, INKLING_REASONING: INKLING_CALLS}

# Detection takes the first that fits, so formats without markers of their own come last.
CALL_FORMATS: Mapping[str, CallFormat] = {
    "openai": HARMONY_CALLS,
    "inkling": INKLING_CALLS,
    "gemma4": CallFormat(
        CallSyntax(
            "<|tool_call>call:$name$arguments<tool_call|>", Literals("{}", ":", ",", '<|"|>')
        ),
        "<|tool_call>",
        ("<|tool_response>",),
    ),
    "kimi_k2": _marked(
        CallSyntax(
            "<|tool_call_begin|>functions.$name:$index"
            "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
            begin="<|tool_calls_section_begin|>",
            end="<|tool_calls_section_end|>",
        )
    ),
    "deepseek_v3": _marked(_deepseek(f"function<｜tool▁sep｜>{_FENCED}", "\n"))._replace(
        reads=_deepseek(f"\nfunction\n<｜tool▁sep｜>{_FENCED}", "\n")
    ),
    "deepseek_v31": _marked(_deepseek("$name<｜tool▁sep｜>$arguments", "")),
    "deepseek_v32": _marked(_dsml("function_calls")),
    "deepseek_v4": _marked(_dsml("tool_calls")),
    "minimax_m2": _marked(
        CallSyntax(
            '<invoke name="$name">\n$arguments</invoke>\n',
            _tags('<parameter name="', '">', "</parameter>\n"),
            begin="<minimax:tool_call>\n",
            end="</minimax:tool_call>",
        )
    ),
    "minimax": _marked(CallSyntax(_OBJECT + "\n", begin="<tool_calls>\n", end="</tool_calls>")),
    "mistral": CallFormat(
        CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments"),
        "[TOOL_CALLS]",
        reads=CallSyntax("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    ),
    "glm45": CallFormat(
        CallSyntax(
            "<tool_call>$name\n$arguments</tool_call>",
            _tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
            between="\n",
        ),
        "<arg_key>",
    ),
    "hermes": CallFormat(
        CallSyntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"), "<tool_call>"
    ),
    "qwen3_coder": CallFormat(
        CallSyntax(
            "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
            _tags("<parameter=", ">\n", "\n</parameter>\n"),
            between="\n",
        )
    ),
    # Granite 3.1 is asked for its own token, and mostly writes one of the others.
    "granite": CallFormat(
        CallSyntax(_OBJECT, None, "<|tool_call|>[", ", ", "]"),
        "<|tool_call|>",
        wrappers=("<tool_call>", "<function_call>"),
    ),
    # Its system prompt asks for this, though its template writes earlier calls bare.
    "phi4_mini_json": CallFormat(CallSyntax(_OBJECT, None, "functools[", ", ", "]"), "functools["),
    "lfm2": CallFormat(
        _PYTHONIC._replace(begin="<|tool_call_start|>[", end="]<|tool_call_end|>"),
        "<|tool_call_start|>",
    ),
    "llama3_json": _llama(
        CallSyntax('{"name": "$name", "parameters": $arguments}', between="; "), "<|python_tag|>"
    ),
    "pythonic": _llama(_PYTHONIC, "<|python_start|>"),
}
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
    "inkling": INKLING_REASONING,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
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
    if own is None:
        return CALL_FORMATS["hermes"]
    return own._replace(wrappers=(*own.wrappers, "<tool_call>"))
