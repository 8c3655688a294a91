"""Records a model's step once and replays it as one C call, as a CUDA graph does on a GPU.

At batch 1 an operation takes microseconds, so Python would otherwise cost as much as the arithmetic
and would compete with the server for the interpreter lock several hundred times a step.
"""

import operator
from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from render_serve.kernels.cpu.arena import Recycler
from render_serve.kernels.cpu.program import Runner
from render_serve.kernels.interface import Batch, Forward, KVCache

_MIN_TOKENS = 512


class Recording:
    """Serves any batch of up to `tokens`. A smaller one uses the first rows of each buffer."""

    def __init__(self, forward: Forward, tokens: int, batch: Batch, caches: Sequence[KVCache]):
        self.tokens = tokens
        self.caches = tuple(caches)
        self.activations = Recycler()
        self.operations: list[bytes] = []
        outer = active_recording.set(self)
        try:
            self.output = forward(torch.empty(tokens, dtype=torch.int32), batch, caches)
        finally:
            active_recording.reset(outer)
        self.code = b"".join(self.operations)

    def serves(self, tokens: int, caches: Sequence[KVCache]) -> bool:
        fits = tokens <= self.tokens and len(caches) == len(self.caches)
        return fits and all(map(operator.is_, caches, self.caches))


active_recording: ContextVar[Recording | None] = ContextVar("active_recording", default=None)


class Replay:
    """A `Forward` for one thread at a time."""

    def __init__(self, forward: Forward, runner: Runner) -> None:
        self._forward = forward
        self._runner = runner
        self._recording: Recording | None = None

    def __call__(self, token_ids: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        tokens = token_ids.numel()
        if self._recording is None or not self._recording.serves(tokens, caches):
            room = max(_MIN_TOKENS, 1 << (tokens - 1).bit_length())
            self._recording = Recording(self._forward, room, batch, caches)
        self._runner.run(self._recording.code, tokens, batch, token_ids.int())
        return self._recording.output.narrow_copy(0, 0, tokens)
