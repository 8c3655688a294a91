"""The kernels in Triton, with tiles sized for an H100. None of them waits for the device."""

from render_serve.kernels.triton_backend.backend import TritonKernels

__all__ = ["TritonKernels"]
