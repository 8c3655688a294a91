"""Decode steps as CUDA graphs: one for each of a few batch sizes, padded up to fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from render_serve.engine_worker.core.batching import HostBatch, Ints
from render_serve.engine_worker.models.model import Model
from render_serve.kernels.interface import Batch, KVCache

Step: TypeAlias = Callable[[], Tensor]
Capture: TypeAlias = Callable[[Step], Step]

_LARGEST = 512
# A padding token: ID 0 at position 0, in no slot, with no context.
_PADDING = np.array([[0], [0], [-1], [0]], np.int32)


def cuda_capture() -> Capture:
    """The graphs share their memory, so each result must be used before the next replay."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def capture(step: Step) -> Step:
        # A first run loads the kernels and gives cuBLAS its workspace, which capture cannot do.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return capture


class DecodeGraphs:
    def __init__(
        self,
        model: Model,
        caches: Sequence[KVCache],
        max_num_seqs: int,
        max_model_len: int,
        capture: Capture,
    ) -> None:
        device = model.kernels.device
        largest = min(max_num_seqs, _LARGEST)
        steps = (1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST, 16))
        self.sizes = [*(size for size in steps if size < largest), largest]
        width = -(-max_model_len // caches[0].block_size)
        self._tables = torch.zeros((largest, width), dtype=torch.int32, device=device)
        # A graph keeps no reference to its inputs, so these must live as long as it does.
        self._starts = torch.arange(largest + 1, dtype=torch.int32, device=device)
        self._inputs: dict[int, Tensor] = {}
        self._replays: dict[int, Step] = {}
        for size in reversed(self.sizes):  # The smaller ones then fit in the first one's memory.
            inputs = self._inputs[size] = torch.from_numpy(_blank(size)).to(device)
            token_ids, positions, slots, lengths = inputs[:, :size]
            starts, tables = self._starts[: size + 1], self._tables[:size]
            batch = Batch(positions, slots, starts, lengths, tables, 1, max_model_len)
            self._replays[size] = capture(partial(model.forward, token_ids, batch, caches))

    def covers(self, host: HostBatch) -> bool:
        return len(host.token_ids) == len(host.context_lens) <= self.sizes[-1]

    def run(self, host: HostBatch) -> Tensor:
        count, width = host.block_tables.shape
        size = self.sizes[bisect_left(self.sizes, count)]
        inputs = _blank(size)
        inputs[:, :count] = host.token_ids, host.positions, host.slots, host.context_lens
        self._inputs[size].copy_(torch.from_numpy(inputs), non_blocking=True)
        # Stale entries elsewhere in the table lie past every context, and are never read.
        self._tables[:count, :width].copy_(torch.from_numpy(host.block_tables), non_blocking=True)
        return self._replays[size]()[:count]


def _blank(size: int) -> Ints:
    """Each row starts on 16 bytes, as in eager steps, so that both use the same kernels."""
    return _PADDING.repeat(-(-size // 4) * 4, axis=1)
