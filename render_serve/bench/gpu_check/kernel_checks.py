"""Checks the kernels for norms, activations, routing and experts."""

from functools import partial

import torch

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.comparing import TOLERANCE, Check, Pairs, compare
from render_serve.bench.gpu_check.inputs import Cases, MoeShape, noise
from render_serve.kernels.interface import Kernels, Routing

_IN_FLOAT16_TOO = ("norms", "experts, clamped")


def kernel_checks(device: torch.device) -> Cases:
    small: dict[str, Check] = {
        "norms": partial(_norms, tokens=11, hidden=96),
        "activations": partial(_activations, tokens=3, width=1100),
        "routing, softmax": partial(_routing, experts=12, top_k=3, biased=False),
        "routing, sigmoid and bias": partial(_routing, experts=32, top_k=4, biased=True),
        "experts, few rows": partial(_experts, shape=MoeShape(6, 2, 72, 40), tokens=5),
        "experts, clamped": partial(_experts, shape=MoeShape(3, 2, 64, 32, True), tokens=40),
        "experts, many rows": partial(_experts, shape=MoeShape(2, 1, 32, 32), tokens=300),
    }
    for label, check in small.items():
        for dtype in TOLERANCE:
            if dtype != torch.float16 or label in _IN_FLOAT16_TOO:
                yield f"{label}, {str(dtype)[6:]}", partial(compare, check, device, dtype)
    if device.type == "cuda":
        for label, check in _full_size().items():
            yield f"{label}, bfloat16", partial(compare, check, device, torch.bfloat16)


def _full_size() -> dict[str, Check]:
    checks: dict[str, Check] = {
        "norms of Llama 8B": partial(_norms, tokens=2049, hidden=4096),
        "activations of Llama 8B": partial(_activations, tokens=513, width=14336),
        "routing of Qwen3 30B": partial(_routing, experts=128, top_k=8, biased=False),
    }
    for name, moe in (
        ("Mixtral", inputs.MIXTRAL),
        ("Qwen3 30B", inputs.QWEN3_30B),
        ("gpt-oss", inputs.GPT_OSS_20B),
    ):
        for tokens in (3, 200, 2100):
            checks[f"experts of {name}, {tokens} tokens"] = partial(
                _experts, shape=moe, tokens=tokens
            )
    return checks


def _norms(ours: Kernels, plain: Kernels, tokens: int, hidden: int) -> Pairs:
    x, residual = noise(ours, tokens, hidden), noise(plain, tokens, hidden)
    weight, bias, copy = noise(plain, hidden), noise(plain, hidden), residual.clone()
    heads = x.view(tokens, -1, 32)[:, 1:]  # Strided, like Qwen3's queries.
    return [
        (ours.rms_norm(residual, weight, 0.1), plain.rms_norm(residual, weight, 0.1)),
        (ours.rms_norm(heads, weight[:32], 1e-6), plain.rms_norm(heads, weight[:32], 1e-6)),
        (
            ours.add_rms_norm(x, residual, weight, 1e-5, 0.25),
            plain.add_rms_norm(x.float(), copy, weight, 1e-5, 0.25),
        ),
        (
            ours.add_layer_norm(x, residual.add_(3), weight, bias, 0.1),
            plain.add_layer_norm(x.float(), copy.add_(3), weight, bias, 0.1),
        ),
        (residual, copy),
    ]


def _activations(ours: Kernels, plain: Kernels, tokens: int, width: int) -> Pairs:
    gate_up = noise(ours, tokens, 2 * width, scale=3)
    x, weights = noise(ours, tokens, 16), (noise(ours, width, 16), noise(ours, width))
    return [
        (ours.swiglu(gate_up), plain.swiglu(gate_up.float())),
        (
            ours.gelu_linear(x, ours.pack_linear(*weights)),
            plain.gelu_linear(x.float(), plain.pack_linear(*weights)),
        ),
    ]


def _routing(ours: Kernels, plain: Kernels, experts: int, top_k: int, biased: bool) -> Pairs:
    batch, _ = inputs.scattered_batch([(0, 5), (0, 0), (7, 8)], ours.device)
    batch = inputs.padded(batch, tokens=10, seats=4)
    # Distinct even in bfloat16, since the order of ties is not defined.
    order = torch.rand((10, experts), device=ours.device).argsort(1)
    logits = (order / 16 - 1).to(ours.dtype)
    logits[batch.slots < 0] = torch.nan  # Attention leaves such rows unwritten.
    routing = Routing(top_k)
    if biased:
        routing = Routing(
            top_k, "sigmoid", renormalize=False, bias=noise(plain, experts, scale=0.2)
        )
    weights, chosen = ours.route(logits, routing, batch)
    expected_weights, expected = plain.route(logits, routing, batch)
    if not torch.equal(chosen, expected):
        raise AssertionError(f"chose {chosen.tolist()}, not {expected.tolist()}")
    row = ours.route(torch.full_like(logits, torch.nan), routing, batch)[1][0].tolist()
    if len(set(row) & set(range(experts))) != top_k:
        raise AssertionError(f"chose {row} for logits that are not numbers")
    return [(weights, expected_weights)]


def _experts(ours: Kernels, plain: Kernels, shape: MoeShape, tokens: int) -> Pairs:
    experts, x = inputs.random_experts(ours, shape), noise(ours, tokens, shape.hidden)
    weights, chosen = inputs.random_choices(ours, tokens, shape)
    for padding in (1, -1):
        x[padding], weights[padding], chosen[padding] = torch.nan, 0, -1
    return [
        (
            ours.moe(x, ours.pack_experts(experts), weights, chosen),
            plain.moe(x.float(), plain.pack_experts(experts), weights, chosen),
        )
    ]
