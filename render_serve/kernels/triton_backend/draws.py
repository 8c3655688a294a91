"""The draws of `kernels.draws` in two launches, without a sort.

The first spreads over the whole chip. It finds each group's peak and weight, while a few of its
programs make the random numbers. The second has a program for each row, which reads only the
groups whose peaks can pass the row's filters. Sums have a fixed order, whatever the batch.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.draws import GROUP, SETTINGS, Settings
from render_serve.kernels.transfers import upload
from render_serve.kernels.triton_backend.shake import RATE, constants, squeeze
from render_serve.kernels.triton_backend.tiles import INTERPRETED, ceil_div, power_of_two

_GROUP = tl.constexpr(GROUP)
_TILE = tl.constexpr(16)  # Groups at a time.
_WAYS = tl.constexpr(8)
_ONE = tl.constexpr(0x3F800000)  # Weights are ordered like their bits, and the highest is 1.
_FIELDS = tl.constexpr(SETTINGS.itemsize // 8)
# Rows for each program that makes random numbers: one for each warp.
_RACERS = 64 if INTERPRETED else 4
_WARPS = 16


@triton.jit
def _halves(pointer):
    pair = tl.load(pointer)
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _read(logits, group, live, SIZE: tl.constexpr):
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return tl.load(logits + token, live[:, None] & (token < SIZE), float("-inf"))


@triton.jit
def _weigh(logits, highest, coldness):
    return tl.exp((logits - highest) * coldness)


@triton.jit(do_not_specialize=["rows", "racers"])
def _survey(
    logits, settings, table, noise, surveys, rows, racers,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr, RACERS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < racers:  # These take longest, so they start first.
        racer = (program * RACERS + tl.arange(0, RACERS))[:, None]
        seed = tl.load(settings + racer * _FIELDS, racer < rows, 0)
        position = tl.load(settings + racer * _FIELDS + 1, racer < rows, 0)
        squeeze(
            seed, position, table, noise + racer * (BLOCKS * RATE), racer < rows, BLOCKS, RACERS
        )
    else:
        tiles: tl.constexpr = (SIZE + _TILE * _GROUP - 1) // (_TILE * _GROUP)
        row = (program - racers) // tiles
        group = (program - racers) % tiles * _TILE + tl.arange(0, _TILE)
        values = _read(logits + row.to(tl.int64) * SIZE, group, group < GROUPS, SIZE)
        peaks = tl.max(tl.where(values == values, values, float("inf")), 1)
        coldness = _float(tl.load(settings + row * _FIELDS + 2).to(tl.int32))
        weights = _weigh(values, peaks[:, None], coldness)
        sums = tl.sum(tl.where(weights > 0, weights, 0.0), 1)
        tl.store(surveys + row * 2 * GROUPS + group, peaks, group < GROUPS)
        tl.store(surveys + (row * 2 + 1) * GROUPS + group, sums, group < GROUPS)


@triton.jit
def _append(out, count, values, kept):
    """Adds the kept values to a list of `count`, in order, and gives its new length."""
    flags = kept.to(tl.int32)
    tl.store(out + count + tl.cumsum(flags, 0) - 1, values, kept)
    return count + tl.sum(flags, 0)


@triton.jit
def _list_groups(out, heights, least, GROUPS: tl.constexpr):
    tl.debug_barrier()  # Threads share their lists through memory.
    count = _append(out, 0, tl.arange(0, GROUPS), (heights >= least) & (heights > 0))
    tl.debug_barrier()
    return count


@triton.jit
def _bound(heights, worth, wanted):
    """A weight, or 0, above which the groups' peaks alone are worth what is wanted."""
    bounds = _float(tl.arange(0, 16) * -(1 << 24) + _ONE)  # Powers of 1/4.
    sums = tl.sum(tl.where(heights[None, :] >= bounds[:, None], worth[None, :], 0.0), 1)
    return tl.max(tl.where(sums >= wanted, bounds, 0.0), 0)


@triton.jit
def _collect(
    logits, lists, heights, highest, coldness, least, SIZE: tl.constexpr, GROUPS: tl.constexpr
):  # fmt: skip
    """Lists the bits of the weights from `least` up, and gives their number and their sum."""
    groups = _list_groups(lists, heights, least, GROUPS)
    count = groups * 0
    sums = tl.zeros((_TILE * _GROUP,), tl.float32)
    for first in range(0, groups, _TILE):
        index = first + tl.arange(0, _TILE)
        values = _read(logits, tl.load(lists + index, index < groups, 0), index < groups, SIZE)
        weights = tl.reshape(_weigh(values, highest, coldness), (_TILE * _GROUP,))
        kept = (weights >= least) & (weights > 0)
        count = _append(lists + GROUPS, count, weights.to(tl.int32, bitcast=True), kept)
        sums += tl.where(kept, weights, 0.0)
    return count, tl.sum(sums, 0)


@triton.jit
def _search(lists, count, least, wanted, COUNTING: tl.constexpr, SIZE: tl.constexpr):
    """The highest listed weight from which the number or the sum reaches `wanted`, or the least.

    Each round cuts the range in eight, and copies what is still in it to the other list.
    """
    way = tl.arange(0, _WAYS)
    low = least.to(tl.int32, bitcast=True)
    high = low * 0 + _ONE
    source = low * 0
    above = tl.zeros((), tl.float32)  # What the weights above the range are worth.
    while low < high:
        tl.debug_barrier()
        step = (high - low) // _WAYS + 1
        edges = low + way * step
        sums = tl.zeros((_WAYS,), tl.float32)
        left, lowest, top = low * 0, high, low
        for first in range(0, count, _TILE * _GROUP):
            index = first + tl.arange(0, _TILE * _GROUP)
            bits = tl.load(lists + source + index, index < count, -1)
            kept = (bits >= low) & (bits <= high)
            left = _append(lists + SIZE - source, left, bits, kept)
            worth = tl.where(kept, 1.0 if COUNTING else _float(bits), 0.0)
            sums += tl.sum(tl.where(bits[None, :] >= edges[:, None], worth[None, :], 0.0), 1)
            lowest = tl.minimum(lowest, tl.min(tl.where(kept, bits, _ONE), 0))
            top = tl.maximum(top, tl.max(tl.where(kept, bits, 0), 0))
        chosen = tl.max(tl.where((above + sums >= wanted) & (sums > 0), way, 0), 0)
        above += tl.sum(tl.where(way == chosen + 1, sums, 0.0), 0)
        high = tl.minimum(low + (chosen + 1) * step - 1, top)
        low = tl.maximum(low + chosen * step, lowest)
        count, source = left, SIZE - source
    return _float(low)


@triton.jit
def _times(noise, index, live):
    bits = (tl.load(noise + index // 2, live, 0) >> (index % 2 * 32)) & 0xFFFFFFFF
    return (-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-32)).to(tl.float32)


@triton.jit
def _first_best(merits, COUNT: tl.constexpr):
    return tl.min(tl.where(merits == tl.max(merits, 0), tl.arange(0, COUNT), COUNT), 0)


# Wide loads would need another layout than the lists' stores, and changing it spills registers.
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["logits", "lists"])
def _draw(
    logits, settings, noise, surveys, lists, drawn, rows,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * SIZE
    lists += row.to(tl.int64) * (GROUPS + 2 * SIZE)
    noise += row * (BLOCKS * RATE)
    surveys += row * 2 * GROUPS
    cold, min_p = _halves(settings + row * _FIELDS + 2)
    share, top_k = _halves(settings + row * _FIELDS + 3)
    coldness, cutoff, top_p = _float(cold), _float(min_p), _float(share)
    group, member = tl.arange(0, GROUPS), tl.arange(0, _GROUP)
    real = group * _GROUP < SIZE
    peaks = tl.load(surveys + group, real, float("-inf"))
    highest = tl.max(peaks, 0)
    finite = tl.abs(highest) < float("inf")
    floor = tl.full((), float("-inf"), tl.float32)
    if finite & (coldness > 0):
        heights = _weigh(peaks, highest, coldness)
        masses = heights * tl.load(surveys + GROUPS + group, real, 0.0)
        if (top_k > 0) & (top_k < SIZE):
            least = tl.maximum(cutoff, _bound(heights, real.to(tl.float32), top_k))
            count, _ = _collect(logits, lists, heights, highest, coldness, least, SIZE, GROUPS)
            cutoff = _search(lists + GROUPS, count, least, top_k, True, SIZE)
        if top_p < 1:
            total, least = tl.sum(masses, 0), cutoff
            if cutoff == 0:
                least = tl.minimum((1 - top_p) * total / SIZE, 1.0)
                least = tl.maximum(least, _bound(heights, heights, top_p * total))
            count, kept = _collect(logits, lists, heights, highest, coldness, least, SIZE, GROUPS)
            wanted = top_p * tl.where(cutoff == 0, total, kept)
            cutoff = _search(lists + GROUPS, count, least, wanted, False, SIZE)
        if cutoff > 0:
            groups = _list_groups(lists, heights, cutoff, GROUPS)
            floors = tl.full((_TILE, _GROUP), float("inf"), tl.float32)
            for first in range(0, groups, _TILE):
                index = first + tl.arange(0, _TILE)
                listed = tl.load(lists + index, index < groups, 0)
                tile = _read(logits, listed, index < groups, SIZE)
                shares = _weigh(tile, highest, coldness)
                sums = tl.sum(tl.where(shares >= cutoff, shares, 0.0), 1)
                tl.store(surveys + GROUPS + listed, sums, index < groups)
                floors = tl.where(shares >= cutoff, tl.minimum(floors, tile), floors)
            floor = tl.min(floors)
            tl.debug_barrier()
            masses = tl.load(surveys + GROUPS + group, heights >= cutoff, 0.0)
        start = _first_best(masses / _times(noise, group + _GROUP, real), GROUPS) * _GROUP
        values = tl.load(logits + start + member, start + member < SIZE, float("-inf"))
        weights = _weigh(values, highest, coldness)
        merits = tl.where(weights >= cutoff, weights, 0.0) / _times(noise, member, member >= 0)
    else:
        start = _first_best(peaks, GROUPS) * _GROUP
        merits = tl.load(logits + start + member, start + member < SIZE, float("-inf"))
    token = tl.minimum(start + _first_best(merits, _GROUP), SIZE - 1)
    tl.store(drawn + row, token)
    tl.store(drawn + rows + row, tl.where(finite, token, -1))
    tl.store(drawn + 2 * rows + row, floor.to(tl.int32, bitcast=True))


def draw(logits: Tensor, settings: Settings) -> Tensor:
    (rows, size), device = logits.shape, logits.device
    groups = ceil_div(size, GROUP)
    room = power_of_two(max(groups, 32 * _WARPS))
    blocks = ceil_div(GROUP + groups, 2 * RATE.value)
    racers = ceil_div(rows, _RACERS) if settings["coldness"].any() else 0
    moved = upload(settings.view(np.int64), device)
    noise = torch.empty((rows, blocks * RATE.value), dtype=torch.int64, device=device)
    surveys = torch.empty((rows, 2, room), dtype=torch.float32, device=device)
    lists = torch.empty((rows, room + 2 * size), dtype=torch.int32, device=device)
    drawn = torch.empty((3, rows), dtype=torch.int32, device=device)
    _survey[(racers + rows * ceil_div(groups, _TILE.value),)](
        logits, moved, constants(device), noise, surveys, rows, racers,
        SIZE=size, GROUPS=room, BLOCKS=blocks, RACERS=_RACERS, num_warps=4,
    )  # fmt: skip
    _draw[(rows,)](
        logits, moved, noise, surveys, lists, drawn, rows,
        SIZE=size, GROUPS=room, BLOCKS=blocks, num_warps=_WARPS,
    )  # fmt: skip
    return drawn
