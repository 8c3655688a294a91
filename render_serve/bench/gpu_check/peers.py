"""Torch's own GPU kernels on the same work, with their inputs laid out as suits them best."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from render_serve.bench.gpu_check.inputs import Calls
from render_serve.kernels.interface import Experts, KVCache

_BACK_ENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def attention(
    q: Tensor, caches: Sequence[KVCache], sequences: int, start: int, end: int
) -> dict[str, Calls]:
    """The keys are contiguous, not paged. On top of a cache, new tokens go unmasked."""
    _, kv_heads, _, size = caches[0].keys.shape
    causal = start == 0
    # Without a mask a group's heads can be rows of one tile, which reads each key once.
    queries = q.view(sequences, q.shape[1] if causal else kv_heads, -1, size)

    def call(back_end: SDPBackend, cache: KVCache) -> Tensor:
        keys, values = (x.view(sequences, kv_heads, -1, size)[:, :, :end] for x in cache[:2])
        with sdpa_kernel(back_end):
            return F.scaled_dot_product_attention(
                queries, keys, values, is_causal=causal, enable_gqa=causal
            )

    sides = {name: [partial(call, x, cache) for cache in caches] for name, x in _BACK_ENDS.items()}
    return _available(sides)


def experts(x: Tensor, layer: Experts, choices: Sequence[Tensor]) -> dict[str, Calls]:
    """Only the two products, on sorted rows: no gather, activation, bias or weighted sum."""
    rows = x.repeat(choices[0].shape[1], 1)
    hidden = torch.randn((len(rows), layer.down.shape[2]), device=x.device, dtype=x.dtype)

    def call(ends: Tensor) -> Tensor:
        F.grouped_mm(rows, layer.gate_up.mT, offs=ends)
        return F.grouped_mm(hidden, layer.down.mT, offs=ends)

    counts = (chosen.flatten().bincount(minlength=len(layer.down)) for chosen in choices)
    return _available({"grouped_mm": [partial(call, count.cumsum(0).int()) for count in counts]})


def _available(sides: Mapping[str, Calls]) -> dict[str, Calls]:
    """Those that this GPU and build of torch can run."""
    found: dict[str, Calls] = {}
    for name, calls in sides.items():
        with suppress(RuntimeError):
            calls[0]()
            found[name] = calls
    return found
