"""Lays out a step's inputs on the host, and moves them to the device in one copy."""

from array import array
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


class HostBatch(NamedTuple):
    token_ids: Ints
    positions: Ints
    places: Ints  # Of each token's block, in `blocks`.
    adapters: Ints | None
    query_starts: Ints
    context_lens: Ints
    table_starts: Ints
    blocks: Ints  # The sequences' tables end to end, since one long one would widen every row.
    pages: Ints | None  # What `blocks` is for the other layers, for those with a sliding cache.
    drawn_rows: Ints  # The first tokens are still on the device, in these rows of the last draws.
    width: int
    block_size: int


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
    jobs, starts, ends = zip(*chunks, strict=True)
    tokens = array("I")
    for job, start, end in chunks:
        tokens += job.table.tokens[start:end]
    tables = [job.table.blocks for job in jobs]
    widths = list(map(len, tables))
    firsts, lengths, sizes = np.array([starts, ends, widths], np.int32)
    counts = lengths - firsts
    query_starts = np.zeros(len(jobs) + 1, np.int32)
    counts.cumsum(out=query_starts[1:])
    table_starts = sizes.cumsum(dtype=np.int32) - sizes
    positions = np.arange(len(tokens), dtype=np.int32) + (firsts - query_starts[:-1]).repeat(counts)
    blocks = np.frombuffer(b"".join(tables), np.int32)
    adapters = [job.adapter for job in jobs]
    return HostBatch(
        token_ids=np.frombuffer(tokens, np.int32),
        positions=positions,
        places=table_starts.repeat(counts) + positions // pool.block_size,
        adapters=np.array(adapters, np.int32).repeat(counts) if max(adapters) >= 0 else None,
        query_starts=query_starts,
        context_lens=lengths,
        table_starts=table_starts,
        blocks=blocks,
        pages=None if pool.pages is None else pool.pages.take(blocks),
        drawn_rows=np.array([job.row for job in jobs if job.row is not None], np.int32),
        width=max(widths),
        block_size=pool.block_size,
    )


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
    tables = [host.blocks] if host.pages is None else [host.blocks, host.pages]
    for row, blocks in enumerate(tables, _SLOTS):
        grid[row, :tokens] = (
            blocks[host.places] * host.block_size + host.positions % host.block_size
        )
    ends = np.zeros(host.width, np.int32)
    parts = [grid.ravel(), *(part for blocks in tables for part in (blocks, ends))]
    sizes = [grid.size, *[len(host.blocks) + host.width] * len(tables)]
    first, *rest = upload(np.concatenate(parts), device).split_with_sizes(sizes)
    moved = first.view(grid.shape)
    if drawn is not None and (pending := len(host.drawn_rows)):
        torch.index_select(drawn, 0, moved[_DRAWN, :pending], out=moved[_IDS, :pending])
    rows = [flat.unfold(0, host.width, 1)[moved[_TABLES, :count]].contiguous() for flat in rest]
    return Inputs(moved, rows[0], rows[1] if rows[1:] else None)


def to_device(host: HostBatch, device: torch.device, drawn: Tensor | None) -> tuple[Tensor, Batch]:
    shape = Shape(len(host.token_ids), len(host.context_lens), decoding=False)
    starts = host.query_starts
    longest, context = int((starts[1:] - starts[:-1]).max()), int(host.context_lens.max())
    inputs = move(host, shape, device, drawn)
    return inputs.batch(shape, host.adapters is not None, longest, context)
