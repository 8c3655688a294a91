"""The one decoder that serves every architecture."""

from collections.abc import Sequence

from torch import Tensor

from render_serve.engine_worker.models.adapters import Adapter
from render_serve.engine_worker.models.builder import Builder
from render_serve.engine_worker.models.config import ModelConfig
from render_serve.engine_worker.models.layers import Block
from render_serve.engine_worker.models.vision import VisionTower
from render_serve.engine_worker.models.weights import Weights
from render_serve.kernels.interface import Batch, Kernels, KVCache


class Model:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.config = config
        self.kernels = kernels
        # Their names, in the order of `Batch.adapters`.
        self.adapters: Sequence[str] = tuple(adapter.name for adapter in adapters)
        build = Builder(config, weights, kernels, adapters)
        # The largest tensors go first, while there is room to hold each twice.
        shape = (config.vocab_size, config.hidden_size)
        name = config.prefix
        self._embedding = kernels.pack_linear(weights.read(f"{name}.embed_tokens.weight", *shape))
        self._head = self._embedding
        if not config.tied_embeddings:
            self._head = kernels.pack_linear(weights.read("lm_head.weight", *shape))
        self._cos_sin = config.rope.table(config.max_model_len).to(kernels.device)
        self._blocks = [Block(build, index) for index in range(config.num_layers)]
        final_norm = build.vector(f"{name}.norm.weight", config.hidden_size) * config.logit_scale
        self._next_norms = [*(block.attention_norm for block in self._blocks[1:]), final_norm]
        self._fused = kernels.fuse(self._forward)
        self.tower = VisionTower(build, config.vision) if config.vision else None

    def forward(self, token_ids: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        """Writes the tokens' keys and values to `caches`, one for each layer, and returns [T, H].

        Never waits for the device, so it can be captured in a CUDA graph.
        """
        return self._fused(token_ids, batch, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """Rows of `forward`'s result to float32 [rows, vocabulary]."""
        return self.kernels.linear(hidden, self._head).float()

    def _forward(self, token_ids: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        kernels, eps, scale = self.kernels, self.config.norm_eps, self.config.residual_scale
        residual = kernels.embed(token_ids, self._embedding, self.config.embedding_scale, batch)
        x = kernels.rms_norm(residual, self._blocks[0].attention_norm, eps)
        for block, cache, next_norm in zip(self._blocks, caches, self._next_norms, strict=True):
            x = block.attention(x, batch, cache, self._cos_sin)
            x = kernels.add_rms_norm(x, residual, block.mlp_norm, eps, scale)
            x = block.mlp(x, batch)
            x = kernels.add_rms_norm(x, residual, next_norm, eps, scale)
        return x
