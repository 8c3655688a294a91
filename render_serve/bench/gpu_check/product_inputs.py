"""Shapes and random inputs for 8-bit weights and adapters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from render_serve.bench.gpu_check.inputs import noise, scattered_batch
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Batch, Experts, Kernels, Lora


class LayerShape(NamedTuple):
    inputs: int
    sizes: tuple[int, ...]  # The outputs of each projection.


LLAMA_8B_LAYERS = {
    "qkv": LayerShape(4096, (4096, 1024, 1024)),
    "output": LayerShape(4096, (4096,)),
    "gate and up": LayerShape(4096, (14336, 14336)),
    "down": LayerShape(14336, (4096,)),
}


def rounded(weight: Tensor, group: int) -> Fp8:
    """The scales differ widely, so that a kernel that takes the wrong one is far off."""
    *rows, inputs = weight.shape
    groups = -(-inputs // (group or inputs))
    scales = torch.rand((*rows, groups), device=weight.device).add_(0.2).div_(100 * inputs**0.5)
    values = (weight * (100 * inputs**0.5)).clamp_(-448, 448)
    return Fp8(values.to(torch.float8_e4m3fn), scales, group)


def rounded_experts(experts: Experts, group: int) -> Experts:
    gate_up, down = rounded(experts.gate_up, group), rounded(experts.down, group)
    return replace(
        experts, gate_up=gate_up.values, gate_up_scales=gate_up.scales,
        down=down.values, down_scales=down.scales, group=group,
    )  # fmt: skip


def random_lora(kernels: Kernels, shape: LayerShape, ranks: Sequence[int]) -> Lora:
    count, highest = len(ranks), max(ranks)
    down = noise(kernels, count, len(shape.sizes), highest, shape.inputs, scale=shape.inputs**-0.5)
    up = noise(kernels, count, sum(shape.sizes), highest)
    for index, rank in enumerate(ranks):
        down[index, :, rank:], up[index, :, rank:] = 0, 0
    return Lora(down, up, torch.tensor(ranks, dtype=torch.int32), shape.sizes)


def adapter_batch(adapters: Tensor, device: torch.device) -> Batch:
    batch, _ = scattered_batch([(0, len(adapters))], device)
    return replace(batch, adapters=adapters.to(device, torch.int32))
