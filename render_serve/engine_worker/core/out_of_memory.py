"""Tells a lack of memory from other faults, and says which flag to change."""

import torch

from render_serve.engine_worker.engine_options import EngineOptions

# Only torch's GPU allocator has a type of its own. These come from the driver, cuBLAS and the host.
_SIGNS = (
    "out of memory",
    "_ALLOC_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
    "allocate memory",
    "not enough memory",
)


class StepOutOfMemory(MemoryError):
    """The message is fit for clients."""


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(sign in str(error) for sign in _SIGNS)


def remedy(options: EngineOptions, device: torch.device) -> str:
    """For when the weights fit, but the KV cache and a step's tensors beside them do not."""
    automatic = device.type == "cuda" and options.kv_cache_memory_bytes is None
    cache = "--gpu-memory-utilization" if automatic else "--kv-cache-memory-bytes"
    return f"lower {cache}, --max-num-batched-tokens or --max-num-seqs"
