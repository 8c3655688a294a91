"""Reads a layer's experts, in each of the layouts that checkpoints use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from render_serve.engine_worker.models.builder import Builder
from render_serve.engine_worker.models.config import MoeConfig
from render_serve.engine_worker.models.matrices import Matrix, alike, join, plain
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Experts
from render_serve.protocol.errors import SetupError

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
_NIBBLES = torch.cat([_E2M1, -_E2M1])
_BYTES = torch.stack([_NIBBLES.repeat(16), _NIBBLES.repeat_interleave(16)], dim=1)


def expand_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[rows, groups, 16] bytes, low nibble first, and an exponent for each group, to bfloat16."""
    values = _BYTES.index_select(0, blocks.flatten().int()).view(*scales.shape, 32)
    return values.mul_(torch.exp2(scales.float() - 127).bfloat16()[..., None]).flatten(1)


def _expert(*matrices: Matrix) -> Experts:
    gate_up, down = alike(matrices)
    if isinstance(gate_up, Fp8) and isinstance(down, Fp8):
        return Experts(
            gate_up.values[None],
            down.values[None],
            gate_up_scales=gate_up.scales[None],
            down_scales=down.scales[None],
            group=down.group,
        )
    return Experts(plain(gate_up)[None], plain(down)[None])


class ExpertReader:
    def __init__(self, build: Builder, layer: str, config: MoeConfig) -> None:
        self._build = build
        self._weights = build.weights
        self._layer = layer
        self._hidden = build.config.hidden_size
        self._config = config
        self._forms: set[tuple[bool, int]] = set()
        mlp, sparse = f"{layer}.mlp.experts", f"{layer}.block_sparse_moe"
        layouts: dict[str, Callable[[int], Experts]] = {
            f"{mlp}.0.gate_proj.weight": partial(self._apart, mlp, "gate_proj up_proj down_proj"),
            f"{sparse}.experts.0.w1.weight": partial(self._apart, f"{sparse}.experts", "w1 w3 w2"),
        }
        for gate_up, down in (
            (f"{sparse}.input_linear.weight", f"{sparse}.output_linear.weight"),
            (f"{sparse}.experts.gate_up_proj", f"{sparse}.experts.down_proj"),
            (f"{mlp}.gate_up_proj", f"{mlp}.down_proj"),
        ):
            layouts[gate_up] = partial(self._stacked, gate_up, down)
        self._read = layouts[self._weights.first(*layouts)]
        if config.bias:
            self._read = partial(self._gpt_oss, mlp)

    def read(self, index: int) -> Experts:
        """One expert, as a stack of one."""
        expert = self._read(index)
        self._forms.add((expert.down_scales is None, expert.group))
        if len(self._forms) > 1:
            raise SetupError(
                f"expert {index} of {self._layer} is quantised in another way than those before "
                "it, which the worker does not support"
            )
        return expert

    def _slice(self, name: str, index: int, *shape: int, packed: bool = False) -> Tensor:
        return self._weights.read_row(name, index, self._config.num_experts, *shape, packed=packed)

    def _apart(self, prefix: str, names: str, index: int) -> Experts:
        gate, up, down = (f"{prefix}.{index}.{name}.weight" for name in names.split())
        read, width, hidden = self._build.matrix, self._config.width, self._hidden
        gate_up = join([read(gate, width, hidden), read(up, width, hidden)])
        return _expert(gate_up, read(down, hidden, width))

    def _stacked(self, gate_up: str, down: str, index: int) -> Experts:
        count, width, hidden = self._config.num_experts, self._config.width, self._hidden
        return _expert(
            self._build.matrix(gate_up, count, 2 * width, hidden, index=index),
            self._build.matrix(down, count, hidden, width, index=index),
        )

    def _gpt_oss(self, prefix: str, index: int) -> Experts:
        """Gate and up rows alternate. Matrices are MXFP4, or else stored transposed."""
        width, hidden = self._config.width, self._hidden

        def gate_first(rows: Tensor) -> Tensor:
            return torch.cat([rows[0::2], rows[1::2]])

        def matrix(name: str, rows: int, columns: int, gated: bool = False) -> Matrix:
            if packed := self._weights.first(name, f"{name}_blocks") != name:
                weight = expand_mxfp4(
                    self._slice(f"{name}_blocks", index, rows, columns // 32, 16, packed=True),
                    self._slice(f"{name}_scales", index, rows, columns // 32, packed=True),
                )
            else:
                weight = self._slice(name, index, columns, rows).T
            weight = gate_first(weight) if gated else weight
            return self._build.converted(name, weight, powers_of_two=packed)

        gate_up = matrix(f"{prefix}.gate_up_proj", 2 * width, hidden, gated=True)
        expert = _expert(gate_up, matrix(f"{prefix}.down_proj", hidden, width))
        gate_up_bias = self._slice(f"{prefix}.gate_up_proj_bias", index, 2 * width)
        return replace(
            expert,
            gate_up_bias=gate_first(gate_up_bias)[None],
            down_bias=self._slice(f"{prefix}.down_proj_bias", index, hidden)[None],
            swiglu_limit=self._config.swiglu_limit,
        )
