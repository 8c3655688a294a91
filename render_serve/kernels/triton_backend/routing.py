"""Chooses each token's experts."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Batch, Routing
from render_serve.kernels.triton_backend.tiles import ceil_div, power_of_two

_ROWS = 4


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def _route(
    logits, bias, slots, weights, chosen, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    rank = tl.arange(0, RANKS)[None, :]
    real = tl.load(slots + token, token < tokens, -1) >= 0
    scores = tl.load(logits + token * EXPERTS + expert, real & (expert < EXPERTS), 0.0)
    scores = tl.where(expert < EXPERTS, scores.to(tl.float32), float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(scores)
    merit = scores
    if bias is not None:
        merit += tl.load(bias + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # Even NaN must give distinct, real experts: later kernels turn them into addresses.
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), float("-inf"))

    picks = tl.zeros((ROWS, RANKS), tl.int32)
    shares = tl.zeros((ROWS, RANKS), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(merit == tl.max(merit, 1)[:, None], expert, COLUMNS), 1)[:, None]
        share = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        picks = tl.where(rank == place, best, picks)
        shares = tl.where(rank == place, share, shares)
        merit = tl.where(expert == best, float("-inf"), merit)
    if RENORMALIZE:
        shares /= tl.sum(shares, 1)[:, None]
    live = (token < tokens) & (rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, tl.where(real, shares, 0.0), live)
    tl.store(chosen + token * TOP_K + rank, tl.where(real, picks, -1), live)


def route(logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, routing.top_k), dtype=torch.float32)
    chosen = logits.new_empty((tokens, routing.top_k), dtype=torch.int32)
    _route[(ceil_div(tokens, _ROWS),)](
        logits.contiguous(), routing.bias, batch.slots, weights, chosen, tokens,
        EXPERTS=experts, TOP_K=routing.top_k, SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize, ROWS=_ROWS, COLUMNS=power_of_two(experts),
        RANKS=power_of_two(routing.top_k),
    )  # fmt: skip
    return weights, chosen
