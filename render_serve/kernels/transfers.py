"""Copies between the host and a GPU that leave the host free to go on."""

from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor


def staged(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Ready for a `non_blocking` copy. One from pageable memory may wait for the GPU's queue."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU, the result shares its memory with `values`."""
    return staged(values, device).to(device, non_blocking=True)
