"""Reads OpenAI completion requests."""

from collections.abc import Sequence

from render_serve.dialects.common_fields import (
    read_cache_salt,
    read_call,
    read_response_format,
    read_truncation,
)
from render_serve.dialects.fields import (
    DEFAULT_RULES,
    Fields,
    Rules,
    check_count,
    id_list,
    wrong_type,
)
from render_serve.dialects.sampling import MAX_LOGPROBS
from render_serve.dialects.training import refuse_training_fields
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Json
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import refuse
from render_serve.reply.constraints import checked_format

_DEFAULT_MAX_TOKENS = 16


def read_completion(json: Json, rules: Rules = DEFAULT_RULES) -> Call:
    return read_completion_fields(Fields(json), rules)


def read_completion_fields(body: Fields, rules: Rules) -> Call:
    body.unsupported("suffix", "prompt_embeds")
    refuse_training_fields(body, "it needs messages, and prompt takes token IDs as they are")
    special, truncation = body.flag("add_special_tokens", True), read_truncation(body)
    salt = read_cache_salt(body)
    prompts = [
        Completion(prompt=p, add_special_tokens=special, truncation=truncation, cache_salt=salt)
        for p in _prompts(body, rules)
    ]
    echo = body.flag("echo")
    limit = body.integer("max_tokens", 0 if echo else 1)
    logprobs = body.integer("logprobs", 0, MAX_LOGPROBS)
    sampling = {
        "max_tokens": _DEFAULT_MAX_TOKENS if limit is None else max(limit, 1),
        "logprobs": logprobs,
        "prompt_logprobs": logprobs if echo else None,
        "structured_outputs": _constraint(body),
    }
    call = read_call(body, prompts, rules, sampling, [])
    call.max_tokens_param = None if limit is None else "max_tokens"
    if limit == 0:
        call.reply = call.reply._replace(prompt_only=True)
    return call


def _prompts(body: Fields, rules: Rules) -> list[str | Sequence[int]]:
    value, param = body.json.get("prompt"), body.param("prompt")
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        wrong_type(param, "a string, an array of token IDs, or an array of those", value)
    if not value:
        refuse(param, "must not be empty")
    if not isinstance(value[0], str | list):
        return [id_list(value, param)]
    check_count(param, len(value), rules.max_messages, "--max-messages")
    return [
        item
        if isinstance(item, str)
        else id_list(item, f"{param}[{i}]") or refuse(f"{param}[{i}]", "must not be empty")
        for i, item in enumerate(value)
    ]


def _constraint(body: Fields) -> StructuredOutputs | None:
    response_format = read_response_format(body)
    if response_format is None:
        return None
    if body.json.get("structured_outputs") is not None:
        refuse(body.param("structured_outputs"), "cannot be combined with response_format")
    if response_format["type"] == "json_object":
        return StructuredOutputs(json_object=True)
    param = body.param("response_format.json_schema.schema")
    return StructuredOutputs(json=checked_format(response_format["json_schema"]["schema"], param))
