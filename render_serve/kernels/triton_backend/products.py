"""The loop of a matrix product, over weights of the activations' type or of 8 bits.

An 8-bit weight reaches a kernel as int8, since Triton has no E4M3 type before Ada.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from render_serve.kernels.triton_backend.tiles import INTERPRETED, Tile, dot

_COMPILED = tl.constexpr(not INTERPRETED)


def lay_out(values: Tensor, scales: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Puts an `Fp8` weight in the order in which the kernels read it.

    Scales become [..., groups, out], so that a tile's are neighbours. Of each 64 inputs, a tensor
    core takes every fourth pair from one thread. With those pairs side by side, a thread reads 16
    bytes at a time instead of 2.
    """
    if values.shape[-1] % 64 == 0 and group % 64 == 0:
        pairs = values.view(torch.int16).reshape(-1, 8, 4)
        values = pairs.mT.reshape(*values.shape[:-1], -1).view(values.dtype)
    return values, scales.mT.contiguous()


@triton.jit
def in_order(codes, INPUTS: tl.constexpr, GROUP: tl.constexpr):
    """Undoes `lay_out` on [lines, inputs]. Ahead of a product, it compiles to nothing."""
    if INPUTS % 64 == 0 and GROUP % 64 == 0:
        pairs = tl.reshape(codes, (codes.shape[0], codes.shape[1] // 64, 4, 8, 2))
        codes = tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), codes.shape)
    return codes


def fp8_tile(rows: float, dtype: torch.dtype, group: int) -> Tile:
    """For up to `rows` rows. One pass of the loop must stay within one group of scales."""
    if dtype == torch.float32:
        tile = Tile(16, 64, warps=4, stages=2, depth=64)
    elif rows <= 16:
        tile = Tile(16, 64, warps=4, stages=5, depth=128)
    elif rows <= 64:
        tile = Tile(64, 128, warps=8, stages=3, depth=128)
    else:
        tile = Tile(128, 128, warps=8, stages=3, depth=64)
    return tile._replace(depth=group & -group) if group % tile.depth else tile


@triton.jit
def widen(codes, dtype: tl.constexpr):
    """E4M3 to `dtype`. Every finite value is exact in each of our types."""
    if _COMPILED and cuda_capability_geq(8, 9):
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # In float16's places, the same fields make 1/256 of the value, subnormal or not.
        half = ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    if dtype == tl.bfloat16:  # By way of float32, two values take one instruction.
        half = half.to(tl.float32)
    return half.to(dtype)


@triton.jit
def product(
    rows, taken, lines, scales, scale_stride, begin, end,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each row times each line of weights, over the inputs from `begin` to `end`, in float32.

    `rows` and `lines` point to where each one starts, and `scales`, unless it is None, to each
    line's first scale. Only the rows that are `taken` are read, but every line is.
    """
    depth = tl.arange(0, DEPTH)
    left = rows[:, None] + depth[None, :]
    right = lines[:, None] + depth[None, :]
    # Hopper's tensor cores take only their first operand from registers, where weights are
    # widened. So with 8-bit weights the sums are kept transposed.
    if scales is None:
        total = tl.zeros((rows.shape[0], lines.shape[0]), tl.float32)
    else:
        total = tl.zeros((lines.shape[0], rows.shape[0]), tl.float32)
    for first in tl.range(begin, end, DEPTH, num_stages=STAGES):
        inside = first + depth < INPUTS if INPUTS % DEPTH else tl.full((DEPTH,), True, tl.int1)
        inputs = tl.load(left + first, taken[:, None] & inside[None, :], 0.0)
        weights = tl.load(right + first, inside[None, :], 0)
        if scales is None:
            total = dot(inputs, tl.trans(weights), total)
        else:
            wide = widen(in_order(weights, INPUTS, GROUP), inputs.dtype)
            if GROUP:
                part = dot(wide, tl.trans(inputs), tl.zeros_like(total))
                total += part * tl.load(scales + first // GROUP * scale_stride)[:, None]
            else:
                total = dot(wide, tl.trans(inputs), total)
    if scales is not None:
        if not GROUP:
            total *= tl.load(scales)[:, None]
        total = tl.trans(total)
    return total
