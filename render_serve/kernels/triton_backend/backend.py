"""The Triton kernels behind the common interface."""

import torch
from torch import Tensor

from render_serve.kernels.interface import (
    Batch,
    Experts,
    KernelsUnavailable,
    KVCache,
    Linear,
    Routing,
)
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.triton_backend import rowwise
from render_serve.kernels.triton_backend.attention import attention
from render_serve.kernels.triton_backend.experts import moe
from render_serve.kernels.triton_backend.routing import route
from render_serve.kernels.triton_backend.tiles import INTERPRETED

_H100_PROCESSORS = 132


class TritonKernels(TorchKernels):
    """Dense layers stay with cuBLAS. Pages are [blocks, kv_heads, block_size, head_dim].

    One head's part of a page is then contiguous: 4 KiB at the usual sizes.
    """

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._processors = _H100_PROCESSORS
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            if properties.major < 8:
                raise KernelsUnavailable(f"{properties.name} is older than Ampere")
            self._processors = properties.multi_processor_count
        elif device.type == "cpu" and not INTERPRETED:
            raise KernelsUnavailable("Triton needs a GPU, or TRITON_INTERPRET=1")
        sample = torch.zeros((1, 32), device=device, dtype=dtype)
        try:
            self.swiglu(sample)
        except Exception as error:  # Triton has no one type for a missing compiler or driver.
            raise KernelsUnavailable(
                "Triton cannot launch a kernel. It needs a C compiler, Python's headers and the "
                f"driver's libcuda: {' '.join(str(error).split())[:300]}"
            ) from error

    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        pages = self.allocate((2, num_blocks, kv_heads, block_size, head_dim), self.dtype)
        return KVCache(pages[0], pages[1], block_size)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.norm(x, None, weight, None, eps, 1.0, self.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        return rowwise.norm(x, residual, weight, None, eps, scale, self.dtype)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return rowwise.norm(x, residual, weight, bias, eps, 1.0, self.dtype)

    def gelu_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return rowwise.activate(self.linear(x, layer), gated=False)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return rowwise.activate(gate_up, gated=True)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        return rowwise.rope_and_cache(q, k, v, cos_sin, cache, batch)

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        causal: bool = True,
    ) -> Tensor:
        return attention(q, cache, batch, scale, window, sinks, causal, self._processors)

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        return route(logits, routing, batch)

    def moe(self, x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
        return moe(x, experts, weights, chosen)
