"""Shapes and random inputs for the checks and the timings."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import Batch, Experts, Kernels

# A label, and a function that returns what it found or raises.
Cases: TypeAlias = Iterator[tuple[str, Callable[[], str]]]
Calls: TypeAlias = Sequence[Callable[[], Tensor]]
Spans: TypeAlias = Sequence[tuple[int, int]]

PAGE = 16


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    window: int | None = None
    sinks: bool = False


class MoeShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    clamped: bool = False  # With biases too, as in gpt-oss.


LLAMA_8B = AttentionShape(32, 8, 128)
QWEN2_7B = AttentionShape(28, 4, 128)
GPT_OSS_SLIDING = AttentionShape(64, 8, 64, window=128, sinks=True)
MIXTRAL = MoeShape(8, 2, 4096, 14336)
QWEN3_30B = MoeShape(128, 8, 2048, 768)
GPT_OSS_20B = MoeShape(32, 4, 2880, 2880, clamped=True)


def noise(kernels: Kernels, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype).mul_(scale)


def scattered_batch(spans: Spans, device: torch.device, page: int = PAGE) -> tuple[Batch, int]:
    """A batch whose blocks lie in random order, and the number of blocks."""
    sizes = [-(-end // page) for _, end in spans]
    order = iter(torch.randperm(sum(sizes)).tolist())
    tables = [list(islice(order, size)) for size in sizes]
    return make_batch(spans, tables, page, device), sum(sizes)


def padded(batch: Batch, tokens: int, seats: int) -> Batch:
    """As a graph for mixed steps has it: spare tokens, empty sequences and loose bounds."""
    spare, empty = (0, tokens - len(batch.slots)), (0, seats - len(batch.context_lens))
    return Batch(
        F.pad(batch.positions, spare),
        F.pad(batch.slots, spare, value=-1),
        F.pad(batch.query_starts, empty, value=len(batch.slots)),
        F.pad(batch.context_lens, empty),
        F.pad(batch.block_tables, (0, 0, *empty)),
        tokens,
        2 * batch.max_context_len,
    )


def random_experts(kernels: Kernels, shape: MoeShape) -> Experts:
    count, _, hidden, width, clamped = shape
    gate_up = noise(kernels, count, 2 * width, hidden, scale=hidden**-0.5)
    down = noise(kernels, count, hidden, width, scale=width**-0.5)
    if not clamped:
        return Experts(gate_up, down)
    biases = noise(kernels, count, 2 * width), noise(kernels, count, hidden, scale=0.3)
    return Experts(gate_up, down, *biases, swiglu_limit=1.5)


def random_choices(kernels: Kernels, tokens: int, shape: MoeShape) -> tuple[Tensor, Tensor]:
    top = torch.rand((tokens, shape.experts), device=kernels.device).topk(shape.top_k)
    return top.values.softmax(1), top.indices.int()
