"""Cuts one sequence into several calls, for an engine that cannot do all of it in one.

Each leg's prompt is the first prompt and the output so far, which the worker has just cached.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from render_serve.protocol.engine import SamplingParams, TokenRequest

DELAYED = "delayed_grammar"


def can_pause(sampling: SamplingParams) -> bool:
    """These penalties count the output alone, so each leg would start them afresh."""
    return (sampling.presence_penalty, sampling.frequency_penalty) == (0, 0)


def reasoning_end(sampling: SamplingParams) -> int | None:
    """The token after which the constraint applies, if a leg can end there."""
    shape = sampling.structured_outputs
    marker = shape.after_token_ids if shape else ()
    # An engine writes no stop token before `min_tokens`, which would prolong the reasoning.
    fits = len(marker) == 1 and can_pause(sampling) and not sampling.min_tokens
    return marker[0] if fits else None


def first_leg(request: TokenRequest, capabilities: Collection[str]) -> TokenRequest:
    """The reasoning alone, for an engine that cannot delay a constraint. Else the whole request."""
    sampling = request.sampling
    if DELAYED in capabilities or (end := reasoning_end(sampling)) is None:
        return request
    stops = (*sampling.stop_token_ids, end)
    free = dataclasses.replace(sampling, structured_outputs=None, stop_token_ids=stops)
    return dataclasses.replace(request, sampling=free)


def ends_reasoning(sampling: SamplingParams, output: Sequence[int]) -> bool:
    """Whether it was the stop token of `first_leg`, and none of the caller's, that ended this."""
    end = reasoning_end(sampling)
    return end not in sampling.stop_token_ids and bool(output) and output[-1] == end


def next_leg(request: TokenRequest, output: Sequence[int], limit: int | None) -> TokenRequest:
    """What follows a leg, on the same worker. `limit` is for the output of all legs together."""
    sampling = dataclasses.replace(request.sampling, max_tokens=limit)
    if (shape := sampling.structured_outputs) and ends_reasoning(sampling, output):
        shape = dataclasses.replace(shape, after_token_ids=())
    rest = remainder(dataclasses.replace(request, sampling=sampling), output)
    sampling = dataclasses.replace(rest.sampling, structured_outputs=shape, resumed_tokens=0)
    # The engine found a stop string where the routes saw none, and might do so again and again.
    hints = () if output else request.stop_hints
    return dataclasses.replace(rest, sampling=sampling, stop_hints=hints)


def remainder(request: TokenRequest, output: Sequence[int]) -> TokenRequest:
    """The request for what is left, with the output so far as the end of its prompt."""
    before, done = request.sampling, len(output)
    sampling = dataclasses.replace(
        before,
        max_tokens=before.max_tokens and before.max_tokens - done,
        min_tokens=max(before.min_tokens - done, 0),
        resumed_tokens=before.resumed_tokens + done,
    )
    token_ids = np.concatenate([request.token_ids, np.array(output, np.uint32)])
    return dataclasses.replace(request, token_ids=token_ids, sampling=sampling)
