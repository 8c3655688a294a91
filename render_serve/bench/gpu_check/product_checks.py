"""The kernels for 8-bit weights and for adapters, against the reference."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.comparing import TOLERANCE, Check, Pairs, compare
from render_serve.bench.gpu_check.inputs import Cases, MoeShape, noise
from render_serve.bench.gpu_check.product_inputs import (
    LLAMA_8B_LAYERS,
    LayerShape,
    adapter_batch,
    random_lora,
    rounded,
    rounded_experts,
)
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import Kernels


def product_checks(device: torch.device) -> Cases:
    in_every_type: dict[str, Check] = {
        "FP8, every value": _every_value,
        "FP8, split inputs": partial(check_linear, outputs=70, size=1100, group=128, steps=[3]),
        "FP8 experts, clamped": partial(
            check_experts, shape=MoeShape(3, 2, 72, 40, True), group=32, tokens=5
        ),
        "adapters, uneven projections": partial(
            check_adapters, shape=LayerShape(200, (136, 24, 40)), ranks=[0, 17], tokens=4
        ),
    }
    in_bfloat16: dict[str, Check] = {
        "FP8, row scales": partial(check_linear, outputs=70, size=72, group=0, steps=[17, 130]),
        "FP8, blocks": partial(check_linear, outputs=24, size=320, group=128, steps=[130, 513]),
        "FP8, groups of 96": partial(check_linear, outputs=8, size=256, group=96, steps=[20, 513]),
        "FP8 experts, row scales": partial(
            check_experts, shape=MoeShape(2, 1, 64, 72), group=0, tokens=70
        ),
        "adapters, more than tokens": partial(
            check_adapters, shape=LayerShape(32, (24,)), ranks=range(1, 30), tokens=8
        ),
        "adapters, two tiles": partial(
            check_adapters, shape=LayerShape(24, (16,)), ranks=[5, 16], tokens=70
        ),
    }
    if device.type == "cuda":
        in_bfloat16 |= _full_size()
    for checks, dtypes in ((in_every_type, list(TOLERANCE)), (in_bfloat16, [torch.bfloat16])):
        for label, check in checks.items():
            for dtype in dtypes:
                yield f"{label}, {str(dtype)[6:]}", partial(compare, check, device, dtype)


def _full_size() -> dict[str, Check]:
    checks: dict[str, Check] = {}
    for (name, shape), group in zip(LLAMA_8B_LAYERS.items(), (0, 128, 0, 128), strict=True):
        checks[f"FP8 {name} of Llama 8B"] = partial(
            check_linear, outputs=sum(shape.sizes), size=shape.inputs, group=group,
            steps=[1, 40, 300, 2100],
        )  # fmt: skip
    for name in ("qkv", "down"):
        for tokens in (7, 300, 2100):
            checks[f"adapters on {name} of Llama 8B, {tokens} tokens"] = partial(
                check_adapters,
                shape=LLAMA_8B_LAYERS[name],
                ranks=[8, 0, 512, 24, 64, 1],
                tokens=tokens,
            )
    for tokens in (3, 200, 2100):
        checks[f"FP8 experts of Qwen3 30B, {tokens} tokens"] = partial(
            check_experts, shape=inputs.QWEN3_30B, group=128, tokens=tokens
        )
    checks["FP8 experts, past 2**31 weights"] = partial(
        check_experts, shape=MoeShape(24, 8, 4096, 14336), group=0, tokens=16
    )
    return checks


def _same(first: Tensor, second: Tensor, complaint: str) -> None:
    if not torch.equal(first, second):
        raise AssertionError(complaint)


def _every_value(ours: Kernels, plain: Kernels) -> Pairs:
    """Rows of the identity pick single weights, in registers and by way of the scratch."""
    codes = torch.arange(256, dtype=torch.uint8).view(4, 64)
    codes[codes % 128 == 127] = 0  # The two NaNs.
    weight = Fp8(codes.view(torch.float8_e4m3fn), torch.ones(4, 1))
    pairs = []
    for copies in (1, 9):
        x = torch.eye(64, device=ours.device).repeat(copies, 1)
        got = ours.linear(x.to(ours.dtype), ours.pack_linear(weight)).float()
        pairs.append((got, plain.linear(x, plain.pack_linear(weight))))
        _same(*pairs[-1], f"a value changed in a step of {len(x)} tokens")
    return pairs


def check_linear(
    ours: Kernels, plain: Kernels, outputs: int, size: int, group: int, steps: Sequence[int]
) -> Pairs:
    weight = rounded(noise(ours, outputs, size, scale=size**-0.5), group)
    bias = noise(ours, outputs) if group else None
    layer, reference, pairs = ours.pack_linear(weight, bias), plain.pack_linear(weight, bias), []
    for tokens in steps:
        x = noise(ours, tokens, size)
        pairs.append((ours.linear(x, layer), plain.linear(x.float(), reference)))
        if ours.device.type == "cuda":
            _same(pairs[-1][0], ours.linear(x, layer), "a second run gave other bits")
    return pairs


def check_experts(ours: Kernels, plain: Kernels, shape: MoeShape, group: int, tokens: int) -> Pairs:
    experts = rounded_experts(inputs.random_experts(ours, shape), group)
    x, choices = noise(ours, tokens, shape.hidden), inputs.random_choices(ours, tokens, shape)
    got = ours.moe(x, ours.pack_experts(experts), *choices)
    return [(got, plain.moe(x.float(), plain.pack_experts(experts), *choices))]


def check_adapters(
    ours: Kernels, plain: Kernels, shape: LayerShape, ranks: Sequence[int], tokens: int
) -> Pairs:
    """One more adapter is all NaN. Only the first token has it, and no other may feel it."""
    lora = random_lora(ours, shape, [*ranks, 1])
    lora.down[-1, :, 0], lora.up[-1, :, 0] = torch.nan, torch.nan
    adapters = torch.randperm(tokens + len(ranks))[:tokens] % (len(ranks) + 1) - 1
    adapters[0], adapters[-1] = len(ranks), len(ranks) - 1
    batch, packed = adapter_batch(adapters, ours.device), ours.pack_lora(lora)
    x, base = noise(ours, tokens, shape.inputs), noise(ours, tokens, sum(shape.sizes))
    x[adapters < 0] = torch.nan  # As a padding token's may be.
    got = base.clone()
    ours.add_lora(got, x, packed, batch)
    _same(got[adapters < 0], base[adapters < 0], "a token with no adapter changed")
    if ours.device.type == "cuda":
        again = ours.add_lora(base.clone(), x, packed, batch)
        _same(got[1:], again[1:], "a second run gave other bits")
    return [(got[1:], plain.add_lora(base.float(), x.float(), plain.pack_lora(lora), batch)[1:])]
