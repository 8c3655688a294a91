"""Lays out a step's inputs on the host, and moves them to the device."""

from array import array
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from render_serve.engine_worker.core.job import Chunk
from render_serve.kernels.interface import Batch

Ints: TypeAlias = npt.NDArray[np.int32]


class HostBatch(NamedTuple):
    """The token IDs, and the tensors of a `Batch` in its order."""

    token_ids: Ints
    positions: Ints
    slots: Ints
    query_starts: Ints
    context_lens: Ints
    block_tables: Ints


def lay_out(chunks: list[Chunk], block_size: int) -> HostBatch:
    tokens, positions, slots = array("I"), array("i"), array("i")
    starts, lengths = array("i", [0]), array("i")
    width = max(len(chunk.job.table.blocks) for chunk in chunks)
    tables = np.zeros((len(chunks), width), np.int32)
    for row, (job, start, end) in enumerate(chunks):
        blocks = job.table.blocks
        tables[row, : len(blocks)] = blocks
        if end - start == 1:
            tokens.append(job.table.tokens[start])
            positions.append(start)
            slots.append(blocks[start // block_size] * block_size + start % block_size)
        else:
            span = np.arange(start, end, dtype=np.int32)
            places = tables[row, span // block_size] * block_size + span % block_size
            tokens += job.table.tokens[start:end]
            positions.frombytes(span.tobytes())
            slots.frombytes(places.tobytes())
        starts.append(len(tokens))
        lengths.append(end)
    ids, *rest = (np.frombuffer(x, np.int32) for x in (tokens, positions, slots, starts, lengths))
    return HostBatch(ids, rest[0], rest[1], rest[2], rest[3], tables)


def to_device(host: HostBatch, device: torch.device) -> tuple[Tensor, Batch]:
    if device.type == "cpu":
        tensors = [torch.from_numpy(part) for part in host]
    else:
        tensors = upload_together(host, device)
    token_ids, positions, slots, query_starts, context_lens, block_tables = tensors
    starts = host.query_starts.tolist()
    longest = max(map(int.__sub__, starts[1:], starts))
    context = max(host.context_lens.tolist())
    return token_ids, Batch(
        positions, slots, query_starts, context_lens, block_tables, longest, context
    )


def upload_together(host: HostBatch, device: torch.device) -> list[Tensor]:
    """One copy for all the parts. Each starts on 16 bytes, since Triton compiles per alignment."""
    offsets = np.cumsum([0, *(-(-part.size // 4) * 4 for part in host)]).tolist()
    packed = np.zeros(offsets.pop(), np.int32)
    for part, offset in zip(host, offsets, strict=True):
        packed[offset : offset + part.size] = part.ravel()
    moved = torch.from_numpy(packed).to(device, non_blocking=True)
    return [
        moved[offset : offset + part.size].view(part.shape)
        for part, offset in zip(host, offsets, strict=True)
    ]
