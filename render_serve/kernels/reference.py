"""The kernels in plain torch: the definition of right, and the fallback."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Batch, Experts, Kernels, KVCache, Linear, Lora, Routing

_SCORES_AT_ONCE = 1 << 24  # Bounds attention's memory at long contexts.


class TorchKernels(Kernels):
    """Pages are [blocks, block_size, kv_heads, head_dim]."""

    name = "torch"

    def _place(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype if tensor.dtype is torch.float8_e4m3fn else self.dtype
        return tensor.to(self.device, dtype).contiguous()

    def _place_bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else self._place(bias)

    def _place_scales(self, scales: Tensor | None) -> Tensor | None:
        return None if scales is None else scales.to(self.device, torch.float32).contiguous()

    def _expand(self, weight: Tensor, scales: Tensor | None, group: int) -> Tensor:
        return weight if scales is None else Fp8(weight, scales, group).expand().to(self.dtype)

    def pack_linear(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        values, scales, group = weight if isinstance(weight, Fp8) else (weight, None, 0)
        outputs, inputs = values.shape
        placed = (self._place(values), self._place_bias(bias))
        return Linear(*placed, inputs, outputs, self._place_scales(scales), group)

    def pack_lora(self, lora: Lora) -> Lora:
        down, up = self._place(lora.down), self._place(lora.up)
        return replace(lora, down=down, up=up, ranks=lora.ranks.to(self.device))

    def pack_experts(self, experts: Experts) -> Experts:
        return replace(
            experts,
            gate_up=self._place(experts.gate_up),
            down=self._place(experts.down),
            gate_up_bias=self._place_bias(experts.gate_up_bias),
            down_bias=self._place_bias(experts.down_bias),
            gate_up_scales=self._place_scales(experts.gate_up_scales),
            down_scales=self._place_scales(experts.down_scales),
        )

    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        shape = (2, num_blocks, block_size, kv_heads, head_dim)
        pages = torch.empty(shape, device=self.device, dtype=self.dtype)
        return KVCache(pages[0], pages[1], block_size)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return F.linear(x, self._expand(layer.weight, layer.scales, layer.group), layer.bias)

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, batch: Batch) -> Tensor:
        if (adapters := batch.adapters) is None:
            return out
        for adapter in set(adapters.tolist()) - {-1}:
            rows = adapters == adapter
            parts = zip(
                lora.down[adapter], lora.up[adapter].split_with_sizes(lora.sizes), strict=True
            )
            out[rows] += torch.cat([F.linear(F.linear(x[rows], a), b) for a, b in parts], 1)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(self.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        return self.rms_norm(residual.add_(x, alpha=scale), weight, eps)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return F.layer_norm(residual.add_(x), weight.shape, weight, bias, eps).to(self.dtype)

    def gelu_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return F.gelu(self.linear(x, layer), approximate="tanh")

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(self.dtype)

        slots, _ = batch.pages(cache)
        real = slots >= 0
        cache.keys.flatten(0, 1)[slots[real]] = rotate(k)[real]
        cache.values.flatten(0, 1)[slots[real]] = v[real]
        return rotate(q)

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
        out = torch.zeros_like(q)
        starts, size = batch.query_starts.tolist(), cache.block_size
        _, tables = batch.pages(cache)
        for row, length in enumerate(batch.context_lens.tolist()):
            if length == 0:
                continue
            oldest = max(0, length - (starts[row + 1] - starts[row]) - (window or length) + 1)
            blocks = tables[row, oldest // size : -(-length // size)]
            seen = slice(oldest % size, oldest % size + length - oldest)
            keys = cache.keys[blocks].flatten(0, 1)[seen].float()
            values = cache.values[blocks].flatten(0, 1)[seen].float()
            stride = max(1, _SCORES_AT_ONCE // (length * q.shape[1]))
            for first in range(starts[row], starts[row + 1], stride):
                span = slice(first, min(first + stride, starts[row + 1]))
                groups = torch.unflatten(q[span].float(), 1, (keys.shape[1], -1))
                scores = torch.einsum("qhgd,khd->hgqk", groups, keys) * scale
                if causal:
                    age = batch.positions[span, None] - torch.arange(
                        oldest, length, device=q.device
                    )
                    scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
                if sinks is not None:
                    sink = sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
                    scores = torch.cat([scores, sink], dim=-1)
                weights = scores.softmax(-1)[..., : len(keys)]
                out[span] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
        return out

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        ranked = scores if routing.bias is None else scores + routing.bias
        chosen = ranked.topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        padding = batch.slots[:, None] < 0
        return weights.masked_fill(padding, 0), chosen.masked_fill(padding, -1).int()

    def moe(self, x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen[chosen >= 0].unique().tolist():  # type: ignore[no-untyped-call]
            rows, ranks = torch.where(chosen == expert)
            y = self._expert(x[rows], experts, expert)
            out.index_add_(0, rows, y.float() * weights[rows, ranks, None])
        return out.to(self.dtype)

    def _expert(self, x: Tensor, experts: Experts, index: int) -> Tensor:
        def project(x: Tensor, weight: Tensor, scales: Tensor | None, b: Tensor | None) -> Tensor:
            own = None if scales is None else scales[index]
            matrix = self._expand(weight[index], own, experts.group)
            return F.linear(x, matrix, None if b is None else b[index])

        gate_up = project(x, experts.gate_up, experts.gate_up_scales, experts.gate_up_bias)
        if (limit := experts.swiglu_limit) is None:
            hidden = self.swiglu(gate_up)
        else:
            gate, up = gate_up.chunk(2, dim=-1)
            gate = gate.clamp(max=limit)
            hidden = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)
        return project(hidden, experts.down, experts.down_scales, experts.down_bias)
