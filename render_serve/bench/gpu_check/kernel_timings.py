"""Times each kernel in bfloat16, against this device's bandwidth and torch's own kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs, peers
from render_serve.bench.gpu_check.inputs import PAGE, AttentionShape, Calls, Cases, MoeShape, noise
from render_serve.bench.gpu_check.timing import CALLS, bandwidth, report, seconds_each
from render_serve.kernels.interface import Kernels, Routing
from render_serve.kernels.triton_backend import TritonKernels
from render_serve.kernels.triton_backend.attention import attention, cuts
from render_serve.kernels.triton_backend.spans import Cut, Plan, plan


def kernel_timings(device: torch.device) -> Cases:
    kernels = TritonKernels(device, torch.bfloat16)
    yield "memory", lambda: f"{bandwidth(kernels) / 1e12:.2f} TB/s"
    heads, tokens = inputs.LLAMA_8B, [1, 16, 128, 512, 4096]
    decodes = [(1, 1024), (1, 65536), (16, 4096), (64, 4096), (256, 1024), (256, 4096)]
    prefills = [(8192, 128, 0), (8192, 128, 31), (8192, 32, 0), (8192, 544, 0), (32768, 128, 0)]
    prefills += [(32768, 1024, 0), (0, 1024, 0), (0, 8192, 0)]
    moes = {"Mixtral": inputs.MIXTRAL, "Qwen3 30B": inputs.QWEN3_30B, "gpt-oss": inputs.GPT_OSS_20B}
    if device.type == "cpu":
        heads, tokens, decodes = AttentionShape(2, 1, 16), [4], [(2, 40)]
        prefills = [(20, 4, 0), (20, 4, 1)]
        moes = {"a tiny model": MoeShape(2, 1, 32, 16)}
    for count, context in decodes:
        yield (
            f"decode attention, {count} x {context}",
            partial(_attention, kernels, heads, [(context - 1, context)] * count),
        )
    for cached, new, others in prefills:
        spans = [(cached, cached + new), *[(cached - 1, cached)] * others]
        yield (
            f"prefill attention, {new} tokens on {cached}, beside {others} decoding",
            partial(_attention, kernels, heads, spans),
        )
    for name, shape in moes.items():
        for count in tokens:
            yield f"experts of {name}, {count} tokens", partial(_moe, kernels, shape, count)
    for count in sorted({tokens[0], tokens[-1]}):
        yield f"small kernels, {count} tokens", partial(_small, kernels, heads, count)


def _attention(kernels: TritonKernels, shape: AttentionShape, spans: inputs.Spans) -> str:
    batch, blocks = inputs.scattered_batch(spans, kernels.device)
    q = noise(kernels, len(batch.slots), shape.heads, shape.size)
    size = sum(end for _, end in spans) * shape.kv_heads * shape.size * 2 * q.element_size()
    # Caches take turns, as layers do, so that the L2 cache helps less.
    copies = CALLS if kernels.device.type == "cuda" and size < 1 << 28 else 2
    caches = [kernels.new_cache(blocks, PAGE, shape.kv_heads, shape.size) for _ in range(copies)]
    for pages in caches:
        pages.keys.normal_()
        pages.values.normal_()

    def layers(processors: int) -> Calls:
        """They share their plans, as in a step, so planning is timed with the small kernels."""
        settings = (batch, shape.size**-0.5, None, None, True, processors)
        plans: dict[Cut, Plan] = {}
        return [partial(attention, q, pages, *settings, plans) for pages in caches]

    calls, others = layers(kernels.processors), {"unsplit": layers(0)}
    if len(set(spans)) == 1:
        others |= peers.attention(q, caches, len(spans), *spans[0])
    pairs = sum((end - start) * (start + end + 1) // 2 for start, end in spans)
    return report(kernels, calls, others, size, 4 * pairs * shape.heads * shape.size)


def _moe(kernels: Kernels, shape: MoeShape, tokens: int) -> str:
    experts, x = inputs.random_experts(kernels, shape), noise(kernels, tokens, shape.hidden)
    draws = CALLS if tokens < 100 and kernels.device.type == "cuda" else 2
    choices = [inputs.random_choices(kernels, tokens, shape) for _ in range(draws)]
    calls = [partial(kernels.moe, x, experts, *choice) for choice in choices]
    others = peers.experts(x, experts, [chosen for _, chosen in choices])
    used = sum(len(set(chosen.flatten().tolist())) for _, chosen in choices) / len(choices)
    weights = 3 * shape.hidden * shape.width
    flops = 2 * weights * tokens * shape.top_k
    return report(kernels, calls, others, used * weights * x.element_size(), flops)


def _small(kernels: TritonKernels, shape: AttentionShape, tokens: int) -> str:
    heads, kv_heads, size = shape[:3]
    batch, blocks = inputs.scattered_batch([(0, tokens)], kernels.device)
    pages = kernels.new_cache(blocks, PAGE, kv_heads, size)
    x, cos_sin = noise(kernels, tokens, heads * size), noise(kernels, tokens, size).float()
    q, k, v = (noise(kernels, tokens, count, size) for count in (heads, kv_heads, kv_heads))
    logits = noise(kernels, tokens, 128)
    cut = cuts(q, kv_heads, batch, None, kernels.processors)[0]
    calls: dict[str, Callable[[], Tensor]] = {
        "norm": partial(kernels.add_rms_norm, x, x.float(), x[0].float(), 1e-5),
        "swiglu": partial(kernels.swiglu, noise(kernels, tokens, 7 * heads * size)),
        "rope": partial(kernels.rope_and_cache, q, k, v, cos_sin, pages, batch),
        "attention's plan": lambda: plan(batch, cut).items,
        "routing": lambda: kernels.route(logits, Routing(8), batch)[0],
    }
    times = {name: seconds_each(kernels.device, [call] * CALLS)[0] for name, call in calls.items()}
    return ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
