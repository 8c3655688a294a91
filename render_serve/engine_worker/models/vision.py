"""Idefics3's vision tower and connector: one tile of pixels to embeddings for the decoder."""

from collections.abc import Generator
from typing import TypeAlias

import torch
from torch import Tensor

from render_serve.engine_worker.models.builder import Builder
from render_serve.engine_worker.models.config import VisionConfig
from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import Linear

# Yields the multiply-adds of each slice of the work that it has done, and returns the embeddings.
Encoding: TypeAlias = Generator[int, None, Tensor]

_NAME = "model.vision_model"
_PAGE = 16


def _norm(build: Builder, name: str, size: int) -> tuple[Tensor, Tensor]:
    return build.vector(f"{name}.weight", size), build.vector(f"{name}.bias", size)


class _Layer:
    def __init__(self, build: Builder, config: VisionConfig, name: str) -> None:
        hidden, width = config.hidden_size, config.intermediate_size

        def linear(outputs: int, inputs: int, *parts: str) -> Linear:
            rows = {f"{name}.{part}": outputs for part in parts}
            return build.linear(rows, inputs, bias=True)

        self.attention_norm = _norm(build, f"{name}.layer_norm1", hidden)
        self.qkv = linear(hidden, hidden, *(f"self_attn.{x}_proj" for x in "qkv"))
        self.output = linear(hidden, hidden, "self_attn.out_proj")
        self.mlp_norm = _norm(build, f"{name}.layer_norm2", hidden)
        self.up = linear(width, hidden, "mlp.fc1")
        self.down = linear(hidden, width, "mlp.fc2")


class VisionTower:
    """Patches lie in the order in which the connector joins them, which attention cannot tell."""

    def __init__(self, build: Builder, config: VisionConfig) -> None:
        self.config = config
        kernels = self._kernels = build.kernels
        read, hidden, patch = build.weights.read, config.hidden_size, config.patch_size
        patches, size = config.side**2, hidden // config.num_heads
        name = f"{_NAME}.embeddings.patch_embedding"
        filters = read(f"{name}.weight", hidden, 3, patch, patch).permute(0, 2, 3, 1).flatten(1)
        self._patch = kernels.pack_linear(filters, read(f"{name}.bias", hidden))
        positions = read(f"{_NAME}.embeddings.position_embedding.weight", patches, hidden)
        self._positions = self._grouped(positions, 1).to(kernels.device, torch.float32, copy=True)
        self._layers = [
            _Layer(build, config, f"{_NAME}.encoder.layers.{index}")
            for index in range(config.num_layers)
        ]
        self._final_norm = _norm(build, f"{_NAME}.post_layernorm", hidden)
        rows = {"model.connector.modality_projection.proj": build.config.hidden_size}
        joined = hidden * config.scale_factor**2
        self._connector = build.linear(rows, joined, bias=False)
        # Attention reads pages, so each layer in turn writes these, with a rotation by no angle.
        blocks = -(-patches // _PAGE)
        self._cache = kernels.new_cache(blocks, _PAGE, config.num_heads, size)
        self._batch = make_batch([(0, patches)], [range(blocks)], _PAGE, kernels.device)
        self._cos_sin = torch.zeros((patches, size), device=kernels.device)
        self._cos_sin[:, : size // 2] = 1

    def encode(self, pixels: Tensor) -> Encoding:
        """Takes a normalised tile, [height, width, 3], and gives float32 [tile_tokens, H].

        There are four slices of about one size to a layer. Others may run between any two.
        """
        kernels, config = self._kernels, self.config
        eps, edge = config.norm_eps, config.side * config.patch_size
        patches = self._grouped(pixels[:edge, :edge].to(kernels.dtype), config.patch_size)
        x, residual = kernels.linear(patches, self._patch), self._positions.clone()
        yield self._work(self._patch)
        for layer in self._layers:
            x = kernels.add_layer_norm(x, residual, *layer.attention_norm, eps)
            x = kernels.linear(x, layer.qkv)
            yield self._work(layer.qkv)
            x = kernels.linear(self._attend(x), layer.output)
            yield self._work(layer.output) + 2 * len(x) * x.numel()
            x = kernels.add_layer_norm(x, residual, *layer.mlp_norm, eps)
            x = kernels.gelu_linear(x, layer.up)
            yield self._work(layer.up)
            x = kernels.linear(x, layer.down)
            yield self._work(layer.down)
        x = kernels.add_layer_norm(x, residual, *self._final_norm, eps)
        return kernels.linear(x.view(config.tile_tokens, -1), self._connector).float()

    def trial(self) -> None:
        """Runs every kernel once."""
        edge = self.config.image_size
        for _ in self.encode(torch.zeros((edge, edge, 3), device=self._kernels.device)):
            pass

    def _attend(self, qkv: Tensor) -> Tensor:
        kernels, cache, batch = self._kernels, self._cache, self._batch
        q, k, v = qkv.view(len(qkv), 3, self.config.num_heads, -1).unbind(1)
        q = kernels.rope_and_cache(q, k, v, self._cos_sin, cache, batch)
        return kernels.attention(q, cache, batch, q.shape[2] ** -0.5, causal=False).flatten(1)

    def _grouped(self, square: Tensor, patch: int) -> Tensor:
        """One row for each patch of `patch` cells a side."""
        side, scale = self.config.side, self.config.scale_factor
        axis = (side // scale, scale, patch)
        return square.reshape(*axis, *axis, -1).permute(0, 3, 1, 4, 2, 5, 6).reshape(side**2, -1)

    def _work(self, layer: Linear) -> int:
        return self.config.side**2 * layer.in_features * layer.out_features
