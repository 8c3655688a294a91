"""Adapters as two products: down to each adapter's rank, then up and into the layer's output.

Tokens are not sorted. A program takes a tile of neighbours, and makes one pass for each adapter
that it finds there, with the other rows masked. Adapters are dealt out to a few lanes of programs,
so that a tile with many does not run them one after another. No launch depends on which adapters a
step uses, and a program that finds none reads nothing more.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Lora
from render_serve.kernels.triton_backend.tiles import ceil_div, dot

_RANKS = tl.constexpr(16)  # In one pass of the second product.


@dataclass(frozen=True, slots=True, eq=False)
class _Packed(Lora):
    """Adapters lie end to end with no padding: `down` is [ranks, P, in] and `up` [ranks, out]."""

    starts: Tensor  # Int32 [N], where each begins.
    highest: int


def pack_lora(lora: Lora, device: torch.device, dtype: torch.dtype) -> Lora:
    ranks = lora.ranks.tolist()
    down = torch.cat([lora.down[n, :, :rank].transpose(0, 1) for n, rank in enumerate(ranks)])
    up = torch.cat([lora.up[n, :, :rank].T for n, rank in enumerate(ranks)])
    down, up = (tensor.to(device, dtype).contiguous() for tensor in (down, up))
    starts = (lora.ranks.cumsum(0) - lora.ranks).to(device, torch.int32)
    return _Packed(down, up, lora.ranks.to(device), tuple(lora.sizes), starts, max(ranks))


@triton.jit
def _tile(adapters, tokens, lanes, ROWS: tl.constexpr):
    """This program's tokens, and the adapters among theirs that fall to its lane, or else -1."""
    token = tl.program_id(0) // lanes * ROWS + tl.arange(0, ROWS)
    adapter = tl.load(adapters + token, token < tokens, -1)
    return token.to(tl.int64), tl.where(adapter % lanes == tl.program_id(0) % lanes, adapter, -1)


@triton.jit(
    do_not_specialize=["tokens", "lanes", "parts"], do_not_specialize_on_alignment=["adapters"]
)
def _shrink(
    x, down, ranks, starts, adapters, low, tokens, lanes, parts, width,
    INPUTS: tl.constexpr, SPANS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Fills `low`, [tokens, SPANS, parts, width], with the sums over each span of the inputs."""
    token, pending = _tile(adapters, tokens, lanes, ROWS)
    depth = tl.arange(0, DEPTH)
    length = (INPUTS + SPANS * DEPTH - 1) // (SPANS * DEPTH) * DEPTH
    begin = tl.program_id(2) * length
    adapter = tl.max(pending, 0)
    while adapter >= 0:
        mine = pending == adapter
        rank, start = tl.load(ranks + adapter), tl.load(starts + adapter).to(tl.int64)
        padded = tl.cdiv(rank, _RANKS) * _RANKS  # `_grow` reads this far, and must find zeros.
        for block in range(tl.program_id(1), tl.cdiv(padded * parts, COLUMNS), tl.num_programs(1)):
            column = block * COLUMNS + tl.arange(0, COLUMNS)
            left = x + token[:, None] * INPUTS + depth[None, :]
            right = down + (start * parts + column)[None, :] * INPUTS + depth[:, None]
            real = column < rank * parts
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(begin, tl.minimum(begin + length, INPUTS), DEPTH):
                inside = first + depth < INPUTS
                inputs = tl.load(left + first, mine[:, None] & inside[None, :], 0.0)
                weights = tl.load(right + first, inside[:, None] & real[None, :], 0.0)
                total = dot(inputs, weights, total)
            row = low + (token * SPANS + tl.program_id(2)) * parts * width
            cell = column % parts * width + column // parts
            live = mine[:, None] & (column < padded * parts)[None, :]
            tl.store(row[:, None] + cell[None, :], total, live)
        pending = tl.where(mine, -1, pending)
        adapter = tl.max(pending, 0)


@triton.jit(do_not_specialize=["tokens", "lanes"], do_not_specialize_on_alignment=["adapters"])
def _grow(
    low, up, ranks, starts, adapters, out, tokens, lanes, width,
    OUTPUTS: tl.constexpr, SIZES: tl.constexpr, PARTS: tl.constexpr, SPANS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each projection has its own tiles of columns, since each has its own part of `low`."""
    token, pending = _tile(adapters, tokens, lanes, ROWS)
    part, first, end = 0, tl.program_id(1) * COLUMNS, SIZES[0]
    for index in tl.static_range(1, PARTS):
        past = first >= end
        first = tl.where(past, end + (first - end) // COLUMNS * COLUMNS, first)
        end = tl.where(past, end + SIZES[index], end)
        part += past.to(tl.int32)
    column = first + tl.arange(0, COLUMNS)
    inside = (column < end)[None, :]
    depth = tl.arange(0, _RANKS)
    adapter = tl.max(pending, 0)
    while adapter >= 0:
        mine = (pending == adapter)[:, None]
        rank, start = tl.load(ranks + adapter), tl.load(starts + adapter).to(tl.int64)
        if rank > 0:
            target = out + token[:, None] * OUTPUTS + column[None, :]
            total = tl.load(target, mine & inside, 0.0).to(tl.float32)
            left = low + (token[:, None] * SPANS * PARTS + part) * width + depth[None, :]
            for done in range(0, rank, _RANKS):
                inputs = tl.load(left + done, mine, 0.0)
                for span in tl.static_range(1, SPANS):
                    inputs += tl.load(left + span * PARTS * width + done, mine, 0.0)
                line = (done + depth)[:, None]
                right = up + (start + line) * OUTPUTS + column[None, :]
                weights = tl.load(right, (line < rank) & inside, 0.0)
                total = dot(inputs.to(weights.dtype), weights, total)
            tl.store(target, total.to(out.dtype.element_ty), mine & inside)
        pending = tl.where(pending == adapter, -1, pending)
        adapter = tl.max(pending, 0)


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, adapters: Tensor | None, processors: int
) -> Tensor:
    assert isinstance(lora, _Packed)
    if adapters is None or not lora.highest:
        return out
    (tokens, inputs), parts = x.shape, len(lora.sizes)
    width = ceil_div(lora.highest, _RANKS.value) * _RANKS.value
    in_float32 = x.dtype == torch.float32
    rows = 16 if tokens <= 16 or in_float32 else 64
    tiles = ceil_div(tokens, rows)
    # The first product has few tiles, so its inputs are cut into spans to occupy more of the chip.
    # With many tokens and high ranks, summing the spans would cost more than that gains.
    spans = 8 if tokens <= 16 else 4 if tokens <= 1024 or width <= 32 else 1

    def count_lanes(programs: int) -> int:
        room = min(max(8 * processors // (tiles * programs), 2), rows)
        return min(room, tokens, lora.ranks.shape[0])

    low = x.new_empty((tokens, spans, parts, width), dtype=torch.float32)
    blocks = min(ceil_div(parts * width, 32), 8)  # A high rank must not slow steps without it.
    lanes = count_lanes(blocks * spans)
    _shrink[(tiles * lanes, blocks, spans)](
        x.contiguous(), lora.down, lora.ranks, lora.starts, adapters, low,
        tokens, lanes, parts, width, INPUTS=inputs, SPANS=spans, ROWS=rows, COLUMNS=32,
        DEPTH=32 if in_float32 else 128 if rows == 16 else 64, num_stages=4,
    )  # fmt: skip
    blocks = sum(ceil_div(size, 128) for size in lora.sizes)
    lanes = count_lanes(blocks)
    _grow[(tiles * lanes, blocks)](
        low, lora.up, lora.ranks, lora.starts, adapters, out, tokens, lanes, width,
        OUTPUTS=out.shape[1], SIZES=lora.sizes, PARTS=parts, SPANS=spans, ROWS=rows, COLUMNS=128,
        num_stages=2, num_warps=4 if rows == 16 else 8,
    )  # fmt: skip
    return out
