"""Weights in 8-bit floating point (E4M3), with scales. Activations keep their type."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fp8(NamedTuple):
    """Every row has its own scales, so per-tensor, per-channel and block scales take one form."""

    values: Tensor  # float8_e4m3fn [..., out, in], with no NaN.
    scales: Tensor  # float32 [..., out, groups]
    # The inputs that share a scale: a multiple of 32, and the last group may be short. 0: all.
    group: int = 0

    def expand(self) -> Tensor:
        """In float32."""
        scales = self.scales
        if self.group:
            scales = scales.repeat_interleave(self.group, -1)[..., : self.values.shape[-1]]
        return self.values.to(torch.float32) * scales
