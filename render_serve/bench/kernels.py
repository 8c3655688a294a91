"""Times each kernel at one model's shapes, beside the torch reference."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.inputs import PAGE, MoeShape, Spans, noise
from render_serve.engine_worker.models.config import ModelConfig
from render_serve.engine_worker.models.matrices import quantize
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Kernels
from render_serve.kernels.reference import TorchKernels

CPU_SHAPES = {  # Granite 3.1 1B-A400M
    "model_type": "granitemoe",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 24,
    "vocab_size": 49155,
}
GPU_SHAPES = {  # Mixtral, whose attention is Llama 8B's.
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}
# Calls take turns over copies of their data until there is this much, so that caches cannot help.
_COLD_BYTES = 128 << 20
_MAX_COPIES = 64


class Work(NamedTuple):
    calls: Sequence[Callable[[], Tensor]]
    size: int  # The bytes of weights or cache that one call must read.
    flops: int


class Timing(NamedTuple):
    kernel: str
    microseconds: float
    gigabytes_per_second: float
    gigaflops: float
    torch_microseconds: float


def time_kernels(
    kernels: Kernels, config: ModelConfig, context: int, seconds: float
) -> Iterator[Timing]:
    """Spends about `seconds` on each kernel, and as much on the reference."""
    for label, build in _cases(config, context):
        times = []
        for side in (kernels, TorchKernels(kernels.device, kernels.dtype)):
            torch.manual_seed(0)
            work = build(side)
            times.append(_median_seconds(work.calls, kernels.device, seconds))
        size, (ours, plain) = work.size, times
        yield Timing(label, ours * 1e6, size / ours / 1e9, work.flops / ours / 1e9, plain * 1e6)


def _cases(config: ModelConfig, context: int) -> Iterator[tuple[str, Callable[[Kernels], Work]]]:
    layers = {"qkv": _qkv, "experts": _experts} if config.moe else {"qkv": _qkv, "mlp": _mlp}
    for name, build in layers.items():
        for tokens, fp8 in product((1, 16, 512), (False, True)):
            yield f"{name}, batch {tokens}{', FP8' * fp8}", partial(build, config, tokens, fp8)
    for count in (1, 16):
        spans = [(context - 1, context)] * count
        yield f"decode attention, {count} x {context}", partial(_attention, config, spans)
    yield f"prefill attention, {context}", partial(_attention, config, [(0, context)])


def _median_seconds(
    calls: Sequence[Callable[[], Tensor]], device: torch.device, budget: float
) -> float:
    # A GPU gets the calls in a row, so that launching one overlaps with running another.
    stride = len(calls) if device.type == "cuda" else 1
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) * stride < budget:  # The first may compile.
        first, began = len(times) * stride % len(calls), time.perf_counter()
        for call in calls[first : first + stride]:
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - began) / stride)
    return sorted(times[1:])[len(times) // 2 - 1]


def _copies(size: int) -> range:
    return range(min(_MAX_COPIES, -(-_COLD_BYTES // size)))


def _size(kernels: Kernels, elements: int, fp8: bool = False) -> int:
    return elements * (1 if fp8 else kernels.dtype.itemsize)


def _copier(weight: Tensor, fp8: bool) -> Callable[[], Tensor | Fp8]:
    """A back end may keep the tensor that it is given, so each layer needs its own."""
    if not fp8:
        return weight.clone
    values, scales, _ = quantize("a random weight", weight)
    return lambda: Fp8(values.clone(), scales)


def _activations(kernels: Kernels, *shape: int) -> Tensor:
    """In the dtype that this back end passes between operations."""
    weight = torch.ones(shape[-1], device=kernels.device)
    return kernels.rms_norm(noise(kernels, *shape), weight, 1e-6)


def _qkv(config: ModelConfig, tokens: int, fp8: bool, kernels: Kernels) -> Work:
    outputs = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    weight = noise(kernels, outputs, config.hidden_size)
    x = _activations(kernels, tokens, config.hidden_size)
    copy, size = _copier(weight, fp8), _size(kernels, weight.numel(), fp8)
    layers = [kernels.pack_linear(copy()) for _ in _copies(size)]
    calls = [partial(kernels.linear, x, layer) for layer in layers]
    return Work(calls, size, 2 * tokens * weight.numel())


def _mlp(config: ModelConfig, tokens: int, fp8: bool, kernels: Kernels) -> Work:
    hidden, width = config.hidden_size, config.intermediate_size
    weight = noise(kernels, 2 * width, hidden, scale=hidden**-0.5)
    x, elements = _activations(kernels, tokens, hidden), 3 * hidden * width
    first, second = _copier(weight, fp8), _copier(weight[:width].view(hidden, width), fp8)
    size = _size(kernels, elements, fp8)

    def build() -> Callable[[], Tensor]:
        gate_up, down = kernels.pack_gated(first()), kernels.pack_linear(second())
        return lambda: kernels.linear(kernels.gated_linear(x, gate_up), down)

    return Work([build() for _ in _copies(size)], size, 2 * tokens * elements)


def _experts(config: ModelConfig, tokens: int, fp8: bool, kernels: Kernels) -> Work:
    assert config.moe is not None
    shape = MoeShape(config.moe.num_experts, config.moe.top_k, config.hidden_size, config.moe.width)
    one = inputs.random_experts(kernels, shape._replace(experts=1))
    one = replace(one, swiglu_limit=config.moe.swiglu_limit)
    if fp8:
        up, down = (quantize("a random expert", weight[0]) for weight in (one.gate_up, one.down))
        one = replace(one, gate_up=up.values[None], gate_up_scales=up.scales[None])
        one = replace(one, down=down.values[None], down_scales=down.scales[None])
    x, each = _activations(kernels, tokens, shape.hidden), 3 * shape.hidden * shape.width
    copies = _copies(_size(kernels, each * shape.experts, fp8))
    layers = [kernels.stack_experts(shape.experts, lambda _: one) for _ in copies]
    choices = [inputs.random_choices(kernels, tokens, shape) for _ in range(8)]
    calls = [partial(kernels.moe, x, layer, *choice) for choice in choices for layer in layers]
    used = sum(len(set(chosen.flatten().tolist())) for _, chosen in choices)
    size = _size(kernels, each * used // len(choices), fp8)
    return Work(calls, size, 2 * each * tokens * shape.top_k)


def _attention(config: ModelConfig, spans: Spans, kernels: Kernels) -> Work:
    heads, kv_heads, size = config.num_heads, config.num_kv_heads, config.head_dim
    batch, blocks = inputs.scattered_batch(spans, kernels.device)
    q = _activations(kernels, len(batch.slots), heads, size)
    read = _size(kernels, 2 * sum(end for _, end in spans) * kv_heads * size)
    calls = []
    for _ in _copies(read):
        cache = kernels.new_cache(blocks, PAGE, kv_heads, size)
        for pages in (cache.keys, cache.values):
            pages.copy_(noise(kernels, *pages.shape[1:]))
        calls.append(partial(kernels.attention, q, cache, batch, size**-0.5))
    pairs = sum((end - start) * (start + end + 1) // 2 for start, end in spans)
    return Work(calls, read, 4 * pairs * heads * size)
