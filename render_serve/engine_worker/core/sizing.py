"""How many KV blocks there is room for, and the trial steps that measure that on a GPU."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from render_serve.engine_worker.core.sliding_pool import window_pages
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.config import ModelConfig
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.sampling import sampler
from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import KVCache
from render_serve.protocol.errors import SetupError

TILE_CACHE_BYTES = 64 << 20  # For the embeddings of images.
_CPU_CACHE_BYTES = 2 << 30
# For CUDA graphs, cuBLAS workspaces, kernels that load later, and fragmentation.
_GPU_RESERVE_BYTES = 1 << 30


class CacheSize(NamedTuple):
    blocks: int
    longest: int  # The blocks of a sequence that is alone.
    window: int = 0  # 0: sliding layers keep every block, as the others do.
    own_pages: int = 0  # Set if every layer slides. Blocks then take no memory.


def block_bytes(model: Model, block_size: int) -> int:
    config = model.config
    elements = 2 * config.num_layers * config.num_kv_heads * config.head_dim * block_size
    return elements * model.kernels.dtype.itemsize


def cache_bytes(caches: Sequence[KVCache]) -> int:
    """Memory that two layers share counts once."""
    return sum({id(part): part.nbytes for x in caches for part in (x.keys, x.values)}.values())


def new_caches(
    model: Model, num_blocks: int, block_size: int, sliding: bool = False
) -> list[KVCache]:
    """With `sliding`, each sliding layer shares its memory with a full one, if there are any."""
    config = model.config
    kinds = [sliding and bool(window) for window in config.windows]
    shape = (num_blocks, block_size, config.num_kv_heads, config.head_dim)
    memory = [model.kernels.new_cache(*shape) for _ in range(max(map(kinds.count, (True, False))))]
    unused = {True: iter(memory), False: iter(memory)}
    return [next(unused[slides])._replace(slides=slides) for slides in kinds]


def size_cache(model: Model, options: EngineOptions, tokens: int, seqs: int) -> CacheSize:
    """`tokens` and `seqs` bound one step. Raises `SetupError`."""
    size, cause = options.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
    if model.kernels.device.type != "cuda":
        size = _host_room(size)
    elif size is None:
        size, cause = gpu_room(model, options, tokens, seqs), "--gpu-memory-utilization"
    each = block_bytes(model, options.block_size)
    if size < each:
        raise SetupError(f"there is no room for one KV block of {each} bytes: raise {cause}")
    return _divide(size // each, model.config, options.block_size)


def _divide(room: int, config: ModelConfig, block_size: int) -> CacheSize:
    """What fits in the memory of `room` blocks in every layer."""
    most = (2**31 - 1) // block_size  # Slots are int32.
    windows = [window for window in config.windows if window]
    window = max(windows, default=0)
    span, room = window_pages(window, block_size), min(room, most)
    if 0 < window < config.max_model_len and span <= room:
        if len(windows) == config.num_layers:
            blocks = min(room * -(-config.max_model_len // window), most)
            return CacheSize(blocks, blocks, window, room)
        # With any other mix of layers, pairs would leave memory unused.
        if 2 * len(windows) == config.num_layers:
            blocks = min(2 * room, most)
            return CacheSize(blocks, blocks - span, window)
    return CacheSize(room, room)


def _host_room(wanted: int | None) -> int:
    """Pages are touched as they fill, so too large a cache would fail only after hours of use."""
    memory = host_memory()
    if wanted is None:
        return min(_CPU_CACHE_BYTES, memory // 4)
    if wanted > memory:
        raise SetupError(
            f"--kv-cache-memory-bytes is {wanted >> 20} MiB, but this machine or container has "
            f"{memory >> 20} MiB of memory"
        )
    return wanted


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int((cgroup / name).read_text()))
    return min(sizes)


def gpu_room(model: Model, options: EngineOptions, tokens: int, seqs: int) -> int:
    device = model.kernels.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run_trial(model, new_caches(model, 1, options.block_size), tokens)
    torch.cuda.synchronize(device)
    activations = torch.cuda.max_memory_allocated(device) - before
    if model.tower:  # A tile that is half done keeps its tensors during the decoder's pass.
        torch.cuda.reset_peak_memory_stats(device)
        model.tower.trial()
        activations += torch.cuda.max_memory_allocated(device) - before + TILE_CACHE_BYTES
    sampling = model.kernels.logit_copies * 4 * seqs * model.config.vocab_size
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * options.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    return min(free, allowed) - activations - sampling - _GPU_RESERVE_BYTES


def run_trial(model: Model, caches: Sequence[KVCache], tokens: int) -> None:
    """One decoding sequence, and short prompts for the other tokens. All write to block 0."""
    config, device, block_size = model.config, model.kernels.device, caches[0].block_size
    length = min(block_size, config.max_model_len)
    spans = [(0, 1), *((0, min(length, tokens - done)) for done in range(1, tokens, length))]
    batch = make_batch(spans, [[0]] * len(spans), block_size, device)
    batch.max_context_len = config.max_model_len  # So that attention prepares for long contexts.
    token_ids = torch.arange(tokens, dtype=torch.int32, device=device) % config.vocab_size
    batch.adapters = torch.zeros_like(token_ids) if model.adapters else None
    model.forward(token_ids, batch, caches)


def warm_up(model: Model, caches: Sequence[KVCache], budget: int) -> None:
    """Compiles every kernel that a step of up to `budget` tokens can launch.

    Tiles follow the step's size, and compiling one while serving would stop every stream.
    """
    for power in range((budget - 1).bit_length() + 1):
        run_trial(model, caches, min(1 << power, budget))
    sampler.warm_up(model.kernels, model.config.vocab_size)
    if model.tower:
        model.tower.trial()
