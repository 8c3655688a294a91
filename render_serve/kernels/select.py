"""Chooses a back end, and says which and why."""

import logging

import torch

from render_serve.kernels.cpu.backend import CpuKernels
from render_serve.kernels.interface import Kernels, KernelsUnavailable
from render_serve.kernels.reference import TorchKernels

__all__ = ["KernelsUnavailable", "select_kernels"]

logger = logging.getLogger(__name__)


def select_kernels(
    name: str, device: torch.device | str, dtype: torch.dtype, threads: int | None = None
) -> Kernels:
    """`name` is "auto", "torch", "cpu" or "triton". Only "auto" falls back; the others raise."""
    device = torch.device(device)
    wanted = name
    if name == "auto":
        wanted = {"cuda": "triton", "cpu": "cpu"}.get(device.type, "torch")
    try:
        kernels = _build(wanted, device, dtype, threads)
    except KernelsUnavailable as error:
        if name != "auto":
            raise
        logger.warning("Falling back to the slower torch kernels: %s", error)
        kernels = _build("torch", device, dtype, threads)
    logger.info("Using the %s kernels on %s in %s", kernels.name, device, dtype)
    return kernels


def _build(name: str, device: torch.device, dtype: torch.dtype, threads: int | None) -> Kernels:
    if name == "torch":
        if threads is not None:
            torch.set_num_threads(threads)
        return TorchKernels(device, dtype)
    if name == "cpu":
        kernels = CpuKernels(device, dtype, threads)
        # After a parallel operation, torch's idle threads would spin on the cores that ours need.
        torch.set_num_threads(1)
        logger.info("The cpu kernels use %s on %d threads", kernels.isa, kernels.threads)
        return kernels
    if name == "triton":
        try:
            from render_serve.kernels.triton_backend.backend import TritonKernels
        except ImportError as error:
            raise KernelsUnavailable(f"the triton kernels cannot be imported: {error}") from error
        return TritonKernels(device, dtype)
    raise KernelsUnavailable(f"there are no kernels named {name!r}")
