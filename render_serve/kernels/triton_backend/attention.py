"""Paged attention, with an online softmax in base 2.

A tile's rows are (token, query head) pairs that share one KV head, so each key is read once for
the whole group. Sequences with one new token and sequences with several have a kernel each, and
each kernel skips the other's sequences. Decoding is bound by bandwidth, so it cuts long contexts
into spans that run side by side, and a third kernel merges them. The grid depends only on the
batch's size and the cuts are made on the device, so one CUDA graph serves every context length.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Batch, KVCache
from render_serve.kernels.triton_backend.tiles import Tile, ceil_div, dot, power_of_two

_LOG2_E = tl.constexpr(math.log2(math.e))
# A finite start, so that a row whose keys are all masked so far gives 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)
_MAX_SPLITS = 64


@triton.jit
def _attend(
    query, position, peak, mass, keys, values, table, kv_head, start, stop, scale,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `start` to `stop` into each row's softmax."""
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        present = at < stop
        block = tl.load(table + at // PAGE, present, 0).to(tl.int64)
        cell = (((block * KV_HEADS + kv_head) * PAGE + at % PAGE) * SIZE)[:, None] + column
        # Slots past the context may hold anything, NaN included, so they are never loaded.
        live = present[:, None] & (column < SIZE)
        key = tl.load(keys + cell, live, 0.0)
        value = tl.load(values + cell, live, 0.0)
        scores = dot(query, tl.trans(key), tl.zeros((ROWS, KEYS), tl.float32)) * scale
        if CAUSAL:
            visible = at[None, :] <= position[:, None]
            if WINDOW:
                visible &= at[None, :] > position[:, None] - WINDOW
        else:
            visible = present[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = higher
    mass = tl.where(mass > 0, mass, 1.0)  # Padding has no keys.
    return total / mass[:, None], peak + tl.log2(mass)


@triton.jit
def _begin(sinks, head, live, ROWS: tl.constexpr):
    """The softmax before any key: empty, or holding the head's sink."""
    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak = tl.where(live, tl.load(sinks + head, live, 0.0) * _LOG2_E, peak)
        mass = tl.where(live, 1.0, mass)
    return peak, mass


@triton.jit(do_not_specialize=["table_stride", "sequences"])
def _prefill(
    q, keys, values, out, sinks, starts, lengths, tables, table_stride, sequences, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sequence s owns the tiles from `starts[s] * GROUP // ROWS + s` on."""
    kv_head = tl.program_id(0) % KV_HEADS
    # Late tiles see the most keys, so they go first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    sequence = tile * 0
    beyond = sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(starts + middle) * GROUP // ROWS + middle <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    offset = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - offset
    top = (tile - offset * GROUP // ROWS - sequence) * ROWS
    if (count == 1) | (top >= count * GROUP):
        return

    past = tl.load(lengths + sequence) - count
    row = top + tl.arange(0, ROWS)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    cell = (((offset + token).to(tl.int64) * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + column
    live = (token < count)[:, None] & (column < SIZE)
    start = 0
    if WINDOW:
        start = tl.maximum(past + top // GROUP + 1 - WINDOW, 0) // KEYS * KEYS
    stop = past + count
    if CAUSAL:
        stop = past + tl.minimum((top + ROWS - 1) // GROUP + 1, count)
    peak, mass = _begin(sinks, head, token < count, ROWS)
    result, _ = _attend(
        tl.load(q + cell, live, 0.0), past + token, peak, mass, keys, values,
        tables + sequence.to(tl.int64) * table_stride, kv_head, start, stop, scale * _LOG2_E,
        KV_HEADS, SIZE, PAGE, WINDOW, CAUSAL, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    tl.store(out + cell, result.to(out.dtype.element_ty), live)


@triton.jit
def _cut(length, splits, shortest, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """The first visible key, the length of a span, and how many spans there are."""
    first = length * 0
    if WINDOW:
        first = tl.maximum(length - WINDOW, 0)
    span = tl.cdiv(tl.maximum(tl.cdiv(length - first, splits), shortest), KEYS) * KEYS
    return first, span, tl.maximum(tl.cdiv(length - first, span), 1)


@triton.jit(do_not_specialize=["table_stride", "splits", "shortest"])
def _decode(
    q, keys, values, out, parts, log_masses, sinks, starts, lengths, tables,
    table_stride, splits, shortest, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    token = tl.load(starts + sequence)
    length = tl.load(lengths + sequence)
    first, span, used = _cut(length, splits, shortest, WINDOW, KEYS)
    if (tl.load(starts + sequence + 1) - token != 1) | (split >= used):
        return

    row = tl.arange(0, ROWS)
    head = kv_head * GROUP + row
    column = tl.arange(0, COLUMNS)[None, :]
    cell = ((token.to(tl.int64) * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + column
    live = (row < GROUP)[:, None] & (column < SIZE)
    start = first + split * span
    peak, mass = _begin(sinks, head, (row < GROUP) & (split == 0), ROWS)
    result, log_mass = _attend(
        tl.load(q + cell, live, 0.0), row, peak, mass, keys, values,
        tables + sequence * table_stride, kv_head, start, tl.minimum(start + span, length),
        scale * _LOG2_E, KV_HEADS, SIZE, PAGE, WINDOW, False, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    if used == 1:
        tl.store(out + cell, result.to(out.dtype.element_ty), live)
    else:
        part = (sequence * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(parts + part[:, None] * SIZE + column, result, live)
        tl.store(log_masses + part, log_mass, row < GROUP)


@triton.jit(do_not_specialize=["splits", "shortest"])
def _merge(
    out, parts, log_masses, starts, lengths, splits, shortest,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    token = tl.load(starts + sequence)
    _, _, used = _cut(tl.load(lengths + sequence), splits, shortest, WINDOW, KEYS)
    if (tl.load(starts + sequence + 1) - token != 1) | (used == 1):
        return

    base = (sequence * HEADS + head) * splits
    every = tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_masses + base + every, every < used, float("-inf"))
    peak = tl.max(logs, 0)
    column = tl.arange(0, COLUMNS)
    total = tl.zeros((8, COLUMNS), tl.float32)
    for first in range(0, used, 8):
        split = first + tl.arange(0, 8)
        weight = tl.exp2(tl.load(log_masses + base + split, split < used, float("-inf")) - peak)
        live = (split < used)[:, None] & (column < SIZE)[None, :]
        part = tl.load(parts + (base + split)[:, None] * SIZE + column[None, :], live, 0.0)
        total += weight[:, None] * part
    result = tl.sum(total, 0) / tl.sum(tl.exp2(logs - peak), 0)
    target = out + (token.to(tl.int64) * HEADS + head) * SIZE + column
    tl.store(target, result.to(out.dtype.element_ty), column < SIZE)


def attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    causal: bool,
    processors: int,
) -> Tensor:
    """`processors` is the number of the GPU's streaming multiprocessors."""
    q = q.contiguous()
    out = torch.empty_like(q)
    tokens, heads, size = q.shape
    sequences, kv_heads = len(batch.context_lens), cache.keys.shape[1]
    group, columns = heads // kv_heads, max(16, power_of_two(size))
    narrow = q.element_size() == 2 and columns <= 128
    pages = (q, cache.keys, cache.values, out)
    layout = (batch.query_starts, batch.context_lens)
    tables = (batch.block_tables, batch.block_tables.stride(0))
    shared = {"SIZE": size, "WINDOW": window or 0, "COLUMNS": columns}
    paging = {"KV_HEADS": kv_heads, "GROUP": group, "PAGE": cache.block_size}

    if batch.max_query_len > 1:
        # With eight warps, the compiler keeps wide 16-bit heads to 128 registers, and spills.
        wide = Tile(32, 32, warps=4 if q.element_size() == 2 else 8, stages=1)
        tile = Tile(128, 64, warps=8, stages=3) if narrow else wide
        _prefill[((tokens * group // tile.rows + sequences) * kv_heads,)](
            *pages, sinks, *layout, *tables, sequences, float(scale), **shared, **paging,
            CAUSAL=causal, ROWS=tile.rows, KEYS=tile.columns,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if tokens == sequences * batch.max_query_len:
            return out

    rows = max(16, power_of_two(group))
    # The block table's load takes half of the stages, so five give the keys two buffers.
    tile = Tile(rows, 64, warps=4, stages=5) if narrow else Tile(rows, 32, warps=8, stages=1)
    context = min(batch.max_context_len, window or batch.max_context_len)
    splits, shortest = _plan_splits(sequences * kv_heads, context, processors)
    parts = q.new_empty((sequences, heads, splits, size), dtype=torch.float32)
    log_masses = q.new_empty((sequences, heads, splits), dtype=torch.float32)
    _decode[(sequences * kv_heads, splits)](
        *pages, parts, log_masses, sinks, *layout, *tables, splits, shortest, float(scale),
        **shared, **paging,
        ROWS=tile.rows, KEYS=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        _merge[(sequences, heads)](
            out, parts, log_masses, *layout, splits, shortest, **shared,
            HEADS=heads, KEYS=tile.columns, MAX_SPLITS=_MAX_SPLITS, num_warps=1,
        )  # fmt: skip
    return out


def _plan_splits(programs: int, context: int, processors: int) -> tuple[int, int]:
    """The most spans for one context, and the fewest keys that are worth a span.

    Three programs fit on a processor, and two rounds of them hide uneven ends. A full batch
    still gets four spans, or one long context among short ones would keep the whole GPU waiting.
    """
    shortest = 128 if programs < processors else 512
    wanted = min(_MAX_SPLITS, max(4, 6 * processors // programs))
    return max(1, min(wanted, ceil_div(context, shortest))), shortest
