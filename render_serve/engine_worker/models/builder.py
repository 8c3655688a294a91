"""What layers are built from: the checkpoint's tensors, converted and adapted as the flags ask."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from render_serve.engine_worker.models.adapters import Adapter, stack_adapters
from render_serve.engine_worker.models.config import ModelConfig
from render_serve.engine_worker.models.matrices import Matrix, join, quantize
from render_serve.engine_worker.models.weights import Weights
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Kernels, Linear, Lora


@dataclass(frozen=True, slots=True)
class Builder:
    config: ModelConfig
    weights: Weights
    kernels: Kernels
    adapters: Sequence[Adapter] = ()

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, size).to(self.kernels.device, torch.float32, copy=True)

    def linear(self, rows: dict[str, int], columns: int, bias: bool) -> Linear:
        """The named projections of one input, joined end to end. Never 8-bit."""
        weights = [self.weights.read(f"{name}.weight", n, columns) for name, n in rows.items()]
        return self.kernels.pack_linear(join(weights), self._bias(rows) if bias else None)

    def projection(self, names: Sequence[str], bias: bool) -> tuple[Matrix, Tensor | None]:
        """The weight and bias of some of `ModelConfig.projections`, joined end to end."""
        shapes = {name: self.config.projections[name] for name in names}
        weight = join([self.matrix(f"{name}.weight", *shape) for name, shape in shapes.items()])
        return weight, self._bias({x: rows for x, (rows, _) in shapes.items()}) if bias else None

    def lora(self, names: Sequence[str]) -> Lora | None:
        """What the adapters add to those projections, if any adds something."""
        lora = stack_adapters(self.adapters, {x: self.config.projections[x] for x in names})
        return lora and self.kernels.pack_lora(lora)

    def matrix(self, name: str, *shape: int, index: int | None = None) -> Matrix:
        return self.converted(name, self.weights.read_matrix(name, *shape, index=index))

    def converted(self, name: str, matrix: Matrix, powers_of_two: bool = False) -> Matrix:
        if (group := self.config.fp8_group) is None or isinstance(matrix, Fp8):
            return matrix
        return quantize(name, matrix.to(self.kernels.device), group, powers_of_two)

    def _bias(self, rows: dict[str, int]) -> Tensor:
        return torch.cat([self.weights.read(f"{name}.bias", size) for name, size in rows.items()])
