"""Changes to the logits that can change the likeliest token: bias, penalties and bans."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from render_serve.engine_worker.sampling.state import SamplingState

Rows: TypeAlias = Sequence[tuple[int, SamplingState]]


def adjust(logits: Tensor, rows: Rows) -> None:
    """Changes the given rows in place. Only grammars touch more than a few columns."""
    _add_bias(logits, rows)
    _penalize(logits, rows)
    _ban(logits, rows)


def _move(values: npt.NDArray[Any], logits: Tensor) -> Tensor:
    return torch.from_numpy(values).to(logits.device, non_blocking=True)


def _add_bias(logits: Tensor, rows: Rows) -> None:
    if biased := [(row, *state.bias) for row, state in rows if state.params.logit_bias]:
        cells = [ids + row * logits.shape[1] for row, ids, _ in biased]
        index = _move(np.concatenate(cells), logits)
        biases = _move(np.concatenate([values for _, _, values in biased]), logits)
        logits.put_(index, logits.take(index) + biases)


def _penalize(logits: Tensor, rows: Rows) -> None:
    cells, factors, costs = [], [], []
    for row, state in rows:
        if state.seen and state.seen.tokens:
            params, counts = state.params, np.array(state.seen.counts)
            cells.append(np.array(state.seen.tokens) + row * logits.shape[1])
            factors.append(np.full(len(counts), params.repetition_penalty, np.float32))
            costs.append(
                params.frequency_penalty * counts + params.presence_penalty * np.sign(counts)
            )
    if cells:
        index, factor, cost = (_move(np.concatenate(x), logits) for x in (cells, factors, costs))
        values = logits.take(index)
        logits.put_(index, torch.where(values > 0, values / factor, values * factor) - cost)


def _ban(logits: Tensor, rows: Rows) -> None:
    cells = []
    for row, state in rows:
        early = state.too_early
        if state.grammar and state.grammar.active:
            allowed = state.grammar.allowed()
            if len(early):
                going_on = allowed.copy()
                going_on[early] = False
                # Where the grammar can only end, it wins over `min_tokens`.
                allowed = going_on if going_on.any() else allowed
            logits[row].masked_fill_(_move(~allowed, logits), -torch.inf)
        elif 0 < len(early) < logits.shape[1]:
            cells.append(early + row * logits.shape[1])
    if cells:
        index = _move(np.concatenate(cells), logits)
        logits.put_(index, logits.new_full(index.shape, -torch.inf))
