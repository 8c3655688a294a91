"""The Triton kernels behind the common interface."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from render_serve.kernels.draws import Settings
from render_serve.kernels.edits import Edit
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import (
    Batch,
    Experts,
    Forward,
    KernelsUnavailable,
    KVCache,
    Linear,
    Lora,
    Routing,
)
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.triton_backend import rowwise
from render_serve.kernels.triton_backend.attention import attention
from render_serve.kernels.triton_backend.draws import draw
from render_serve.kernels.triton_backend.edits import apply_edits
from render_serve.kernels.triton_backend.experts import moe
from render_serve.kernels.triton_backend.linear import fp8_linear
from render_serve.kernels.triton_backend.lora import add_lora, pack_lora
from render_serve.kernels.triton_backend.products import lay_out
from render_serve.kernels.triton_backend.routing import route
from render_serve.kernels.triton_backend.spans import Cut, Plan
from render_serve.kernels.triton_backend.tiles import INTERPRETED

_H100_PROCESSORS = 132


class TritonKernels(TorchKernels):
    """Plain dense layers stay with cuBLAS. Pages are [blocks, kv_heads, block_size, head_dim].

    One head's part of a page is then contiguous: 4 KiB at the usual sizes.
    """

    name = "triton"
    logit_copies = 6  # The logits, a copy for logprobs, and two lists or the logprobs' scratch.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._plans: dict[Cut, Plan] | None = None
        self.processors = _H100_PROCESSORS
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            if properties.major < 8:
                raise KernelsUnavailable(f"{properties.name} is older than Ampere")
            self.processors = properties.multi_processor_count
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

    def pack_linear(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        layer = super().pack_linear(weight, bias)
        if layer.scales is None:
            return layer
        values, scales = lay_out(layer.weight, layer.scales, layer.group)
        return replace(layer, weight=values, scales=scales)

    def pack_experts(self, experts: Experts) -> Experts:
        experts = super().pack_experts(experts)
        if experts.gate_up_scales is None or experts.down_scales is None:
            return experts
        gate_up, first = lay_out(experts.gate_up, experts.gate_up_scales, experts.group)
        down, second = lay_out(experts.down, experts.down_scales, experts.group)
        return replace(
            experts, gate_up=gate_up, gate_up_scales=first, down=down, down_scales=second
        )

    def pack_lora(self, lora: Lora) -> Lora:
        return pack_lora(lora, self.device, self.dtype)

    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        pages = self.allocate((2, num_blocks, kv_heads, block_size, head_dim), self.dtype)
        return KVCache(pages[0], pages[1], block_size)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if layer.scales is None:
            return super().linear(x, layer)
        return fp8_linear(x, layer, self.processors)

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, batch: Batch) -> Tensor:
        return add_lora(out, x, lora, batch.adapters, self.processors)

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
        plans = {} if self._plans is None else self._plans
        return attention(q, cache, batch, scale, window, sinks, causal, self.processors, plans)

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        return route(logits, routing, batch)

    def moe(self, x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
        return moe(x, experts, weights, chosen)

    def fuse(self, forward: Forward) -> Forward:
        """The layers of one pass share their plans for attention.

        No plan outlives its pass, so a captured graph makes its own at each replay.
        """

        def planned(token_ids: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
            self._plans = {}
            try:
                return forward(token_ids, batch, caches)
            finally:
                self._plans = None

        return planned

    def edit_logits(self, logits: Tensor, edits: Sequence[Edit]) -> None:
        apply_edits(logits, edits)

    def draw(self, logits: Tensor, settings: Settings) -> Tensor:
        return draw(logits, settings)
