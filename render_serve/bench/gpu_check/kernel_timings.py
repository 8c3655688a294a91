"""Times each kernel in bfloat16, against the bandwidth that this device shows."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.inputs import PAGE, AttentionShape, Cases, MoeShape, noise
from render_serve.engine_worker.core.graphs import cuda_capture
from render_serve.kernels.interface import Kernels, Routing
from render_serve.kernels.select import select_kernels

_CALLS = 8


def kernel_timings(device: torch.device) -> Cases:
    kernels = select_kernels("triton", device, torch.bfloat16)
    yield "memory", lambda: f"{_bandwidth(kernels) / 1e12:.2f} TB/s"
    attention, tokens = inputs.LLAMA_8B, [1, 16, 128, 4096]
    decodes = [(1, 1024), (1, 65536), (16, 4096), (64, 4096), (256, 1024), (256, 4096)]
    moes = {"Mixtral": inputs.MIXTRAL, "Qwen3 30B": inputs.QWEN3_30B, "gpt-oss": inputs.GPT_OSS_20B}
    if device.type == "cpu":
        attention, tokens, decodes = AttentionShape(2, 1, 16), [4], [(2, 40)]
        moes = {"a tiny model": MoeShape(2, 1, 32, 16)}
    for count, context in decodes:
        yield (
            f"decode attention, {count} x {context}",
            partial(_attention, kernels, attention, [(context - 1, context)] * count),
        )
    yield (
        f"prefill attention, {tokens[-1]} tokens",
        partial(_attention, kernels, attention, [(0, tokens[-1])]),
    )
    for name, shape in moes.items():
        for count in tokens:
            yield f"experts of {name}, {count} tokens", partial(_moe, kernels, shape, count)
    for count in sorted({tokens[0], tokens[-1]}):
        yield f"small kernels, {count} tokens", partial(_small, kernels, attention, count)


def _seconds(device: torch.device, calls: Sequence[Callable[[], Tensor]]) -> float:
    """The mean time of a call, at best. A CUDA graph leaves out the cost of launching."""

    def run() -> Tensor:
        return [call() for call in calls][-1]

    on_gpu = device.type == "cuda"
    replay, rounds = (cuda_capture()(run), 10) if on_gpu else (run, 1)
    best = float("inf")
    for _ in range(3 if on_gpu else 1):
        began = time.perf_counter()
        for _ in range(rounds):
            replay()
        if on_gpu:
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - began)
    return best / rounds / len(calls)


@cache
def _bandwidth(kernels: Kernels) -> float:
    """Bytes a second: the better of a large read and a large copy."""
    data = torch.ones(1 << (28 if kernels.device.type == "cuda" else 10), device=kernels.device)
    copy = partial(torch.empty_like(data).copy_, data)
    read_time, copy_time = (_seconds(kernels.device, [call] * 2) for call in (data.sum, copy))
    return data.nbytes / min(read_time, copy_time / 2)


def _report(kernels: Kernels, seconds: float, size: float, flops: float) -> str:
    return (
        f"{seconds * 1e6:.1f} us, {size / 1e6:.0f} MB at "
        f"{size / seconds / _bandwidth(kernels):.0%} of memory's speed, "
        f"{flops / seconds / 1e12:.0f} TFLOPS"
    )


def _attention(kernels: Kernels, shape: AttentionShape, spans: inputs.Spans) -> str:
    batch, blocks = inputs.scattered_batch(spans, kernels.device)
    q = noise(kernels, len(batch.slots), shape.heads, shape.size)
    # Two caches in turn, as layers come in turn, so that the L2 cache helps less.
    caches = [kernels.new_cache(blocks, PAGE, shape.kv_heads, shape.size) for _ in range(2)]
    for pages in caches:
        pages.keys.normal_()
        pages.values.normal_()
    calls = [partial(kernels.attention, q, pages, batch, shape.size**-0.5) for pages in caches]
    size = sum(end for _, end in spans) * shape.kv_heads * shape.size * 2 * q.element_size()
    pairs = sum((end - start) * (start + end + 1) // 2 for start, end in spans)
    seconds = _seconds(kernels.device, calls * (_CALLS // 2))
    return _report(kernels, seconds, size, 4 * pairs * shape.heads * shape.size)


def _moe(kernels: Kernels, shape: MoeShape, tokens: int) -> str:
    experts, x = inputs.random_experts(kernels, shape), noise(kernels, tokens, shape.hidden)
    choices = [inputs.random_choices(kernels, tokens, shape) for _ in range(_CALLS)]
    seconds = _seconds(kernels.device, [partial(kernels.moe, x, experts, *c) for c in choices])
    used = sum(len(set(chosen.flatten().tolist())) for _, chosen in choices) / _CALLS
    weights = 3 * shape.hidden * shape.width
    flops = 2 * weights * tokens * shape.top_k
    return _report(kernels, seconds, used * weights * x.element_size(), flops)


def _small(kernels: Kernels, shape: AttentionShape, tokens: int) -> str:
    heads, kv_heads, size = shape[:3]
    batch, blocks = inputs.scattered_batch([(0, tokens)], kernels.device)
    pages = kernels.new_cache(blocks, PAGE, kv_heads, size)
    x, cos_sin = noise(kernels, tokens, heads * size), noise(kernels, tokens, size).float()
    q, k, v = (noise(kernels, tokens, count, size) for count in (heads, kv_heads, kv_heads))
    logits = noise(kernels, tokens, 128)
    calls: dict[str, Callable[[], Tensor]] = {
        "norm": partial(kernels.add_rms_norm, x, x.float(), x[0].float(), 1e-5),
        "swiglu": partial(kernels.swiglu, noise(kernels, tokens, 7 * heads * size)),
        "rope": partial(kernels.rope_and_cache, q, k, v, cos_sin, pages, batch),
        "routing": lambda: kernels.route(logits, Routing(8), batch)[0],
    }
    times = {name: _seconds(kernels.device, [call] * _CALLS) for name, call in calls.items()}
    return ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
