"""Random draws with temperature, min-p, top-k and top-p, applied in that order, as in vLLM.

A token's weight is exp((logit - highest logit) / temperature). Each filter keeps the weights
from some cutoff up, so ties are kept together. Weights below (1 - top_p) / V of the total add up
to less than 1 - top_p and cannot be in the nucleus, so a search may leave them out.

The draw is an exponential race, first between groups of tokens and then inside the winner. That
is exact, needs a few hundred random numbers rather than V, and, unlike an inverse CDF, rarely
changes its answer when batching changes the logits' last bits.

A draw gives int32 [3, rows]: the tokens; the same, but -1 where the row's highest logit is not
finite; and, in `reported` rows, the float32 bits of a logit below which nothing was kept.
"""

import math
import struct
from hashlib import shake_128
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.kernels.transfers import upload

Floats: TypeAlias = npt.NDArray[np.float32]
Settings: TypeAlias = npt.NDArray[np.void]

SETTINGS = np.dtype(
    [
        ("seed", "<u8"),
        ("position", "<u8"),
        ("coldness", "<f4"),  # 1 / temperature, or 0 to take the likeliest token.
        ("min_p", "<f4"),
        ("top_p", "<f4"),
        ("top_k", "<i4"),  # Off, unless it is between 0 and the vocabulary's size.
        ("reported", "<i8"),
    ]
)
GROUP = 256
# Most nuclei end above this weight, and few tokens reach it, so it is tried first.
_LIKELY = 1e-3


def pack_settings(
    seed: int, coldness: float, min_p: float, top_p: float, top_k: int, reported: bool
) -> bytes:
    """One row of `SETTINGS`, at position 0."""
    filters = (min_p, top_p, min(top_k, 2**31 - 1))
    return struct.pack("<QQfffiq", seed % (1 << 64), 0, coldness, *filters, reported)


def race_times(settings: Settings, vocab_size: int) -> Floats:
    """Exponential variates that depend on seed and position alone: [rows, GROUP + groups]."""
    count = GROUP + -(-vocab_size // GROUP)
    rows = settings.tobytes()
    keys = (rows[start : start + 16] for start in range(0, len(rows), SETTINGS.itemsize))
    bits = np.frombuffer(b"".join(shake_128(key).digest(4 * count) for key in keys), "<u4")
    # In float64 this stays below 1, so that no time is zero.
    times: Floats = (-np.log((bits + 0.5) * 2.0**-32)).astype(np.float32)
    return times.reshape(len(settings), count)


def draw_on_host(logits: Tensor, settings: Settings) -> Tensor:
    """NumPy on a row that stays in cache beats torch on a CPU."""
    rows, plain = logits.numpy(), settings.tolist()
    random = [row for row, one in enumerate(plain) if one[2]]
    race = iter(race_times(settings[random], rows.shape[1]) if random else ())
    drawn = np.zeros((3, len(rows)), np.int32)
    for row, (_, _, coldness, min_p, top_p, top_k, reported) in enumerate(plain):
        values = rows[row]
        token = values.argmax()
        highest, cutoff = values[token], 0.0
        times = next(race) if coldness else None
        if (finite := math.isfinite(highest)) and times is not None:
            padded = np.zeros(-(-rows.shape[1] // GROUP) * GROUP, np.float32)
            weights: Floats = np.subtract(values, highest, out=padded[: rows.shape[1]])
            if coldness != 1:
                weights *= np.float32(coldness)
            np.exp(weights, out=weights)
            if cutoff := _cutoff(weights, min_p, top_k, top_p):
                weights *= weights >= cutoff
            groups = padded.reshape(-1, GROUP)
            group = int((np.einsum("ij->i", groups) / times[GROUP:]).argmax())
            token = group * GROUP + int((groups[group] / times[:GROUP]).argmax())
        drawn[0, row], drawn[1, row] = token, token if finite else -1
        if reported:
            drawn.view(np.float32)[2, row] = values[weights > 0].min() if cutoff else -np.inf
    return torch.from_numpy(drawn)


def _cutoff(weights: Floats, min_p: float, top_k: int, top_p: float) -> float:
    cutoff = min_p
    if 0 < top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -top_k)[-top_k]))
    if top_p == 1:
        return cutoff
    kept = weights[weights >= cutoff] if cutoff > 0 else weights
    total = float(kept.sum())
    floor = min((1 - top_p) * total / len(weights), 1.0)
    for least in (max(floor, _LIKELY), floor):
        head = np.sort(kept[kept >= least])[::-1]
        last = int(head.cumsum(dtype=np.float64).searchsorted(top_p * total))
        if last < len(head):
            return float(head[last])
    return max(cutoff, floor)  # Rounding left the sum short.


def draw_batched(logits: Tensor, settings: Settings) -> Tensor:
    """The same on any device, without waiting for it. The host makes the random numbers."""
    highest, tokens = logits.max(1)
    floors = torch.full_like(highest, -torch.inf)
    if settings["coldness"].any():
        rows, size = logits.shape
        top_ks = np.where(settings["top_k"] < size, settings["top_k"].clip(0), 0)
        columns = (settings["coldness"], settings["min_p"], settings["top_p"], top_ks)
        table = np.column_stack([*columns, race_times(settings, size)]).astype(np.float32)
        moved = upload(table, logits.device)
        coldness, cutoff, top_p, top_k, times = moved.tensor_split([1, 2, 3, 4], 1)
        weights = (logits - highest[:, None]).mul_(coldness).exp_()
        if top_ks.any():
            kth = weights.topk(int(top_ks.max())).values.gather(1, (top_k.long() - 1).clamp_(min=0))
            cutoff = torch.maximum(cutoff, kth * (top_k > 0))
        if (settings["top_p"] < 1).any():
            ranked = weights.masked_fill_(weights < cutoff, 0).sort(descending=True).values
            sums = ranked.cumsum(1)
            last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp_(max=size - 1)
            cutoff = torch.maximum(cutoff, ranked.gather(1, last) * (top_p < 1))
        dropped, random = weights < cutoff, coldness[:, 0] > 0
        groups = F.pad(weights.masked_fill_(dropped, 0), (0, -size % GROUP)).view(rows, -1, GROUP)
        group = (groups.sum(2) / times[:, GROUP:]).argmax(1)
        members = groups[torch.arange(rows, device=logits.device), group]
        drawn = group * GROUP + (members / times[:, :GROUP]).argmax(1)
        tokens = drawn.clamp_(max=size - 1).where(random, tokens)
        if settings["reported"].any():
            floors = logits.masked_fill(dropped, torch.inf).amin(1).where(random, floors)
    tokens = tokens.int()
    return torch.stack([tokens, tokens.where(highest.isfinite(), -1), floors.view(torch.int32)])
