"""Random draws with temperature, min-p, top-k and top-p, applied in that order, as in vLLM.

A token's weight is exp((logit - highest logit) / temperature). Each filter keeps the weights
from some cutoff up, so ties are kept together. Weights below (1 - top_p) / V of the total add up
to less than 1 - top_p and cannot be in the nucleus, so only the few above that are sorted.

The draw is an exponential race, first between groups of tokens and then inside the winner. That
is exact, needs a few hundred random numbers rather than V, and, unlike an inverse CDF, rarely
changes its answer when batching changes the logits' last bits.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor
from xxhash import xxh3_64_digest

from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.protocol.sampling import SamplingParams

Floats: TypeAlias = npt.NDArray[np.float32]

GROUP = 256
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def race_times(states: Sequence[SamplingState], vocab_size: int) -> Floats:
    """Exponential variates that depend on seed and position alone: [rows, GROUP + groups]."""
    keys = b"".join(
        xxh3_64_digest(state.position.to_bytes(8, "little"), state.seed) for state in states
    )
    steps = np.arange(GROUP + -(-vocab_size // GROUP), dtype=np.uint64) * np.uint64(_GOLDEN)
    bits = _mix(np.frombuffer(keys, "<u8")[:, None] + steps) >> np.uint64(12)
    # Strictly between 0 and 1, and fine-grained near both ends, so rare tokens get their share.
    uniform = (bits.astype(np.float64) + 0.5) * 2.0**-52
    times: Floats = (-np.log(uniform)).astype(np.float32)
    return times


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
    head = np.sort(kept[kept >= floor])[::-1]
    if len(head) == 0:  # The logits were not numbers.
        return cutoff
    last = int(head.cumsum(dtype=np.float64).searchsorted(params.top_p * total))
    return float(head[min(last, len(head) - 1)])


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
