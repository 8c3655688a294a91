"""Lays out a step's inputs on the host, and moves them to the device in one copy."""

from array import array
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from render_serve.engine_worker.core.block_pool import BlockPool
from render_serve.engine_worker.core.job import Chunk
from render_serve.kernels.interface import Batch
from render_serve.kernels.transfers import upload

Ints: TypeAlias = npt.NDArray[np.int32]

# All but the block tables travel as the rows of one grid, which a CUDA graph can read in place.
_IDS, _POSITIONS, _SLOTS, _WINDOW_SLOTS, _ADAPTERS, _LENGTHS, _STARTS, _TABLES, _DRAWN = range(9)
_PADDING = np.array([0, 0, -1, -1, -1, 0, 0, 0, 0], np.int32)[:, None]


class Paging(NamedTuple):
    slots: Ints
    blocks: Ints  # The sequences' tables end to end, since one long one would widen every row.


class HostBatch(NamedTuple):
    token_ids: Ints
    positions: Ints
    adapters: Ints | None
    query_starts: Ints
    context_lens: Ints
    table_starts: Ints
    pagings: list[Paging]  # A second is for the sliding caches.
    drawn_rows: list[int]  # The first tokens are still on the device, in these rows of the draws.
    width: int
    longest: tuple[int, int]  # Chunk and context.


class Shape(NamedTuple):
    """A step's size with its padding."""

    tokens: int
    sequences: int
    decoding: bool  # Each token is a sequence.

    @property
    def pitch(self) -> int:
        """Each row of the grid starts on 16 bytes, since Triton compiles for each alignment."""
        return self.tokens // 4 * 4 + 4


class Inputs(NamedTuple):
    grid: Tensor
    tables: Tensor
    window_tables: Tensor | None

    def batch(self, shape: Shape, adapted: bool, query: int, context: int) -> tuple[Tensor, Batch]:
        """The token IDs and their batch, as views."""
        rows, count = self.grid[:_LENGTHS, : shape.tokens].unbind(), shape.sequences
        starts, lengths = self.grid[_STARTS, : count + 1], self.grid[_LENGTHS, :count]
        batch = Batch(rows[_POSITIONS], rows[_SLOTS], starts, lengths, self.tables, query, context)
        batch.adapters = rows[_ADAPTERS] if adapted else None
        if self.window_tables is not None:
            batch.window_slots, batch.window_tables = rows[_WINDOW_SLOTS], self.window_tables
        return rows[_IDS], batch


def lay_out(chunks: list[Chunk], pool: BlockPool) -> HostBatch:
    """Chunks whose token is still being drawn must come first."""
    size = pool.block_size
    tokens, positions, slots = array("I"), array("i"), array("i")
    starts, lengths, most = array("i", [0]), array("i"), 1
    for job, start, end in chunks:
        table = job.table
        if end - start == 1:
            tokens.append(table.tokens[start])
            positions.append(start)
            slots.append(table.blocks[start // size] * size + start % size)
        else:
            span, most = np.arange(start, end, dtype=np.int32), max(most, end - start)
            tokens += table.tokens[start:end]
            positions.frombytes(span.tobytes())
            slots.frombytes((_ints(table.blocks)[span // size] * size + span % size).tobytes())
        starts.append(len(tokens))
        lengths.append(end)
    tables, width = [job.table.blocks for job, _, _ in chunks], -(-max(lengths) // size)
    table_starts = array("i", accumulate(map(len, tables[:-1]), initial=0))
    # The zeros let the last table be read as a whole row.
    blocks = np.frombuffer(b"".join([*tables, bytes(4 * width)]), np.int32)
    pagings = [own := Paging(_ints(slots), blocks)]
    if (pages := pool.pages) is not None:
        pagings.append(
            Paging(pages[own.slots // size] * size + own.slots % size, pages[own.blocks])
        )
    own_adapters, adapters = [job.adapter for job, _, _ in chunks], None
    if max(own_adapters) >= 0:
        adapters = np.array(own_adapters, np.int32).repeat(np.diff(starts))
    return HostBatch(
        token_ids=_ints(tokens),
        positions=_ints(positions),
        adapters=adapters,
        query_starts=_ints(starts),
        context_lens=_ints(lengths),
        table_starts=_ints(table_starts),
        pagings=pagings,
        drawn_rows=[job.row for job, _, _ in chunks if job.row is not None],
        width=width,
        longest=(most, max(lengths)),
    )


def _ints(values: "array[int]") -> Ints:
    return np.frombuffer(values, np.int32)


def blank_grid(shape: Shape) -> Ints:
    """A step of nothing but padding."""
    grid = _PADDING.repeat(shape.pitch, axis=1)
    if shape.decoding:
        grid[_STARTS] = np.arange(shape.pitch)
    return grid


def move(host: HostBatch, shape: Shape, device: torch.device, drawn: Tensor | None) -> Inputs:
    """The tables are not padded. Past a sequence's end, its row holds others' blocks."""
    grid, tokens, count = blank_grid(shape), len(host.token_ids), len(host.context_lens)
    grid[_IDS, :tokens], grid[_POSITIONS, :tokens] = host.token_ids, host.positions
    grid[_LENGTHS, :count], grid[_TABLES, :count] = host.context_lens, host.table_starts
    if not shape.decoding:
        grid[_STARTS, :count], grid[_STARTS, count:] = host.query_starts[:-1], tokens
    if host.adapters is not None:
        grid[_ADAPTERS, :tokens] = host.adapters
    grid[_DRAWN, : len(host.drawn_rows)] = host.drawn_rows
    for row, paging in enumerate(host.pagings, _SLOTS):
        grid[row, :tokens] = paging.slots
    parts = [grid.ravel(), *(paging.blocks for paging in host.pagings)]
    first, *rest = upload(np.concatenate(parts), device).split_with_sizes(list(map(len, parts)))
    moved = first.view(grid.shape)
    if drawn is not None and (pending := len(host.drawn_rows)):
        torch.index_select(drawn, 0, moved[_DRAWN, :pending], out=moved[_IDS, :pending])
    rows = [flat.unfold(0, host.width, 1)[moved[_TABLES, :count]].contiguous() for flat in rest]
    return Inputs(moved, rows[0], rows[1] if rows[1:] else None)


def to_device(host: HostBatch, device: torch.device, drawn: Tensor | None) -> tuple[Tensor, Batch]:
    if device.type == "cpu" and drawn is None:
        return _in_place(host)
    shape = Shape(len(host.token_ids), len(host.context_lens), decoding=False)
    return move(host, shape, device, drawn).batch(shape, host.adapters is not None, *host.longest)


def _in_place(host: HostBatch) -> tuple[Tensor, Batch]:
    """On a CPU, the grid would cost a small model 3% of a step."""
    view = torch.from_numpy

    def views(slots: Ints, blocks: Ints) -> tuple[Tensor, Tensor]:
        rows = [blocks[start : start + host.width] for start in host.table_starts.tolist()]
        return view(slots), view(np.array(rows))

    slots, tables = views(*host.pagings[0])
    starts, lengths = view(host.query_starts), view(host.context_lens)
    batch = Batch(view(host.positions), slots, starts, lengths, tables, *host.longest)
    batch.adapters = None if host.adapters is None else view(host.adapters)
    for paging in host.pagings[1:]:
        batch.window_slots, batch.window_tables = views(*paging)
    return view(host.token_ids), batch
