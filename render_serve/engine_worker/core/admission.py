"""Refuses, before it can disturb a step, a request that the engine cannot run."""

import math
from collections.abc import Collection

import numpy as np

from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.protocol.errors import RenderError

MAX_LOGPROBS = 128

# Inclusive. The routes apply each dialect's narrower ranges; these keep the arithmetic finite.
_RANGES = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "repetition_penalty": (1e-6, 1e6),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


def check_request(request: TokenRequest, vocab_size: int, max_model_len: int) -> None:
    """Raises `RenderError`."""
    length = len(request.token_ids)
    if length == 0:
        raise RenderError("the prompt has no tokens", param="token_ids")
    if length >= max_model_len:
        raise RenderError(
            f"the prompt has {length} tokens, which leaves no room for a reply in this worker's "
            f"maximum context length of {max_model_len} tokens",
            param="token_ids",
        )
    _check_ids([int(request.token_ids.max())], vocab_size, "token_ids")
    if not 0 <= request.sampling.resumed_tokens < length:
        raise RenderError("resumed_tokens must leave part of the prompt", param="resumed_tokens")
    try:
        (request.cache_salt or "").encode()
    except UnicodeEncodeError:
        raise RenderError("cache_salt is not valid Unicode", param="cache_salt") from None
    _check_sampling(request.sampling, vocab_size)


def _check_sampling(params: SamplingParams, vocab_size: int) -> None:
    for name, (low, high) in _RANGES.items():
        value = getattr(params, name)
        if value is not None and not low <= value <= high:
            raise RenderError(f"{name} must be from {low:g} to {high:g}, not {value}", param=name)
    _check_ids(params.logit_bias, vocab_size, "logit_bias")
    biases = np.fromiter(params.logit_bias.values(), np.float64)
    if len(wild := biases[~(np.abs(biases) <= 1e6)]):
        raise RenderError(f"logit_bias of {wild[0]} is out of range", param="logit_bias")
    _check_ids(params.stop_token_ids, vocab_size, "stop_token_ids")
    if params.structured_outputs:
        _check_ids(params.structured_outputs.after_token_ids, vocab_size, "structured_outputs")


def _check_ids(tokens: Collection[int], vocab_size: int, param: str) -> None:
    if len(tokens) > vocab_size:
        raise RenderError(
            f"{param} holds {len(tokens)} IDs, which is more than the vocabulary of {vocab_size} "
            "tokens",
            param=param,
        )
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RenderError(
                f"{param} holds the ID {token}, which is outside the vocabulary of {vocab_size} "
                "tokens",
                param=param,
            )
