"""Finds the constraints in a request's fields, and checks them against the limits.

Each function raises `LimitError`, or `RenderError` for text that should be JSON and is not, and
for a field that is not the caller's to set.
"""

from typing import Any

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import refuse
from render_serve.reply.bounds.grammar import measure_grammar
from render_serve.reply.bounds.meter import Meter
from render_serve.reply.bounds.schema import measure_schema

# The keys under which the APIs, the engines and the compilers' own formats hold each kind.
_SCHEMAS = {"json", "json_schema", "schema", "parameters", "input_schema"}
_GRAMMARS = {"grammar", "ebnf", "lark_grammar", "definition"}
_REGEXES = {"regex", "pattern", "whitespace_pattern"}
_ONLY_SHOWN = {"description", "input_examples"}
# vLLM's, SGLang's and llama.cpp's.
_RELAYED = ["response_format", "text", "output_config", "output_format", "structured_outputs"]
_RELAYED += ["json_schema", "regex", "ebnf", "grammar", "grammar_triggers", "structural_tag"]
# They name a host for the engine to connect to, or blocks for it to read or to hold.
TRANSFER_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params"),  # vLLM
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),  # SGLang
    "disaggregated_params",  # TensorRT-LLM
)
ENGINE_ARGS = ("vllm_xargs", "extra_args")  # vLLM reads them from these too.
NO_TRANSFER = "transfer parameters are never taken from a caller"


def check_length(value: Any, param: str) -> None:
    """Only as it is written, for before it is copied or searched."""
    Meter(param).admit(value)


def parse_schema(text: str, param: str) -> Any:
    meter = Meter(param)
    meter.admit(text)
    return meter.parse(text)


def check_constraint(kind: str, value: Any, param: str) -> None:
    """`kind` is a key of `structured_outputs`."""
    meter = Meter(param)
    meter.admit(value)
    _measure(kind, value, meter)


def check_relayed(body: Json, *, compiles_all_tools: bool = True) -> None:
    """For a body that a stock engine gets as it was sent, with fields that we do not read.

    Unless it `compiles_all_tools`, it does so only if a call is forced or some tool is strict.
    """
    _refuse_transfer(body)
    for key in _RELAYED:
        check_constraint(key, body.get(key), key)
    choice = body.get("tool_choice") or "auto"
    mode = choice.get("type") if isinstance(choice, dict) else choice
    if mode == "none":
        return
    tools = [body.get("tools")]
    for key in ("messages", "input"):
        if isinstance(items := body.get(key), list):
            tools += [item["tools"] for item in items if isinstance(item, dict) and "tools" in item]
    listed = [tool for group in tools if isinstance(group, list) for tool in group]
    if mode == "auto" and not (compiles_all_tools or any(map(_is_strict, listed))):
        return
    if (name := _function(choice).get("name")) and not compiles_all_tools:
        tools = [
            tool
            for tool in listed
            if _function(tool).get("name") == name or "tools" in _function(tool)
        ]
    meter = Meter("tools")
    meter.counts_items = mode != "auto"  # Only forced calls reach llguidance as a schema.
    meter.admit(tools)
    _measure("tools", tools, meter)


def _refuse_transfer(body: Json) -> None:
    places = {"": body, **{f"{key}.": body.get(key) for key in ENGINE_ARGS}}
    for path, fields in places.items():
        for key in TRANSFER_FIELDS:
            if isinstance(fields, dict) and fields.get(key) not in (None, {}):
                refuse(path + key, f"must be left out: {NO_TRANSFER}")


def _function(tool: Any) -> Json:
    """Chat nests the fields of a tool or a choice. The other APIs do not."""
    fields = tool.get("function", tool) if isinstance(tool, dict) else None
    return fields if isinstance(fields, dict) else {}


def _is_strict(tool: Any) -> bool:
    members = _function(tool).get("tools")  # Of a namespace.
    return any(
        _function(one).get("strict")
        for one in [tool, *(members if isinstance(members, list) else ())]
    )


def _measure(kind: str, value: Any, meter: Meter) -> None:
    pending = [(kind, value)]
    while pending:
        key, value = pending.pop()
        if key in _ONLY_SHOWN:
            continue
        if isinstance(value, str):
            if key in _REGEXES:
                meter.regex(value)
            elif key in _GRAMMARS and not value.lstrip().startswith("{"):
                measure_grammar(value, meter)
            elif value and (key in _SCHEMAS or key in _GRAMMARS or key == "structural_tag"):
                meter.spend(len(value) // 64)  # JSON in a string, which may hold more such.
                pending.append((key if key in _SCHEMAS else "", meter.parse(value)))
            else:
                meter.literal(len(value))
        elif isinstance(value, dict):
            if key in _SCHEMAS:
                measure_schema(value, meter)
                # OpenAI's `json_schema` is a wrapper around `schema`.
                if key == "json_schema" and "schema" in value:
                    pending.append(("schema", value["schema"]))
            else:
                meter.spend(len(value))
                pending += value.items()
        elif isinstance(value, list | tuple):
            meter.spend(len(value))
            meter.alternatives(len(value))
            pending += [(key, item) for item in value]
