"""Dense layers whose weights have 8 bits.

A small step is bound by reading the weights, so they are widened in registers. A large one is bound
by arithmetic, which cuBLAS does best, so they are widened into a scratch for it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Linear
from render_serve.kernels.triton_backend.products import fp8_tile, in_order, product, widen
from render_serve.kernels.triton_backend.tiles import ceil_div

# The scratch moves three more bytes for each weight. On paper, an H100 multiplies about 350 tokens
# in that time.
_MOST_TOKENS = 512
_SCRATCH_BYTES = 128 << 20
_MOST_SPANS = tl.constexpr(8)


@triton.jit(do_not_specialize=["tokens", "passes"])
def _multiply(
    x, codes, scales, bias, out, tokens, outputs, passes,
    INPUTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid's last axis cuts the inputs into spans. `out` is [spans, tokens, outputs]."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    span = tl.program_id(2)
    line = (column % outputs).to(tl.int64)  # Spare columns read real data that is never stored.
    begin = span * passes * DEPTH
    end = tl.minimum(begin + passes * DEPTH, INPUTS)
    result = product(
        x + token * INPUTS, token < tokens, codes + line * INPUTS, scales + line, outputs,
        begin, end, INPUTS, GROUP, DEPTH, STAGES,
    )  # fmt: skip
    if bias is not None:
        result += tl.load(bias + line, span == 0, 0.0).to(tl.float32)[None, :]
    target = out + (span * tokens + token)[:, None] * outputs + column[None, :]
    live = (token < tokens)[:, None] & (column < outputs)[None, :]
    tl.store(target, result.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["spans"])
def _add_spans(parts, out, outputs, spans, COLUMNS: tl.constexpr):
    """Sums in a fixed order. Atomics would save this pass, but give other bits on each run."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cell, live = tl.program_id(0) * outputs + column, column < outputs
    size = tl.num_programs(0) * outputs  # Only small products are cut, so 32 bits do.
    total = tl.zeros((COLUMNS,), tl.float32)
    for span in tl.static_range(_MOST_SPANS):  # Unrolled, so that the loads wait together.
        total += tl.load(parts + span * size + cell, live & (span < spans), 0.0)
    tl.store(out + cell, total.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["first", "outputs"])
def _expand(
    codes, scales, out, first, outputs,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Scales and widens the lines from `first` on, in runs of 32 weights that share a scale."""
    row = tl.program_id(0).to(tl.int64)
    line = first + row
    cell = tl.program_id(1) * RUNS * 32 + tl.arange(0, RUNS * 32)[None, :]
    stored = tl.load(codes + line * INPUTS + cell, cell < INPUTS, 0)
    values = widen(in_order(stored, INPUTS, GROUP), tl.float32)
    if GROUP:
        run = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * 32
        scale = tl.load(scales + run // GROUP * outputs + line, run < INPUTS, 0.0)
        values = tl.reshape(tl.reshape(values, (RUNS, 32)) * scale, cell.shape)
    else:
        values *= tl.load(scales + line)
    tl.store(out + row * INPUTS + cell, values.to(out.dtype.element_ty), cell < INPUTS)


def fp8_linear(x: Tensor, layer: Linear, processors: int) -> Tensor:
    x, codes = x.contiguous(), layer.weight.view(torch.int8)
    tokens, (outputs, inputs) = x.shape[0], codes.shape
    out = x.new_empty((tokens, outputs))
    if tokens > _MOST_TOKENS:
        _through_scratch(x, codes, layer, out)
        return out

    tile = fp8_tile(tokens, x.dtype, layer.group)
    tiles = ceil_div(tokens, tile.rows), ceil_div(outputs, tile.columns)
    # A multiprocessor needs several of the smallest programs to keep enough loads in flight.
    wanted = processors * {16: 3, 64: 2, 128: 1}[tile.rows]
    shortest = max(512, 16 * tile.rows)  # A span's sums then move half the bytes of its weights.
    spans = min(wanted // (tiles[0] * tiles[1]), inputs // shortest, _MOST_SPANS.value)
    passes = ceil_div(inputs, max(spans, 1) * tile.depth)
    spans = ceil_div(inputs, passes * tile.depth)
    parts = out if spans == 1 else x.new_empty((spans, tokens, outputs), dtype=torch.float32)
    _multiply[(*tiles, spans)](
        x, codes, layer.scales, layer.bias, parts, tokens, outputs, passes,
        INPUTS=inputs, GROUP=layer.group, ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    if spans > 1:
        _add_spans[(tokens, ceil_div(outputs, 512))](parts, out, outputs, spans, COLUMNS=512)
    return out


def _through_scratch(x: Tensor, codes: Tensor, layer: Linear, out: Tensor) -> None:
    outputs, inputs = codes.shape
    pieces = ceil_div(codes.numel() * x.element_size(), _SCRATCH_BYTES)
    lines = ceil_div(outputs, pieces * 256) * 256  # Whole tiles for cuBLAS.
    scratch = x.new_empty((min(lines, outputs), inputs))
    for first in range(0, outputs, lines):
        piece, weight = slice(first, first + lines), scratch[: outputs - first]
        _expand[(weight.shape[0], ceil_div(inputs, 64 * 32))](
            codes, layer.scales, weight, first, outputs, INPUTS=inputs, GROUP=layer.group, RUNS=64
        )
        if layer.bias is None:
            torch.mm(x, weight.T, out=out[:, piece])
        else:
            torch.addmm(layer.bias[piece], x, weight.T, out=out[:, piece])
