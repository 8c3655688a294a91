"""The experts as two grouped GEMMs, with the activation and the routing weights fused in.

A pair is one token's choice of one expert, numbered `token * top_k + rank`. The pairs are listed
by expert, and each program finds its own tile of that list, so the host never learns the counts.
An expert that nobody chose is never read.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Experts
from render_serve.kernels.triton_backend.products import fp8_tile, product
from render_serve.kernels.triton_backend.tiles import Tile, ceil_div, power_of_two

# This many row tiles run side by side, so that they find an expert's weights in the L2 cache.
_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["tokens"])
def _group(chosen, lists, counts, tokens, TOP_K: tl.constexpr, STEP: tl.constexpr):
    """Lists each expert's pairs in order. A token has an expert once, so `tokens` places do."""
    expert = tl.program_id(0)
    count = expert * 0
    for first in range(0, tokens * TOP_K, STEP):
        pair = first + tl.arange(0, STEP)
        mine = tl.load(chosen + pair, pair < tokens * TOP_K, -1) == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(lists + expert * tokens + place, pair, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x, matrices, scales, biases, weights, out, lists, counts, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, EXPERT_SLOTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Gated, it reads a row for each token; otherwise one for each pair. It writes the pairs'."""
    band_size = _BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    within = tl.program_id(0) % band_size
    tile = tl.program_id(0) // band_size * _BAND + within % _BAND
    every = tl.arange(0, EXPERT_SLOTS)
    tiles = (tl.load(counts + every, every < EXPERTS, 0) + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    place = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    taken = place < tl.load(counts + expert)
    pair = tl.load(lists + expert * tokens + place, taken, 0).to(tl.int64)
    column = within // _BAND * COLUMNS + tl.arange(0, COLUMNS)
    # Spare columns read real data that is never stored.
    if GATED:  # Gate and up lines alternate, so that one product makes both.
        source, lines = pair // TOP_K, 2 * OUTPUTS
        both = tl.arange(0, 2 * COLUMNS)
        line = (within // _BAND * COLUMNS + both // 2) % OUTPUTS + both % 2 * OUTPUTS
    else:
        source, lines = pair, OUTPUTS
        line = column % OUTPUTS
    start = expert.to(tl.int64) * lines
    groups = (INPUTS + GROUP - 1) // GROUP if GROUP else 1
    own = None if scales is None else scales + start * groups + line
    result = product(
        x + source * INPUTS, taken, matrices + (start + line) * INPUTS, own, lines, 0, INPUTS,
        INPUTS, GROUP, DEPTH, STAGES,
    )  # fmt: skip
    if biases is not None:
        result += tl.load(biases + start + line).to(tl.float32)[None, :]
    if GATED:
        result, up = tl.split(tl.reshape(result, (ROWS, COLUMNS, 2)))
    if not GATED:
        result *= tl.load(weights + pair)[:, None]
    elif LIMIT is None:
        result = result * tl.sigmoid(result) * up
    else:
        result = tl.minimum(result, LIMIT)
        result = result * tl.sigmoid(1.702 * result) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    live = taken[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + pair[:, None] * OUTPUTS + column[None, :], result.to(out.dtype.element_ty), live)


@triton.jit
def _combine(parts, chosen, out, TOP_K: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """Sums in a fixed order. Atomics would save this pass, but give other bits on each run."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        live = (column < SIZE) & (tl.load(chosen + pair) >= 0)
        total += tl.load(parts + pair * SIZE + column, live, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, total.to(out.dtype.element_ty), column < SIZE)


def moe(x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
    x, weights, chosen = x.contiguous(), weights.contiguous(), chosen.contiguous()
    (tokens, top_k), (count, size, width) = chosen.shape, experts.down.shape
    pairs = tokens * top_k
    lists, counts = chosen.new_empty((count, tokens)), chosen.new_empty(count)
    _group[(count,)](chosen, lists, counts, tokens, TOP_K=top_k, STEP=2048, num_warps=8)

    if experts.down_scales is None:
        tile = _tile(pairs / count, x.dtype)
    else:  # Some experts get twice the mean.
        tile = fp8_tile(2 * pairs / count, x.dtype, experts.group)
    row_tiles = min(pairs, pairs // tile.rows + count)
    bands = ceil_div(row_tiles, _BAND.value) * _BAND.value

    def project(
        inputs: Tensor, matrices: Tensor, scales: Tensor | None, biases: Tensor | None, gated: bool
    ) -> Tensor:
        matrices = matrices if scales is None else matrices.view(torch.int8)
        outputs, columns = (width, tile.columns // 2) if gated else (size, tile.columns)
        limit = experts.swiglu_limit if gated else None
        out = x.new_empty((pairs, outputs))
        _project[(bands * ceil_div(outputs, columns),)](
            inputs, matrices, scales, biases, weights, out, lists, counts, tokens,
            EXPERTS=count, TOP_K=top_k, INPUTS=inputs.shape[1], OUTPUTS=outputs, GATED=gated,
            LIMIT=None if limit is None else float(limit), EXPERT_SLOTS=power_of_two(count),
            GROUP=experts.group, ROWS=tile.rows, COLUMNS=columns, DEPTH=tile.depth,
            STAGES=tile.stages, num_warps=tile.warps,
        )  # fmt: skip
        return out

    hidden = project(x, experts.gate_up, experts.gate_up_scales, experts.gate_up_bias, gated=True)
    parts = project(hidden, experts.down, experts.down_scales, experts.down_bias, gated=False)
    out = torch.empty_like(x)
    _combine[(tokens, ceil_div(size, 1024))](
        parts, chosen, out, TOP_K=top_k, SIZE=size, COLUMNS=1024
    )
    return out


def _tile(rows_per_expert: float, dtype: torch.dtype) -> Tile:
    """With few rows the weights are the cost: many narrow programs keep their loads in flight."""
    if dtype == torch.float32:
        return Tile(16, 64, warps=4, stages=2, depth=32)
    if rows_per_expert <= 8:
        return Tile(16, 64, warps=4, stages=4, depth=128)
    if rows_per_expert <= 64:
        return Tile(64, 128, warps=4, stages=4, depth=64)
    return Tile(128, 128, warps=8, stages=3, depth=64)
