"""Steps as CUDA graphs: one for each of a few sizes, padded up to fit."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from render_serve.engine_worker.core.batching import HostBatch, Inputs, Shape, blank_grid, move
from render_serve.engine_worker.models.model import Model
from render_serve.kernels.interface import Batch, KVCache

Step: TypeAlias = Callable[[], Tensor]
Capture: TypeAlias = Callable[[Step], Step]

_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 513, 16))
# Past the last, the GPU takes longer to run a step than the host to launch it.
_MIXED_SIZES = (16, *range(32, 256, 32), *range(256, 1025, 64))
# An empty sequence costs attention a little time, so small batches get graphs of their own.
_FEW_SEQUENCES = 32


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
        gc.disable()  # A collection could free an old graph or kernel, which ends a capture.
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                result = step()
        finally:
            gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return capture


class StepGraphs:
    """For decode steps, and for those with short prompts in them, as when agents return."""

    def __init__(
        self,
        model: Model,
        caches: Sequence[KVCache],
        max_num_seqs: int,
        token_budget: int,
        max_model_len: int,
        capture: Capture,
    ) -> None:
        self._device = device = model.kernels.device
        self.decode_sizes = _up_to(_DECODE_SIZES, max_num_seqs)
        self.mixed_sizes = _up_to(_MIXED_SIZES, token_budget)
        seats = self.decode_sizes[-1]
        size = (seats, -(-max_model_len // caches[0].block_size))
        # A graph keeps no reference to its inputs, so these must live as long as it does.
        self._tables = torch.zeros(size, dtype=torch.int32, device=device)
        self._window_tables = self._tables.clone() if any(c.slides for c in caches) else None
        self._graphs: dict[Shape, tuple[Tensor, Step]] = {}
        shapes = {Shape(size, size, decoding=True) for size in self.decode_sizes}
        shapes |= {self._mixed(size, count) for size in self.mixed_sizes for count in (1, seats)}
        # Results of their own would hold twenty times the memory.
        hidden = torch.empty(
            (max(shapes).tokens, model.config.hidden_size), dtype=model.kernels.dtype, device=device
        )

        def step(token_ids: Tensor, batch: Batch) -> Tensor:
            return hidden[: len(token_ids)].copy_(model.forward(token_ids, batch, caches))

        for shape in sorted(shapes, reverse=True):  # The smaller then fit in the first's memory.
            grid, count = torch.from_numpy(blank_grid(shape)).to(device), shape.sequences
            windows = None if self._window_tables is None else self._window_tables[:count]
            token_ids, batch = Inputs(grid, self._tables[:count], windows).batch(
                shape, bool(model.adapters), 1 if shape.decoding else shape.tokens, max_model_len
            )
            self._graphs[shape] = grid, capture(partial(step, token_ids, batch))

    def run(self, host: HostBatch, drawn: Tensor | None) -> Tensor | None:
        """None if no graph is large enough."""
        tokens, count = len(host.token_ids), len(host.context_lens)
        if count > self.decode_sizes[-1] or tokens > self.mixed_sizes[-1]:
            return None
        if tokens == count:
            size = self.decode_sizes[bisect_left(self.decode_sizes, count)]
            shape = Shape(size, size, decoding=True)
        else:
            shape = self._mixed(tokens, count)
        grid, replay = self._graphs[shape]
        moved = move(host, shape, self._device, drawn)
        grid.copy_(moved.grid)
        # Stale entries elsewhere in a table lie past every context, and are never read.
        self._tables[:count, : host.width].copy_(moved.tables)
        if self._window_tables is not None and moved.window_tables is not None:
            self._window_tables[:count, : host.width].copy_(moved.window_tables)
        return replay()[:tokens]

    def _mixed(self, tokens: int, sequences: int) -> Shape:
        size = self.mixed_sizes[bisect_left(self.mixed_sizes, tokens)]
        seats = _FEW_SEQUENCES if sequences <= _FEW_SEQUENCES else size
        return Shape(size, min(seats, size, self.decode_sizes[-1]), decoding=False)


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [*(size for size in sizes[:-1] if size < limit), min(limit, sizes[-1])]
