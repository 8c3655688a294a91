"""Steps on made-up tokens, run at start-up to measure memory and to compile kernels."""

from collections.abc import Sequence

import torch

from render_serve.engine_worker.models.model import Model
from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import KVCache


def run_trial(model: Model, caches: Sequence[KVCache], tokens: int) -> None:
    """One decoding sequence, and short prompts for the other tokens. All write to block 0."""
    config, device, block_size = model.config, model.kernels.device, caches[0].block_size
    length = min(block_size, config.max_model_len)
    spans = [(0, 1), *((0, min(length, tokens - done)) for done in range(1, tokens, length))]
    batch = make_batch(spans, [[0]] * len(spans), block_size, device)
    batch.max_context_len = config.max_model_len  # So that attention prepares for long contexts.
    token_ids = torch.arange(tokens, dtype=torch.int32, device=device) % config.vocab_size
    model.forward(token_ids, batch, caches)


def warm_up(model: Model, caches: Sequence[KVCache], budget: int) -> None:
    """Compiles every kernel that a step of up to `budget` tokens can launch.

    Tiles follow the step's size, and compiling one while serving would stop every stream.
    """
    for power in range((budget - 1).bit_length() + 1):
        run_trial(model, caches, min(1 << power, budget))
