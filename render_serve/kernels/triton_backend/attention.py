"""Paged attention, with an online softmax in base 2.

A tile's rows are (token, query head) pairs that share one KV head, so each key is read once for
the whole group. A program takes one item of a plan (see `spans`) for one KV head, and a second
kernel merges the spans of the tiles that were cut. Sequences with one new token are bound by
bandwidth and the others by arithmetic, so each kind has its own tile, plan and launch.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Batch, KVCache
from render_serve.kernels.triton_backend.spans import Cut, Plan, plan, read
from render_serve.kernels.triton_backend.tiles import Tile, ceil_div, dot, power_of_two

_LOG2_E = tl.constexpr(math.log2(math.e))
# A finite start, so that a row whose keys are all masked so far gives 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _fold(
    query, position, total, peak, mass, keys, values, table, oldest, start, stop, scale,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    MASKED: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds the keys from `start` to `stop` to each row's softmax. Unmasked, all are visible."""
    column = tl.arange(0, query.shape[1])[None, :]
    lane = tl.arange(0, KEYS)
    for first in range(start, stop, KEYS):
        at = first + lane
        live = column < SIZE
        if MASKED:
            # Slots past the context or behind the window may hold NaN, which no weight cancels.
            present = at < stop
            if WINDOW:
                present &= at >= oldest
            block = tl.load(table + at // PAGE, present, 0)
            live &= present[:, None]
        else:
            block = tl.load(table + at // PAGE)
        cell = (block.to(tl.int64) * (KV_HEADS * PAGE * SIZE) + at % PAGE * SIZE)[:, None] + column
        key = tl.load(keys + cell, live, 0.0)
        value = tl.load(values + cell, live, 0.0)
        scores = dot(query, tl.trans(key), tl.zeros((query.shape[0], KEYS), tl.float32))
        if MASKED:
            visible = at[None, :] <= position[:, None]
            if WINDOW:
                visible &= at[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        decay = tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = higher
    return total, peak, mass


@triton.jit
def _cells(
    row, offset, kv_head,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Where a sequence's rows lie in the queries, and in the result."""
    head = ((offset + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    return head[:, None] * SIZE + tl.arange(0, COLUMNS)[None, :]


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["tables"])
def _attend(
    q, keys, values, out, parts, log_masses, sinks, items, tables, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
    CAUSAL: tl.constexpr, TWO_LOOPS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    exists, sequence, offset, count, past, top, span, spans = read(
        items, tl.program_id(0) // KV_HEADS
    )
    if not exists:
        return

    row = top + tl.arange(0, ROWS)
    real = row < count * GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    live = real[:, None] & (column < SIZE)
    cell = _cells(row, offset, kv_head, KV_HEADS, GROUP, SIZE, COLUMNS)
    query = tl.load(q + cell, live, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + row % GROUP) * _LOG2_E
        peak = tl.where(span == 0, sink, peak)
        mass = tl.where(span == 0, 1.0, mass)

    if CAUSAL:
        position = past + row // GROUP
        common = past + top // GROUP + 1  # No row of the tile comes before any of these keys.
        end = past + tl.minimum((top + ROWS - 1) // GROUP + 1, count)
    else:  # Every row sees what the last token does.
        end = past + count
        common = end
        position = tl.zeros((ROWS,), tl.int32) + end - 1
    oldest = tl.maximum(common - WINDOW, 0) if WINDOW else 0
    low = oldest // KEYS
    steps = tl.cdiv(end, KEYS) - low
    start = (low + steps * span // spans) * KEYS
    stop = tl.minimum((low + steps * (span + 1) // spans) * KEYS, end)
    table = tables + sequence.to(tl.int64) * table_stride
    keys += kv_head * (PAGE * SIZE)
    values += kv_head * (PAGE * SIZE)
    if TWO_LOOPS:  # Most of a long context needs no mask.
        middle = tl.maximum(start, tl.minimum(common, stop) // KEYS * KEYS)
        total, peak, mass = _fold(
            query, position, total, peak, mass, keys, values, table, oldest, start, middle,
            scale * _LOG2_E, KV_HEADS, SIZE, PAGE, WINDOW, False, KEYS,
        )  # fmt: skip
        start = middle
    total, peak, mass = _fold(
        query, position, total, peak, mass, keys, values, table, oldest, start, stop,
        scale * _LOG2_E, KV_HEADS, SIZE, PAGE, WINDOW, True, KEYS,
    )  # fmt: skip

    mass = tl.where(mass > 0, mass, 1.0)  # Padding has no keys, and a span may show a row none.
    result = total * (1 / mass)[:, None]
    if spans == 1:
        tl.store(out + cell, result.to(out.dtype.element_ty), live)
    else:
        part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + part[:, None] * SIZE + column, result, live)
        tl.store(log_masses + part, peak + tl.log2(mass), real)


@triton.jit
def _merge(
    out, parts, log_masses, merges,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, SHARE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program takes `SHARE` of a tile's rows, and `STEP` spans at a time."""
    kv_head = tl.program_id(0) % KV_HEADS
    exists, _, offset, count, _, top, item, spans = read(merges, tl.program_id(0) // KV_HEADS)
    if not exists:
        return

    within = tl.program_id(1) * SHARE + tl.arange(0, SHARE)
    real = top + within < count * GROUP
    column = tl.arange(0, COLUMNS)
    total = tl.zeros((SHARE, COLUMNS), tl.float32)
    peak = tl.full((SHARE,), _LOWEST, tl.float32)
    mass = tl.zeros((SHARE,), tl.float32)
    for first in range(0, spans, STEP):
        span = first + tl.arange(0, STEP)[None, :]
        part = ((item + span) * KV_HEADS + kv_head) * ROWS + within[:, None]
        live = real[:, None] & (span < spans)
        logs = tl.load(log_masses + part, live, float("-inf"))
        cell = part[:, :, None] * SIZE + column[None, None, :]
        results = tl.load(parts + cell, live[:, :, None] & (column < SIZE)[None, None, :], 0.0)
        higher = tl.maximum(peak, tl.max(logs, 1))
        weights = tl.exp2(logs - higher[:, None])
        decay = tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = total * decay[:, None] + tl.sum(weights[:, :, None] * results, 1)
        peak = higher
    result = total / tl.where(real, mass, 1.0)[:, None]
    target = out + _cells(top + within, offset, kv_head, KV_HEADS, GROUP, SIZE, COLUMNS)
    tl.store(target, result.to(out.dtype.element_ty), real[:, None] & (column < SIZE)[None, :])


def attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    causal: bool,
    processors: int,
    plans: dict[Cut, Plan],
) -> Tensor:
    """`processors` counts the GPU's multiprocessors. `plans` keeps those made for this batch."""
    q = q.contiguous()
    out = torch.empty_like(q)
    size, kv_heads = q.shape[2], cache.keys.shape[1]
    _, tables = batch.pages(cache)
    for cut in cuts(q, kv_heads, batch, window, processors):
        if cut not in plans:
            plans[cut] = plan(batch, cut)
        (items, merges), tile = plans[cut], cut.tile
        # The same for every batch, so a trial step measures it.
        parts = q.new_empty((cut.target, kv_heads, tile.rows, size), dtype=torch.float32)
        log_masses = parts.new_empty(parts.shape[:3])
        shape = {"KV_HEADS": kv_heads, "GROUP": cut.group, "SIZE": size, "ROWS": tile.rows}
        shape["COLUMNS"] = max(16, power_of_two(size))
        _attend[((len(items) - 1) * kv_heads,)](
            q, cache.keys, cache.values, out, parts, log_masses, sinks, items,
            tables, tables.stride(0), float(scale), **shape,
            PAGE=cache.block_size, WINDOW=window or 0, KEYS=tile.columns, CAUSAL=causal,
            TWO_LOOPS=tile.rows > 32 and not window, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if len(merges) > 1:
            share, step = (1, 32) if cut.most == 1 else (4, 4)
            rows = min(cut.most * cut.group, tile.rows)
            _merge[((len(merges) - 1) * kv_heads, ceil_div(rows, share))](
                out, parts, log_masses, merges, **shape, SHARE=share, STEP=step
            )
    return out


def cuts(q: Tensor, kv_heads: int, batch: Batch, window: int | None, processors: int) -> list[Cut]:
    """One for each launch. Together they take every sequence that has a token."""
    group, longest = q.shape[1] // kv_heads, batch.max_query_len
    reach = min(batch.max_context_len, window or batch.max_context_len)
    if q.element_size() == 2 and q.shape[2] <= 128:
        # The block table's load takes half of the stages, so five give the keys two buffers.
        short, tall = Tile(16, 64, warps=4, stages=5), Tile(128, 64, warps=8, stages=3)
    else:  # With eight warps, the compiler keeps wide 16-bit heads to 128 registers, and spills.
        short = Tile(16, 32, warps=8, stages=1)
        tall = Tile(32, 32, warps=4 if q.element_size() == 2 else 8, stages=1)
    # A processor holds three short tiles or one tall one, and two rounds hide uneven ends.
    decoding = Cut(1, 1, group, short, reach, max(1, 6 * processors // kv_heads), 128)
    prompts = Cut(2, longest, group, tall, reach, max(1, 2 * processors // kv_heads), 256)
    if longest == 1:
        return [decoding]
    return [prompts._replace(fewest=1)] if len(batch.context_lens) == 1 else [prompts, decoding]
