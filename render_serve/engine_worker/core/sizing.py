"""How many KV blocks there is room for."""

import numpy as np
import torch

from render_serve.engine_worker.core.batching import HostBatch, to_device
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.options import EngineOptions
from render_serve.kernels.interface import KVCache
from render_serve.protocol.errors import SetupError

_CPU_CACHE_BYTES = 2 << 30
# For CUDA graphs, cuBLAS workspaces, kernels that load later, and fragmentation.
_GPU_RESERVE_BYTES = 1 << 30
# Logits, weights, a padded copy, logprobs, and a sort's values, indices and scratch.
_LOGIT_COPIES = 10


def block_bytes(model: Model, block_size: int) -> int:
    config = model.config
    elements = 2 * config.num_layers * config.num_kv_heads * config.head_dim * block_size
    return elements * model.kernels.dtype.itemsize


def new_caches(model: Model, num_blocks: int, block_size: int) -> list[KVCache]:
    config = model.config
    return [
        model.kernels.new_cache(num_blocks, block_size, config.num_kv_heads, config.head_dim)
        for _ in range(config.num_layers)
    ]


def count_blocks(model: Model, options: EngineOptions, tokens: int, seqs: int) -> int:
    """`tokens` and `seqs` bound one step. Raises `SetupError`."""
    size, cause = options.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
    if size is None and model.kernels.device.type == "cuda":
        size, cause = gpu_room(model, options, tokens, seqs), "--gpu-memory-utilization"
    each = block_bytes(model, options.block_size)
    blocks = (_CPU_CACHE_BYTES if size is None else size) // each
    if blocks < 1:
        raise SetupError(f"there is no room for one KV block of {each} bytes: raise {cause}")
    return min(blocks, (2**31 - 1) // options.block_size)  # Slots are int32.


def _run_largest_step(model: Model, tokens: int, block_size: int) -> None:
    """Runs `tokens` tokens as prompts of one block each, on a cache of its own."""
    blocks = -(-tokens // block_size)
    slots = np.arange(tokens, dtype=np.int32)
    starts = np.minimum(np.arange(blocks + 1, dtype=np.int32) * block_size, tokens)
    host = HostBatch(
        token_ids=slots % model.config.vocab_size,
        positions=slots % min(block_size, model.config.max_model_len),
        slots=slots,
        query_starts=starts,
        context_lens=np.diff(starts),
        block_tables=np.arange(blocks, dtype=np.int32)[:, None],
    )
    config = model.config
    cache = model.kernels.new_cache(blocks, block_size, config.num_kv_heads, config.head_dim)
    model.forward(*to_device(host, model.kernels.device), [cache] * config.num_layers)


def gpu_room(model: Model, options: EngineOptions, tokens: int, seqs: int) -> int:
    device = model.kernels.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    _run_largest_step(model, tokens, options.block_size)
    torch.cuda.synchronize(device)
    activations = torch.cuda.max_memory_allocated(device) - before
    sampling = _LOGIT_COPIES * 4 * seqs * model.config.vocab_size
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    return min(free, allowed) - activations - sampling - _GPU_RESERVE_BYTES
