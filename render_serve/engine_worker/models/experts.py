"""Reads a layer's experts, in each of the layouts that checkpoints use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from render_serve.engine_worker.models.config import MoeConfig
from render_serve.engine_worker.models.weights import Weights
from render_serve.kernels.interface import Experts

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
_NIBBLES = torch.cat([_E2M1, -_E2M1])
_BYTES = torch.stack([_NIBBLES.repeat(16), _NIBBLES.repeat_interleave(16)], dim=1)


def expand_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[rows, groups, 16] bytes, low nibble first, and an exponent for each group, to bfloat16."""
    values = _BYTES.index_select(0, blocks.flatten().int()).view(*scales.shape, 32)
    return values.mul_(torch.exp2(scales.float() - 127).bfloat16()[..., None]).flatten(1)


class ExpertReader:
    """`read(index)` gives one expert, as a stack of one."""

    def __init__(self, weights: Weights, layer: str, hidden: int, config: MoeConfig) -> None:
        self._weights = weights
        self._hidden = hidden
        self._config = config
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
        self.read = layouts[weights.first(*layouts)]
        if config.bias:
            self.read = partial(self._gpt_oss, mlp)

    def _slice(self, name: str, index: int, *shape: int, packed: bool = False) -> Tensor:
        return self._weights.read_row(name, index, self._config.num_experts, *shape, packed=packed)

    def _apart(self, prefix: str, names: str, index: int) -> Experts:
        gate, up, down = (f"{prefix}.{index}.{name}.weight" for name in names.split())
        read, width, hidden = self._weights.read, self._config.width, self._hidden
        gate_up = torch.cat([read(gate, width, hidden), read(up, width, hidden)])
        return Experts(gate_up[None], read(down, hidden, width)[None])

    def _stacked(self, gate_up: str, down: str, index: int) -> Experts:
        width, hidden = self._config.width, self._hidden
        return Experts(
            self._slice(gate_up, index, 2 * width, hidden)[None],
            self._slice(down, index, hidden, width)[None],
        )

    def _gpt_oss(self, prefix: str, index: int) -> Experts:
        """Gate and up rows alternate. Matrices are MXFP4, or else stored transposed."""
        width, hidden = self._config.width, self._hidden

        def matrix(name: str, rows: int, columns: int) -> Tensor:
            if self._weights.first(name, f"{name}_blocks") == name:
                return self._slice(name, index, columns, rows).T
            return expand_mxfp4(
                self._slice(f"{name}_blocks", index, rows, columns // 32, 16, packed=True),
                self._slice(f"{name}_scales", index, rows, columns // 32, packed=True),
            )

        def gate_first(rows: Tensor) -> Tensor:
            return torch.cat([rows[0::2], rows[1::2]])[None]

        return Experts(
            gate_first(matrix(f"{prefix}.gate_up_proj", 2 * width, hidden)),
            matrix(f"{prefix}.down_proj", hidden, width)[None],
            gate_first(self._slice(f"{prefix}.gate_up_proj_bias", index, 2 * width)),
            self._slice(f"{prefix}.down_proj_bias", index, hidden)[None],
            self._config.swiglu_limit,
        )
