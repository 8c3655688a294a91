"""Recognises an engine's report of a prompt that does not fit. Only its words say so."""

import re

import orjson

from render_serve.protocol.errors import ContextOverflow, RenderError

PROMPT_PARAMS = ("token_ids", "input_tokens")
_REPORTS = re.compile(
    "maximum context length"  # vLLM, SGLang and our worker
    "|longer than the (?:maximum model|model's context) length"  # vLLM and SGLang
    r"|tokens\) exceeds the maximum allowed length"  # SGLang
    "|exceeds the available context size"  # llama.cpp
    "|should not exceed max_num_tokens|exceeds maximum input length"  # TensorRT-LLM
)
# Agents shorten their history on these words.
_TOO_LONG = "This model's maximum context length is exceeded. The prompt is too long"


def reports_overflow(message: str) -> bool:
    return _REPORTS.search(message) is not None


def as_overflow(error: RenderError, param: str | None) -> ContextOverflow | None:
    """`param` is where the caller's body holds the prompt."""
    said = error.message
    if not (reports_overflow(said) or (error.param in PROMPT_PARAMS and "context" in said)):
        return None
    message = said if "The prompt is too long" in said else f"{_TOO_LONG}: {said}"
    return ContextOverflow(message, param=param)


def check_relayed(data: bytes) -> None:
    """Raises if this reply or event of an engine is such a report, which agents would not know."""
    try:
        reply = orjson.loads(data)
    except orjson.JSONDecodeError:
        return
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    message = error.get("message") if isinstance(error, dict) else error
    if isinstance(message, str) and reports_overflow(message):
        raise RenderError(message)
