"""Copies between the host and a GPU that leave the host free to go on."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU, the result shares its memory with `values`."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":  # A copy from pageable memory may wait for the GPU's queue.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def mark(device: torch.device) -> torch.cuda.Event | None:
    """The end of all the work that is queued so far. Only a GPU has a queue."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def download(tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
    """Starts a copy to the host. The result waits for it, and for no work that is queued later."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> npt.NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait
