"""Builds batches from plain numbers, for benchmarks and checks that have no scheduler."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from render_serve.kernels.interface import Batch


def make_batch(
    spans: Sequence[tuple[int, int]],
    tables: Sequence[Sequence[int]],
    block_size: int,
    device: torch.device | str = "cpu",
) -> Batch:
    """Sequence i computes the positions `range(*spans[i])` in the blocks `tables[i]`.

    The span (0, 0) stands for one padding token.
    """
    positions: list[int] = []
    slots: list[int] = []
    for (start, end), table in zip(spans, tables, strict=True):
        span = range(start, end)
        positions += span or [0]
        slots += [table[at // block_size] * block_size + at % block_size for at in span] or [-1]
    lengths = [max(end - start, 1) for start, end in spans]
    width = max(1, *map(len, tables))
    columns = (
        positions,
        slots,
        [0, *accumulate(lengths)],
        [end for _, end in spans],
        [[*table, *[0] * (width - len(table))] for table in tables],
    )
    a, b, c, d, e = (torch.tensor(x, dtype=torch.int32, device=device) for x in columns)
    return Batch(a, b, c, d, e, max(lengths), max(end for _, end in spans))
