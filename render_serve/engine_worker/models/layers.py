"""The layers that every architecture shares. Each reads and packs its own weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from render_serve.engine_worker.models.config import ModelConfig, MoeConfig
from render_serve.engine_worker.models.experts import ExpertReader
from render_serve.engine_worker.models.weights import Weights
from render_serve.kernels.interface import Batch, Kernels, KVCache, Routing


@dataclass(frozen=True, slots=True)
class Builder:
    config: ModelConfig
    weights: Weights
    kernels: Kernels

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(name, size).to(self.kernels.device, torch.float32, copy=True)

    def matrix(
        self, rows: dict[str, int], columns: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of the named projections of one input, joined end to end."""
        read = self.weights.read
        weight = torch.cat([read(f"{name}.weight", size, columns) for name, size in rows.items()])
        if not bias:
            return weight, None
        return weight, torch.cat([read(f"{name}.bias", size) for name, size in rows.items()])


class Attention:
    def __init__(self, build: Builder, name: str, window: int | None) -> None:
        config, kernels = build.config, build.kernels
        self._config = config
        self._kernels = kernels
        self._window = window
        hidden, size = config.hidden_size, config.head_dim
        self._heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        rows = {f"{name}.{x}_proj": n * size for x, n in zip("qkv", self._heads, strict=True)}
        self._qkv = kernels.pack_linear(*build.matrix(rows, hidden, config.qkv_bias))
        self._output = kernels.pack_linear(
            *build.matrix({f"{name}.o_proj": hidden}, config.num_heads * size, config.output_bias)
        )
        self._qk_norm = self._sinks = None
        if config.family.qk_norm:
            self._qk_norm = [build.vector(f"{name}.{x}_norm.weight", size) for x in "qk"]
        if config.family.sinks:
            self._sinks = build.vector(f"{name}.sinks", config.num_heads)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache, cos_sin: Tensor) -> Tensor:
        config, kernels = self._config, self._kernels
        heads = kernels.linear(x, self._qkv).view(len(x), -1, config.head_dim)
        q, k, v = heads.split_with_sizes(self._heads, dim=1)
        if self._qk_norm:
            q = kernels.rms_norm(q, self._qk_norm[0], config.norm_eps)
            k = kernels.rms_norm(k, self._qk_norm[1], config.norm_eps)
        q = kernels.rope_and_cache(q, k, v, cos_sin, cache, batch)
        out = kernels.attention(q, cache, batch, config.attention_scale, self._window, self._sinks)
        return kernels.linear(out.flatten(1), self._output)


class Mlp:
    def __init__(self, build: Builder, layer: str) -> None:
        config, self._kernels = build.config, build.kernels
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        rows = {f"{layer}.mlp.gate_proj": width, f"{layer}.mlp.up_proj": width}
        self._gate_up = self._kernels.pack_gated(*build.matrix(rows, hidden, bias))
        self._down = self._kernels.pack_linear(
            *build.matrix({f"{layer}.mlp.down_proj": hidden}, width, bias)
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._kernels.linear(self._kernels.gated_linear(x, self._gate_up), self._down)


class Moe:
    _ROUTERS = (
        "mlp.gate",
        "mlp.router",
        "block_sparse_moe.gate",
        "block_sparse_moe.router",
        "block_sparse_moe.router.layer",
    )

    def __init__(self, build: Builder, layer: str, moe: MoeConfig) -> None:
        hidden, self._kernels = build.config.hidden_size, build.kernels
        router = build.weights.first(*(f"{layer}.{name}.weight" for name in self._ROUTERS))
        self._router = self._kernels.pack_linear(
            *build.matrix({router.removesuffix(".weight"): moe.num_experts}, hidden, moe.bias)
        )
        self._routing = Routing(moe.top_k, renormalize=moe.renormalize)
        reader = ExpertReader(build.weights, layer, hidden, moe)
        self._experts = self._kernels.stack_experts(moe.num_experts, reader.read)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        weights, chosen = kernels.route(kernels.linear(x, self._router), self._routing, batch)
        return kernels.moe(x, self._experts, weights, chosen)


class Block:
    def __init__(self, build: Builder, index: int) -> None:
        config, name = build.config, f"{build.config.prefix}.layers.{index}"
        self.attention_norm = build.vector(f"{name}.input_layernorm.weight", config.hidden_size)
        self.attention = Attention(build, f"{name}.self_attn", config.windows[index])
        self.mlp_norm = build.vector(f"{name}.post_attention_layernorm.weight", config.hidden_size)
        moe = config.moe
        self.mlp = Moe(build, name, moe) if moe and index in moe.layers else Mlp(build, name)
