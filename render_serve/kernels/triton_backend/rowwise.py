"""Kernels that make one pass over each token: norms, activations, and RoPE with the KV write."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Batch, KVCache
from render_serve.kernels.triton_backend.tiles import ceil_div, power_of_two


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x, residual, weight, bias, out, rows, token_stride, eps, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < SIZE)
    source = x + row // HEADS * token_stride + row % HEADS * SIZE + column
    values = tl.load(source, live, 0.0).to(tl.float32)
    if residual is not None:
        values = tl.load(residual + row * SIZE + column, live, 0.0) + values * scale
        tl.store(residual + row * SIZE + column, values, live)
    if bias is not None:
        values = tl.where(live, values - (tl.sum(values, 1) / SIZE)[:, None], 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    values *= tl.load(weight + column, column < SIZE, 0.0)
    if bias is not None:
        values += tl.load(bias + column, column < SIZE, 0.0)
    tl.store(out + row * SIZE + column, values.to(out.dtype.element_ty), live)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """LayerNorm if there is a `bias`, else RMSNorm.

    `x` is [T, size] or [T, heads, size], and may be strided over T.
    """
    size = x.shape[-1]
    rows, columns = x.numel() // size, power_of_two(size)
    together = max(1, 1024 // columns)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    _norm[(ceil_div(rows, together),)](
        x, residual, weight, bias, out, rows, x.stride(0), float(eps), float(scale),
        HEADS=rows // len(x), SIZE=size, ROWS=together, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip
    return out


@triton.jit
def _activate(x, out, GATED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < WIDTH
    if GATED:
        gate = tl.load(x + token * 2 * WIDTH + column, live, 0.0).to(tl.float32)
        up = tl.load(x + token * 2 * WIDTH + WIDTH + column, live, 0.0).to(tl.float32)
        result = gate * tl.sigmoid(gate) * up
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y).
        value = tl.load(x + token * WIDTH + column, live, 0.0).to(tl.float32)
        result = value * tl.sigmoid(1.59576912 * (value + 0.044715 * value * value * value))
    tl.store(out + token * WIDTH + column, result.to(out.dtype.element_ty), live)


def activate(x: Tensor, gated: bool) -> Tensor:
    """SwiGLU if `gated`, else GELU in its tanh form."""
    tokens, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty((tokens, width))
    grid = (tokens, ceil_div(width, 1024))
    _activate[grid](x.contiguous(), out, GATED=gated, WIDTH=width, COLUMNS=1024)
    return out


@triton.jit
def _rotate(source, target, cos, sin, live, HALF: tl.constexpr):
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + HALF, live, 0.0).to(tl.float32)
    tl.store(target, (low * cos - high * sin).to(target.dtype.element_ty), live)
    tl.store(target + HALF, (high * cos + low * sin).to(target.dtype.element_ty), live)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_cache(
    q, k, v, out, cos_sin, keys, values, positions, slots, q_stride, k_stride, v_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program takes one KV head of one token, with the query heads that share it."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    size = 2 * HALF
    column = tl.arange(0, COLUMNS)[None, :]
    inside = column < HALF
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * size + column
    cos = tl.load(angles, inside, 0.0)
    sin = tl.load(angles + HALF, inside, 0.0)

    member = tl.arange(0, ROWS)[:, None]
    cell = (head * GROUP + member) * size + column
    target = out + token * (KV_HEADS * GROUP * size) + cell
    _rotate(q + token * q_stride + cell, target, cos, sin, inside & (member < GROUP), HALF)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        place = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * size + column
        _rotate(k + token * k_stride + head * size + column, keys + place, cos, sin, inside, HALF)
        value = v + token * v_stride + head * size + column
        tl.store(values + place, tl.load(value, inside, 0.0), inside)
        tl.store(values + place + HALF, tl.load(value + HALF, inside, 0.0), inside)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
) -> Tensor:
    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    out = q.new_empty(q.shape)
    slots, _ = batch.pages(cache)
    _rope_and_cache[(tokens, kv_heads)](
        q, k, v, out, cos_sin, cache.keys, cache.values, batch.positions, slots,
        q.stride(0), k.stride(0), v.stride(0),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, HALF=size // 2, PAGE=cache.block_size,
        ROWS=power_of_two(heads // kv_heads), COLUMNS=power_of_two(size // 2), num_warps=1,
    )  # fmt: skip
    return out
