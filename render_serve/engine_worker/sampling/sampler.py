"""Picks the next token of each sequence in a batch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from render_serve.engine_worker.sampling.adjustments import adjust
from render_serve.engine_worker.sampling.draws import draw_batched, draw_on_host, race_times
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.interface import Kernels
from render_serve.protocol.engine import IMPOSSIBLE, Logprob, PositionLogprobs


class Picks(NamedTuple):
    tokens: list[int]  # Negative for a row whose logits are not finite.
    logprobs: dict[int, PositionLogprobs]  # By row, for those that ask.


class Draws(NamedTuple):
    tokens: Tensor  # Int32 on the logits' device, and always inside the vocabulary.
    result: Callable[[], Picks]  # Waits for these draws, and for no work that was queued later.


def draw(logits: Tensor, states: Sequence[SamplingState], kernels: Kernels) -> Draws:
    """Starts on a token for each row. Changes `logits`, and reads `states` only before it ends."""
    # An overflow anywhere in the model spoils a whole row, so one column shows it.
    column = logits[:, 0].tolist()
    tokens, logprobs = sample(logits, states)
    marked = [t if math.isfinite(x) else -1 for t, x in zip(tokens, column, strict=True)]
    moved = torch.tensor(tokens, dtype=torch.int32, device=logits.device)
    return Draws(moved, lambda: Picks(marked, logprobs))


def sample(
    logits: Tensor, states: Sequence[SamplingState]
) -> tuple[list[int], dict[int, PositionLogprobs]]:
    """A token for each row, and the logprobs of the rows that ask. Changes `logits`."""
    asking = [row for row, state in enumerate(states) if state.params.logprobs is not None]
    reported = logits[asking] if asking else None
    if adjusted := [(row, state) for row, state in enumerate(states) if state.adjusts_logits]:
        adjust(logits, adjusted)
    tokens, cutoffs = (pick_on_host if logits.is_cpu else pick_batched)(logits, states)
    if reported is None:
        return tokens, {}
    for index, row in enumerate(asking):
        if states[row].params.logprobs_mode == "processed_logprobs":
            reported[index] = _processed(logits[row], states[row], cutoffs.get(row, 0.0))
    counts = [states[row].params.logprobs or 0 for row in asking]
    reports = score(reported, [tokens[row] for row in asking], counts)
    return tokens, dict(zip(asking, reports, strict=True))


def pick_on_host(
    logits: Tensor, states: Sequence[SamplingState]
) -> tuple[list[int], dict[int, float]]:
    """Each row's token, and the least weight that the filters kept in each random row."""
    rows = logits.numpy()
    tokens = [int(rows[row].argmax()) if s.greedy else 0 for row, s in enumerate(states)]
    cutoffs = {}
    if random := [row for row, state in enumerate(states) if not state.greedy]:
        race = race_times([states[row] for row in random], rows.shape[1])
        for row, times in zip(random, race, strict=True):
            tokens[row], cutoffs[row] = draw_on_host(rows[row], states[row].params, times)
    return tokens, cutoffs


def pick_batched(
    logits: Tensor, states: Sequence[SamplingState]
) -> tuple[list[int], dict[int, float]]:
    """What `pick_on_host` gives, computed on the logits' device."""
    random = [row for row, state in enumerate(states) if not state.greedy]
    if not random:
        return logits.argmax(1).tolist(), {}
    race = race_times([states[row] for row in random], logits.shape[1])
    params = [states[row].params for row in random]
    if len(random) == len(states):
        tokens, cutoffs = draw_batched(logits, params, race)
    else:
        index = torch.tensor(random).to(logits.device, non_blocking=True)
        drawn, cutoffs = draw_batched(logits[index], params, race)
        tokens = logits.argmax(1).index_copy_(0, index, drawn)
    return tokens.tolist(), dict(zip(random, cutoffs.tolist(), strict=True))


def _processed(logits: Tensor, state: SamplingState, cutoff: float) -> Tensor:
    if state.greedy:
        return logits
    scaled = (logits - logits.max()) * (1 / state.params.temperature)
    # NumPy's and torch's exp may differ in the last bits, and the token at the cutoff was kept.
    return scaled.masked_fill_(scaled.exp() < cutoff * (1 - 1e-6), -torch.inf)


def score(logits: Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[PositionLogprobs]:
    """Each row's token with its logprob and rank, beside the `counts[row]` likeliest ones."""
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = ((logprobs > own).sum(1) + 1).tolist()
    top = logprobs.topk(min(max(counts), logits.shape[1]))
    rows = zip(own[:, 0].tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        PositionLogprobs(
            Logprob(tokens[row], value if math.isfinite(value) else IMPOSSIBLE, ranks[row]),
            [
                Logprob(token, logprob, place + 1)
                for place, (token, logprob) in enumerate(zip(ids, values, strict=True))
                if place < counts[row] and math.isfinite(logprob)
            ],
        )
        for row, (value, ids, values) in enumerate(rows)
    ]
