"""Random draws with temperature, min-p, top-k and top-p, applied in that order, as in vLLM.

A token's weight is exp((logit - highest logit) / temperature). Each filter keeps the weights
from some cutoff up, so ties are kept together. Weights below (1 - top_p) / V of the total add up
to less than 1 - top_p and cannot be in the nucleus, so only the few above that are sorted.

The draw is an exponential race, first between groups of tokens and then inside the winner. That
is exact, needs a few hundred random numbers rather than V, and, unlike an inverse CDF, rarely
changes its answer when batching changes the logits' last bits.
"""

import struct
from collections.abc import Sequence
from hashlib import shake_128
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.protocol.engine import SamplingParams

Floats: TypeAlias = npt.NDArray[np.float32]

GROUP = 256
# Most nuclei end above this weight, and few tokens reach it, so it is tried first.
_LIKELY = 1e-3


def race_times(states: Sequence[SamplingState], vocab_size: int) -> Floats:
    """Exponential variates that depend on seed and position alone: [rows, GROUP + groups]."""
    count = GROUP + -(-vocab_size // GROUP)
    keys = (struct.pack("<QQ", state.seed, state.position) for state in states)
    bits = np.frombuffer(b"".join(shake_128(key).digest(4 * count) for key in keys), "<u4")
    # In float64 this stays below 1, so that no time is zero.
    times: Floats = (-np.log((bits + 0.5) * 2.0**-32)).astype(np.float32)
    return times.reshape(len(states), count)


def draw_on_host(logits: Floats, params: SamplingParams, times: Floats) -> tuple[int, float]:
    """One row's token and cutoff. NumPy on a row that stays in cache beats torch on a CPU."""
    padded = np.zeros(-(-len(logits) // GROUP) * GROUP, np.float32)
    weights = padded[: len(logits)]
    np.subtract(logits, logits.max(), out=weights)
    if params.temperature != 1:
        weights *= np.float32(1 / params.temperature)
    np.exp(weights, out=weights)
    cutoff = _cutoff(weights, params)
    if cutoff > 0:
        weights *= weights >= cutoff
    groups = padded.reshape(-1, GROUP)
    group = int((np.einsum("ij->i", groups) / times[GROUP:]).argmax())
    return group * GROUP + int((groups[group] / times[:GROUP]).argmax()), cutoff


def _cutoff(weights: Floats, params: SamplingParams) -> float:
    cutoff = float(np.float32(params.min_p))
    if 0 < params.top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -params.top_k)[-params.top_k]))
    if params.top_p == 1:
        return cutoff
    kept = weights[weights >= cutoff] if cutoff > 0 else weights
    total = float(kept.sum())
    floor = min((1 - params.top_p) * total / len(weights), 1.0)
    for least in (max(floor, _LIKELY), floor):
        head = np.sort(kept[kept >= least])[::-1]
        last = int(head.cumsum(dtype=np.float64).searchsorted(params.top_p * total))
        if last < len(head):
            return float(head[last])
    return max(cutoff, floor)  # Rounding left the sum short.


def draw_batched(
    logits: Tensor, params: Sequence[SamplingParams], times: Floats
) -> tuple[Tensor, Tensor]:
    """What `draw_on_host` gives, for all rows at once on the logits' device."""
    vocab_size = logits.shape[1]
    top_ks = [p.top_k if 0 < p.top_k < vocab_size else 0 for p in params]
    table = [(1 / p.temperature, p.min_p, p.top_p, k) for p, k in zip(params, top_ks, strict=True)]
    settings = torch.tensor(table, dtype=torch.float32).to(logits.device, non_blocking=True)
    coldness, cutoff, top_p, top_k = settings[:, :, None].unbind(1)
    weights = (logits - logits.amax(1, keepdim=True)).mul_(coldness).exp_()
    if any(top_ks):
        kth = weights.topk(max(top_ks)).values.gather(1, (top_k.long() - 1).clamp_(min=0))
        cutoff = torch.maximum(cutoff, kth * (top_k > 0))
    if any(top_ks) or any(p.min_p for p in params):
        weights.masked_fill_(weights < cutoff, 0)
    if any(p.top_p < 1 for p in params):
        cutoff = torch.maximum(cutoff, _nucleus_cutoffs(weights, top_p))
        weights.masked_fill_(weights < cutoff, 0)
    if vocab_size % GROUP:
        weights = F.pad(weights, (0, -vocab_size % GROUP))
    groups = weights.view(len(params), -1, GROUP)
    race = torch.from_numpy(times).to(logits.device, non_blocking=True)
    group = (groups.sum(2) / race[:, GROUP:]).argmax(1)
    members = groups[torch.arange(len(params), device=logits.device), group]
    return group * GROUP + (members / race[:, :GROUP]).argmax(1), cutoff[:, 0]


def _nucleus_cutoffs(weights: Tensor, top_p: Tensor) -> Tensor:
    total = weights.sum(1, keepdim=True)
    floor = ((1 - top_p) * total / weights.shape[1]).clamp_(max=1)
    sizes = (weights >= floor).sum(1, keepdim=True).masked_fill_(top_p == 1, 1).clamp_(min=1)
    head = weights.topk(int(sizes.max())).values
    last = (head.cumsum(1) < top_p * total).sum(1, keepdim=True)
    return head.gather(1, torch.minimum(last, sizes - 1)).masked_fill_(top_p == 1, 0)
