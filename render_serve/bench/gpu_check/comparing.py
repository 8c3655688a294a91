"""Holds a Triton kernel to the torch reference, which gets the same inputs in float32."""

from collections.abc import Callable

import torch
from torch import Tensor

from render_serve.kernels.interface import Kernels
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.select import select_kernels

# Of a row's length. Bfloat16 keeps 8 bits, and the interpreter cuts them rather than rounds.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}

Pairs = list[tuple[Tensor, Tensor]]
Check = Callable[[Kernels, Kernels], Pairs]


def compare(check: Check, device: torch.device, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    errors = []
    for got, wanted in check(
        select_kernels("triton", device, dtype), TorchKernels(device, torch.float32)
    ):
        if got.shape != wanted.shape:
            raise AssertionError(f"the shape is {tuple(got.shape)}, not {tuple(wanted.shape)}")
        length = wanted.float().norm(dim=-1).clamp(min=1e-6)
        errors.append(float(((got.float() - wanted).norm(dim=-1) / length).max()))
    if not all(error <= TOLERANCE[dtype] for error in errors):
        raise AssertionError(f"the errors are {errors}")
    return f"worst row off by {max(errors):.1e}"
