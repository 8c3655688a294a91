"""Reads and writes sampling fields, under vLLM's names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from render_serve.dialects.fields import (
    INT32_MAX,
    INT64_MAX,
    Fields,
    id_list,
    quoted,
    skipped,
    wrong_type,
)
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.engine import SamplingParams, StructuredOutputs
from render_serve.protocol.errors import refuse
from render_serve.reply.bounds.fields import check_constraint, parse_schema
from render_serve.reply.schemas import without_unreachable_limits

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, 100),
}
_INTEGERS = {
    "top_k": (-1, INT32_MAX),
    "min_tokens": (0, INT32_MAX),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "seed": (-INT64_MAX - 1, INT64_MAX),
}
_FOREIGN: dict[str, type[Any]] = {
    "allowed_token_ids": list,
    "bad_words": list,
    "logprob_token_ids": list,
    "prompt_logprob_token_ids": list,
    "trace_decode_token_ids": list,
    "repetition_detection": dict,
    "watermarking": bool,
}
_MAYBE_FOREIGN = frozenset({*_FOREIGN, "thinking_token_budget", "structured_outputs"})
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_FOREIGN_CONSTRAINTS = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)
_OWN_EXTRA_ARGS = ("logprobs_mode", "resumed_tokens", "constrain_after_token_ids", "own_syntax")
_LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
_DEFAULTS = dataclasses.asdict(SamplingParams())


def read_sampling(body: Fields) -> Json:
    """The `SamplingParams` fields that all dialects spell alike, where the caller set them."""
    found: Json = {}
    for key, value in body.json.items():
        if value is None:
            continue
        if key in _NUMBERS:
            found[key] = body.number(key, *_NUMBERS[key])
            if value == 0 and key in ("top_p", "repetition_penalty"):
                refuse(body.param(key), "must be above 0")
        elif key in _INTEGERS:
            found[key] = body.integer(key, *_INTEGERS[key])
        elif key == "ignore_eos":
            found[key] = body.flag(key)
        elif key == "stop_token_ids":
            found[key] = tuple(id_list(value, body.param(key)))
        elif key == "logit_bias":
            found[key] = _logit_bias(body.child(key))
        elif key == "logprobs_mode":
            found[key] = body.one_of(key, _LOGPROBS_MODES)
        elif key == "structured_outputs" and not _is_foreign(body.child(key)):
            found[key] = _constraint(body.child(key))
    if found.get("seed") == -1:  # vLLM and llama.cpp both read it as "no seed".
        del found["seed"]
    return found


def read_foreign_sampling(body: Fields, extra_key: str) -> Json:
    """The fields for `Call.foreign_sampling`."""
    if _MAYBE_FOREIGN.isdisjoint(body.json) and extra_key not in body.json:
        return {}
    found = {
        key: body.json[key]
        for key in body.json
        if key in _FOREIGN and body.optional(key, _FOREIGN[key])
    }
    if (budget := body.integer("thinking_token_budget", -1)) not in (None, -1):
        found["thinking_token_budget"] = budget
    if "structured_outputs" in body.json and _is_foreign(body.child("structured_outputs")):
        found["structured_outputs"] = body.json["structured_outputs"]
        check_constraint("", found["structured_outputs"], body.param("structured_outputs"))
    if extra_args := body.optional(extra_key, dict):
        found["extra_args"] = extra_args
    return found


def refuse_foreign_sampling(foreign: Mapping[str, Any], prefix: str = "") -> list[Notice]:
    """`extra_args` are addressed to vLLM's plug-ins, and only earn a warning."""
    for key, value in foreign.items():
        if key == "structured_outputs":
            key += "." + next(name for name in _FOREIGN_CONSTRAINTS if value.get(name))
        if key != "extra_args":
            refuse(prefix + key, "is not supported")
    read = _OWN_EXTRA_ARGS if prefix else ()  # Only a token request's are read.
    unread = [key for key in foreign.get("extra_args", ()) if key not in read]
    return skipped(
        "extra_args_ignored",
        "the extra arguments",
        unread,
        f"{prefix}extra_args" if prefix else "vllm_xargs",
    )


def read_stop(body: Fields, key: str = "stop") -> tuple[str, ...]:
    value, param = body.json.get(key), body.param(key)
    if value is None:
        return ()
    if not isinstance(value, str | list):
        wrong_type(param, "a string or an array of strings", value)
    strings = [value] if isinstance(value, str) else value
    if len(strings) > MAX_STOP_STRINGS:
        refuse(param, f"may hold {MAX_STOP_STRINGS} strings at most")
    for i, text in enumerate(strings):
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            at = param if isinstance(value, str) else f"{param}[{i}]"
            refuse(at, f"must be a string of 1 to {MAX_STOP_LENGTH} characters")
    return tuple(strings)


def read_sampling_params(params: Fields) -> SamplingParams:
    """The inverse of `write_sampling_params`."""
    extra = params.child("extra_args")
    found = read_sampling(params)
    found["max_tokens"] = params.integer("max_tokens", 1)
    found["logprobs"] = params.integer("logprobs", 0, MAX_LOGPROBS)
    found["resumed_tokens"] = extra.integer("resumed_tokens", 0) or 0
    if mode := extra.one_of("logprobs_mode", _LOGPROBS_MODES):
        found["logprobs_mode"] = mode
    after = extra.json.get("constrain_after_token_ids")
    if after is not None and (constraint := found.get("structured_outputs")):
        after = tuple(id_list(after, extra.param("constrain_after_token_ids")))
        found["structured_outputs"] = dataclasses.replace(constraint, after_token_ids=after)
    if extra.json.get("own_syntax") is not None:
        found["own_syntax"] = _own_syntax(extra.child("own_syntax"))
    sampling = SamplingParams(**found)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        refuse(params.param("min_tokens"), "must not exceed max_tokens")
    return sampling


def write_sampling_params(sampling: SamplingParams) -> Json:
    """vLLM's `sampling_params`. What vLLM has no field for goes in `extra_args`."""
    params: Json = {
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "stop_token_ids": list(sampling.stop_token_ids),
    }
    for key in (
        "max_tokens",
        "min_tokens",
        "top_k",
        "seed",
        "ignore_eos",
        "logprobs",
        "prompt_logprobs",
    ):
        if (value := getattr(sampling, key)) != _DEFAULTS[key]:
            params[key] = value
    if sampling.logit_bias:
        params["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    extra: Json = {
        key: value
        for key in ("logprobs_mode", "resumed_tokens")
        if (value := getattr(sampling, key)) != _DEFAULTS[key]
    }
    if (constraint := sampling.structured_outputs) is not None:
        params["structured_outputs"] = {
            key: list(value) if isinstance(value, tuple) else value
            for key in _CONSTRAINTS
            if (value := getattr(constraint, key)) is not None and value is not False
        }
        if constraint.after_token_ids:
            extra["constrain_after_token_ids"] = list(constraint.after_token_ids)
    if (own := sampling.own_syntax) is not None:
        extra["own_syntax"] = {"grammar": own.grammar, "after_token_ids": [*own.after_token_ids]}
    if extra:
        params["extra_args"] = extra
    return params


def _logit_bias(biases: Fields) -> dict[int, float]:
    found = {}
    biases = Fields({str(key): bias for key, bias in biases.json.items()}, biases.path)
    for key in biases.json:
        if not (key.isascii() and key.isdecimal() and len(key) <= 10 and int(key) <= INT32_MAX):
            refuse(biases.path, f"has the key {quoted(key)}, which is not a token ID")
        if (bias := biases.number(key, -100, 100)) is not None:
            found[int(key)] = bias
    return found


def _own_syntax(fields: Fields) -> StructuredOutputs:
    if not (grammar := fields.optional("grammar", str)):
        refuse(fields.param("grammar"), "is required")
    check_constraint("grammar", grammar, fields.param("grammar"))
    after = id_list(fields.json.get("after_token_ids") or [], fields.param("after_token_ids"))
    return StructuredOutputs(grammar=grammar, after_token_ids=tuple(after))


def _is_foreign(constraint: Fields) -> bool:
    return any(constraint.json.get(key) for key in _FOREIGN_CONSTRAINTS)


def _constraint(fields: Fields) -> StructuredOutputs:
    schema = fields.json.get("json")
    if isinstance(schema, str):
        schema = parse_schema(schema, fields.param("json"))
    if schema is not None and not isinstance(schema, dict):
        wrong_type(fields.param("json"), "a JSON schema", schema)
    choice = fields.optional("choice", list)
    if choice is not None and not (choice and all(isinstance(item, str) for item in choice)):
        refuse(fields.param("choice"), "must be an array of strings that is not empty")
    constraint = StructuredOutputs(
        json=without_unreachable_limits(schema),
        json_object=fields.flag("json_object"),
        regex=fields.optional("regex", str),
        choice=None if choice is None else tuple(choice),
        grammar=fields.optional("grammar", str),
    )
    kinds = [key for key in _CONSTRAINTS if getattr(constraint, key) not in (None, False)]
    if len(kinds) != 1:
        refuse(fields.path, f"must set exactly one of {', '.join(_CONSTRAINTS)}")
    check_constraint(kinds[0], getattr(constraint, kinds[0]), fields.param(kinds[0]))
    return constraint
