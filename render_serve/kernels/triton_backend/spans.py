"""Cuts a step's attention into items of about equal work, on the device.

An item is one tile of a sequence's rows against one span of its keys. A sequence gets spans in
proportion to its share of the step's work, so a short prompt on a long cache, or one long context
among short ones, still fills the GPU. The host needs only the batch's size, so one CUDA graph
serves every mix of lengths.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.interface import Batch
from render_serve.kernels.triton_backend.tiles import Tile, ceil_div

_FIELDS = tl.constexpr(8)
_STEP = tl.constexpr(256)


class Cut(NamedTuple):
    """All that a plan depends on, beside the batch."""

    fewest: int  # It takes the sequences with at least this many new tokens,
    most: int  # and no more than this.
    group: int  # Rows for each token.
    tile: Tile
    reach: int  # The most keys that a token sees.
    target: int  # How many items fill the GPU. Tiles that are cut have no more between them.
    least: int  # The fewest keys that are worth a span.


class Plan(NamedTuple):
    """Two lists for `read`, each as long as it might need to be, after a row with its length."""

    items: Tensor  # Those of tiles that are cut come first, and a tile's spans lie together.
    merges: Tensor  # One for each tile that is cut. Its `span` is the number of its first item.


@triton.jit
def read(entries, index):
    """Whether the entry exists, then its sequence and that one's first token, new tokens and
    earlier tokens, the tile's first row, the span, and the tile's number of spans."""
    at = entries + (index + 1) * _FIELDS
    return (
        index < tl.load(entries), tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6),
    )  # fmt: skip


@triton.jit
def _write(entries, index, live, fields):
    for field in tl.static_range(len(fields)):
        tl.store(entries + (index + 1) * _FIELDS + field, fields[field], live)


@triton.jit
def _measure(starts, lengths, sequence, sequences, fewest, most, group, rows, reach):
    """A sequence's tiles, and the keys that one sees on average."""
    live = sequence < sequences
    count = tl.load(starts + sequence + 1, live, 0) - tl.load(starts + sequence, live, 0)
    keys = tl.minimum(tl.load(lengths + sequence, live, 0) - count // 2, reach)
    taken = (count >= fewest) & (count <= most)
    return tl.where(taken, (count * group + rows - 1) // rows, 0), keys.to(tl.int64)


@triton.jit
def _spans(keys, work, target, least):
    """Rounding down keeps the items of all cut tiles within `target`."""
    return tl.maximum(tl.minimum(keys * target // work, keys // least), 1).to(tl.int32)


@triton.jit(
    do_not_specialize=["sequences", "fewest", "most", "group", "rows", "reach", "target", "least"],
    do_not_specialize_on_alignment=["starts", "lengths"],
)
def _plan(
    items, merges, starts, lengths, sequences, fewest, most, group, rows, reach, target, least
):
    """Each program lists one sequence."""
    own = tl.program_id(0)
    lane = tl.arange(0, _STEP)
    work = tl.zeros((), tl.int64)
    for first in range(0, sequences, _STEP):
        other = first + lane
        tiles, keys = _measure(starts, lengths, other, sequences, fewest, most, group, rows, reach)
        work += tl.sum(tiles * keys, 0)
    work = tl.maximum(work, 1)
    own_tiles, own_keys = _measure(
        starts, lengths, own, sequences, fewest, most, group, rows, reach
    )
    own_spans = _spans(own_keys, work, target, least)

    item, merge, all_items, all_merges = own * 0, own * 0, own * 0, own * 0
    for first in range(0, sequences, _STEP):
        other = first + lane
        tiles, keys = _measure(starts, lengths, other, sequences, fewest, most, group, rows, reach)
        spans = _spans(keys, work, target, least)
        cut = spans > 1
        ahead = tl.where(cut == (own_spans > 1), other < own, cut)
        item += tl.sum(tl.where(ahead, tiles * spans, 0), 0)
        merge += tl.sum(tl.where(ahead & cut, tiles, 0), 0)
        all_items += tl.sum(tiles * spans, 0)
        all_merges += tl.sum(tl.where(cut, tiles, 0), 0)
    tl.store(items, all_items, own == 0)
    tl.store(merges, all_merges, own == 0)

    offset = tl.load(starts + own)
    count = tl.load(starts + own + 1) - offset
    past = tl.load(lengths + own) - count
    for first in range(0, own_tiles * own_spans, _STEP):
        index = first + lane
        tile, span = index // own_spans, index % own_spans
        top = (own_tiles - 1 - tile) * rows  # Late tiles see the most keys, so they go first.
        live = tile < own_tiles
        _write(items, item + index, live, (own, offset, count, past, top, span, own_spans))
        live &= (span == 0) & (own_spans > 1)
        _write(merges, merge + tile, live, (own, offset, count, past, top, item + index, own_spans))


def plan(batch: Batch, cut: Cut) -> Plan:
    tokens, sequences, rows = len(batch.slots), len(batch.context_lens), cut.tile.rows
    tiles = min(
        sequences * ceil_div(cut.most * cut.group, rows),
        tokens * cut.group // rows + min(sequences, tokens // cut.fewest),
    )
    spans = max(1, cut.reach // cut.least)
    items = min(tiles * spans, tiles + cut.target)
    merges = min(tiles, cut.target // 2) if spans > 1 else 0
    made = Plan(*(batch.slots.new_empty((1 + size, _FIELDS.value)) for size in (items, merges)))
    _plan[(sequences,)](
        *made, batch.query_starts, batch.context_lens, sequences,
        cut.fewest, cut.most, cut.group, rows, cut.reach, cut.target, cut.least,
    )  # fmt: skip
    return made
