"""The layers that every architecture shares. Each reads and packs its own weights."""

from collections.abc import Sequence

from torch import Tensor

from render_serve.engine_worker.models.builder import Builder
from render_serve.engine_worker.models.config import MoeConfig
from render_serve.engine_worker.models.experts import ExpertReader
from render_serve.kernels.interface import Batch, KVCache, Routing


class Projection:
    """Projections of one input as one product, with what each token's adapter adds."""

    def __init__(self, build: Builder, names: Sequence[str], bias: bool) -> None:
        self._kernels = build.kernels
        self._linear = self._kernels.pack_linear(*build.projection(names, bias))
        self._lora = build.lora(names)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._kernels.linear(x, self._linear)
        return self._kernels.add_lora(out, x, self._lora, batch) if self._lora else out


class GatedProjection:
    """Gate and up, with their activation. An adapter comes between them, so it prevents fusing."""

    def __init__(self, build: Builder, names: Sequence[str], bias: bool) -> None:
        kernels = self._kernels = build.kernels
        self._lora = build.lora(names)
        pack = kernels.pack_linear if self._lora else kernels.pack_gated
        self._linear = pack(*build.projection(names, bias))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        if not self._lora:
            return kernels.gated_linear(x, self._linear)
        return kernels.swiglu(
            kernels.add_lora(kernels.linear(x, self._linear), x, self._lora, batch)
        )


class Attention:
    def __init__(self, build: Builder, name: str, window: int | None) -> None:
        config = self._config = build.config
        self._kernels = build.kernels
        self._window = window
        self._heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self._qkv = Projection(build, [f"{name}.{x}_proj" for x in "qkv"], config.qkv_bias)
        self._output = Projection(build, [f"{name}.o_proj"], config.output_bias)
        self._qk_norm = self._sinks = None
        if config.family.qk_norm:
            self._qk_norm = [build.vector(f"{name}.{x}_norm.weight", config.head_dim) for x in "qk"]
        if config.family.sinks:
            self._sinks = build.vector(f"{name}.sinks", config.num_heads)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache, cos_sin: Tensor) -> Tensor:
        config, kernels = self._config, self._kernels
        heads = self._qkv(x, batch).view(len(x), -1, config.head_dim)
        q, k, v = heads.split_with_sizes(self._heads, dim=1)
        if self._qk_norm:
            q = kernels.rms_norm(q, self._qk_norm[0], config.norm_eps)
            k = kernels.rms_norm(k, self._qk_norm[1], config.norm_eps)
        q = kernels.rope_and_cache(q, k, v, cos_sin, cache, batch)
        out = kernels.attention(q, cache, batch, config.attention_scale, self._window, self._sinks)
        return self._output(out.flatten(1), batch)


class Mlp:
    def __init__(self, build: Builder, layer: str) -> None:
        name, bias = f"{layer}.mlp", build.config.mlp_bias
        self._gate_up = GatedProjection(build, [f"{name}.gate_proj", f"{name}.up_proj"], bias)
        self._down = Projection(build, [f"{name}.down_proj"], bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._gate_up(x, batch), batch)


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
        rows = {router.removesuffix(".weight"): moe.num_experts}
        self._router = build.linear(rows, hidden, moe.bias)
        self._routing = Routing(moe.top_k, renormalize=moe.renormalize)
        reader = ExpertReader(build, layer, moe)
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
