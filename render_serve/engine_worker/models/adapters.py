"""LoRA adapters, and how those of one layer are stacked for the kernels."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from render_serve.engine_worker.models.config import ModelConfig
from render_serve.engine_worker.models.weights import RandomWeights
from render_serve.kernels.interface import Lora


class Factors(NamedTuple):
    """Adds `scale * up @ down` to a projection's weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


class Adapter(NamedTuple):
    name: str
    factors: Mapping[str, Factors]  # By the names of `ModelConfig.projections`.


def stack_adapters(
    adapters: Sequence[Adapter], shapes: Mapping[str, tuple[int, int]]
) -> Lora | None:
    """For the projections of one input. `None` if no adapter touches them."""
    found = [[adapter.factors.get(name) for name in shapes] for adapter in adapters]
    ranks = [max(len(factors.down) if factors else 0 for factors in row) for row in found]
    if not any(ranks):
        return None
    sizes, (columns, *_) = zip(*shapes.values(), strict=True)
    down = torch.zeros((len(adapters), len(sizes), max(ranks), columns))
    up = torch.zeros((len(adapters), sum(sizes), max(ranks)))
    for index, row in enumerate(found):
        for part, (factors, end) in enumerate(zip(row, accumulate(sizes), strict=True)):
            if factors:
                rank = len(factors.down)
                down[index, part, :rank] = factors.down
                up[index, end - sizes[part] : end, :rank] = factors.up.float() * factors.scale
    return Lora(down, up, torch.tensor(ranks, dtype=torch.int32), sizes)


def random_adapter(name: str, rank: int, config: ModelConfig, seed: int) -> Adapter:
    """On every projection, and strong enough to change what a random model says."""
    read = RandomWeights(torch.device("cpu"), torch.bfloat16, seed).read
    factors = {
        module: Factors(read(module, rank, columns), read(module, rows, rank), 0.5)
        for module, (rows, columns) in config.projections.items()
    }
    return Adapter(name, factors)
