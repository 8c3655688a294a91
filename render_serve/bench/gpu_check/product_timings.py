"""Times 8-bit weights and adapters beside the same layers in bfloat16."""

from functools import partial

import torch

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.inputs import Cases, MoeShape, noise
from render_serve.bench.gpu_check.product_inputs import (
    LLAMA_8B_LAYERS,
    LayerShape,
    adapter_batch,
    random_lora,
    rounded,
    rounded_experts,
)
from render_serve.bench.gpu_check.timing import CALLS, report, seconds_each
from render_serve.kernels.interface import Kernels
from render_serve.kernels.select import select_kernels

_LOADED, _RANK = 32, 16


def product_timings(device: torch.device) -> Cases:
    kernels = select_kernels("triton", device, torch.bfloat16)
    layers, moe = list(LLAMA_8B_LAYERS.values()), inputs.QWEN3_30B
    steps = [1, 16, 64, 256, 512, 513, 4096]  # 513 is the first to go through the scratch.
    mixes = [(1, 0), (1, 1), (64, 0), (64, 1), (64, 8), (64, _LOADED), (2048, 0), (2048, 8)]
    if device.type == "cpu":
        layers, moe, steps, mixes = [LayerShape(32, (16,))], MoeShape(2, 1, 32, 16), [2], [(2, 1)]
    for group, scales in ((0, "row"), (128, "block")):
        for tokens in steps:
            label = f"FP8 dense layers of Llama 8B, {scales} scales, {tokens} tokens"
            yield label, partial(_dense, kernels, layers, group, tokens)
    for tokens in steps[::2]:
        yield f"FP8 experts of Qwen3 30B, {tokens} tokens", partial(_moe, kernels, moe, tokens)
    for tokens, used in mixes:
        label = f"adapters on Llama 8B, {used} of {_LOADED} in use, {tokens} tokens"
        yield label, partial(_adapters, kernels, layers, tokens, used)


def _dense(kernels: Kernels, layers: list[LayerShape], group: int, tokens: int) -> str:
    """The layers take turns, and together are several times the L2 cache. Times are their mean."""
    ours, theirs, size = [], [], 0.0
    for width, sizes in layers:
        x, weight = noise(kernels, tokens, width), noise(kernels, sum(sizes), width, scale=0.01)
        ours.append(partial(kernels.linear, x, kernels.pack_linear(rounded(weight, group))))
        theirs.append(partial(kernels.linear, x, kernels.pack_linear(weight)))
        size += weight.numel() / len(layers)
    return report(kernels, ours * 2, {"cuBLAS": theirs * 2}, size, 2 * size * tokens)


def _moe(kernels: Kernels, shape: MoeShape, tokens: int) -> str:
    plain, x = inputs.random_experts(kernels, shape), noise(kernels, tokens, shape.hidden)
    choices = [inputs.random_choices(kernels, tokens, shape) for _ in range(CALLS)]
    ours, theirs = (
        [partial(kernels.moe, x, experts, *choice) for choice in choices]
        for experts in (kernels.pack_experts(rounded_experts(plain, 128)), plain)
    )
    used = sum(len(set(chosen.flatten().tolist())) for _, chosen in choices) / len(choices)
    each = 3 * shape.hidden * shape.width
    return report(kernels, ours, {"bfloat16": theirs}, used * each, 2 * each * tokens * shape.top_k)


def _adapters(kernels: Kernels, layers: list[LayerShape], tokens: int, used: int) -> str:
    """Decoding sequences take the adapters in turn. A large step is one prompt for each."""
    order = torch.arange(tokens)
    adapters = order % max(used, 1) if tokens <= 512 else order * used // tokens
    batch = adapter_batch(adapters if used else torch.full((tokens,), -1), kernels.device)
    added, base = [], []
    for shape in layers:
        x, outputs = noise(kernels, tokens, shape.inputs), sum(shape.sizes)
        lora = kernels.pack_lora(random_lora(kernels, shape, [_RANK] * _LOADED))
        added.append(partial(kernels.add_lora, noise(kernels, tokens, outputs), x, lora, batch))
        weight = noise(kernels, outputs, shape.inputs)
        base.append(partial(kernels.linear, x, kernels.pack_linear(weight)))
    ours, theirs = seconds_each(kernels.device, added * 2, base * 2)
    return f"{ours * 1e6:.1f} us a layer, which adds {ours / theirs:.0%} to cuBLAS's time"
