"""Times each kernel in bfloat16, against this device's bandwidth and torch's own kernels."""

import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs, peers
from render_serve.bench.gpu_check.inputs import PAGE, AttentionShape, Calls, Cases, MoeShape, noise
from render_serve.engine_worker.core.graphs import cuda_capture
from render_serve.kernels.interface import Kernels, Routing
from render_serve.kernels.select import select_kernels

_CALLS = 8


def kernel_timings(device: torch.device) -> Cases:
    kernels = select_kernels("triton", device, torch.bfloat16)
    yield "memory", lambda: f"{_bandwidth(kernels) / 1e12:.2f} TB/s"
    attention, tokens = inputs.LLAMA_8B, [1, 16, 128, 512, 4096]
    decodes = [(1, 1024), (1, 65536), (16, 4096), (64, 4096), (256, 1024), (256, 4096)]
    prefills = [(0, 1024), (0, 8192), (8192, 32), (8192, 128), (32768, 128), (32768, 1024)]
    moes = {"Mixtral": inputs.MIXTRAL, "Qwen3 30B": inputs.QWEN3_30B, "gpt-oss": inputs.GPT_OSS_20B}
    if device.type == "cpu":
        attention, tokens, decodes = AttentionShape(2, 1, 16), [4], [(2, 40)]
        prefills = [(20, 4)]
        moes = {"a tiny model": MoeShape(2, 1, 32, 16)}
    for count, context in decodes:
        yield (
            f"decode attention, {count} x {context}",
            partial(_attention, kernels, attention, [(context - 1, context)] * count),
        )
    for cached, new in prefills:
        yield (
            f"prefill attention, {new} tokens on {cached}",
            partial(_attention, kernels, attention, [(cached, cached + new)]),
        )
    for name, shape in moes.items():
        for count in tokens:
            yield f"experts of {name}, {count} tokens", partial(_moe, kernels, shape, count)
    for count in sorted({tokens[0], tokens[-1]}):
        yield f"small kernels, {count} tokens", partial(_small, kernels, attention, count)


def _seconds(device: torch.device, *sides: Calls) -> list[float]:
    """The time of one call of each side: the median of rounds in which the sides take turns.

    A CUDA graph leaves out the cost of launching.
    """
    on_gpu = device.type == "cuda"
    runs = [partial(_run, calls) for calls in sides]
    replays = [cuda_capture()(run) if on_gpu else run for run in runs]
    rounds, repeats = (5, 10) if on_gpu else (1, 1)
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for replay, taken in zip(replays, times, strict=True):
            began = time.perf_counter()
            for _ in range(repeats):
                replay()
            if on_gpu:
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - began) / repeats)
    return [median(taken) / len(calls) for taken, calls in zip(times, sides, strict=True)]


def _run(calls: Calls) -> Tensor:
    return [call() for call in calls][-1]


@cache
def _bandwidth(kernels: Kernels) -> float:
    """Bytes a second: the better of a large read and a large copy."""
    data = torch.ones(1 << (28 if kernels.device.type == "cuda" else 10), device=kernels.device)
    copy = partial(torch.empty_like(data).copy_, data)
    read_time, copy_time = _seconds(kernels.device, [data.sum] * 2, [copy] * 2)
    return data.nbytes / min(read_time, copy_time / 2)


def _report(
    kernels: Kernels, calls: Calls, others: dict[str, Calls], size: float, flops: float
) -> str:
    seconds, *theirs = _seconds(kernels.device, calls, *others.values())
    ratios = (
        f", {other / seconds:.2f}x {name}" for name, other in zip(others, theirs, strict=True)
    )
    return (
        f"{seconds * 1e6:.1f} us, {size / 1e6:.0f} MB at "
        f"{size / seconds / _bandwidth(kernels):.0%} of memory's speed, "
        f"{flops / seconds / 1e12:.0f} TFLOPS{''.join(ratios)}"
    )


def _attention(kernels: Kernels, shape: AttentionShape, spans: inputs.Spans) -> str:
    batch, blocks = inputs.scattered_batch(spans, kernels.device)
    q = noise(kernels, len(batch.slots), shape.heads, shape.size)
    size = sum(end for _, end in spans) * shape.kv_heads * shape.size * 2 * q.element_size()
    # Caches take turns, as layers do, so that the L2 cache helps less.
    copies = _CALLS if kernels.device.type == "cuda" and size < 1 << 28 else 2
    caches = [kernels.new_cache(blocks, PAGE, shape.kv_heads, shape.size) for _ in range(copies)]
    for pages in caches:
        pages.keys.normal_()
        pages.values.normal_()
    calls = [partial(kernels.attention, q, pages, batch, shape.size**-0.5) for pages in caches]
    pairs = sum((end - start) * (start + end + 1) // 2 for start, end in spans)
    others = peers.attention(q, caches, len(spans), *spans[0])
    return _report(kernels, calls, others, size, 4 * pairs * shape.heads * shape.size)


def _moe(kernels: Kernels, shape: MoeShape, tokens: int) -> str:
    experts, x = inputs.random_experts(kernels, shape), noise(kernels, tokens, shape.hidden)
    draws = _CALLS if tokens < 100 and kernels.device.type == "cuda" else 2
    choices = [inputs.random_choices(kernels, tokens, shape) for _ in range(draws)]
    calls = [partial(kernels.moe, x, experts, *choice) for choice in choices]
    others = peers.experts(x, experts, [chosen for _, chosen in choices])
    used = sum(len(set(chosen.flatten().tolist())) for _, chosen in choices) / len(choices)
    weights = 3 * shape.hidden * shape.width
    flops = 2 * weights * tokens * shape.top_k
    return _report(kernels, calls, others, used * weights * x.element_size(), flops)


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
    times = {name: _seconds(kernels.device, [call] * _CALLS)[0] for name, call in calls.items()}
    return ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
