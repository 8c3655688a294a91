"""Each Triton kernel against the torch reference, which gets the same inputs in float32."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.inputs import PAGE, AttentionShape, Cases, MoeShape, Spans, noise
from render_serve.kernels.interface import Kernels, Routing
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.select import select_kernels

# Of a row's length. Bfloat16 keeps 8 bits, and the interpreter cuts them rather than rounds.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}
_IN_FLOAT16_TOO = ("norms", "attention, large pages", "experts, clamped")

Pairs = list[tuple[Tensor, Tensor]]
Check = Callable[[Kernels, Kernels], Pairs]


def kernel_checks(device: torch.device) -> Cases:
    mixed = [(0, 37), (290, 291), (0, 0), (70, 75), (15, 16), (0, 1)]
    decode = [(0, 1), (1200, 1201), (0, 0), (127, 128)]
    small: dict[str, Check] = {
        "norms": partial(_norms, tokens=11, hidden=96),
        "activations": partial(_activations, tokens=3, width=1100),
        "attention, mixed": partial(_attention, shape=AttentionShape(6, 2, 24), spans=mixed),
        "attention, window and sinks": partial(
            _attention, shape=AttentionShape(4, 1, 16, window=150, sinks=True), spans=mixed
        ),
        "attention, short window": partial(
            _attention, shape=AttentionShape(1, 1, 16, window=9), spans=[(90, 135), (3, 48)]
        ),
        "attention, split decode": partial(
            _attention, shape=AttentionShape(2, 1, 32, sinks=True), spans=decode
        ),
        "attention, large pages": partial(
            _attention, shape=AttentionShape(2, 2, 16), spans=mixed[:3], page=128, unused=3
        ),
        "attention, unmasked": partial(
            _attention, shape=AttentionShape(2, 2, 24), spans=[(0, 150), (5, 9)], causal=False
        ),
        "routing, softmax": partial(_routing, experts=12, top_k=3, biased=False),
        "routing, sigmoid and bias": partial(_routing, experts=32, top_k=4, biased=True),
        "experts, few rows": partial(_experts, shape=MoeShape(6, 2, 72, 40), tokens=5),
        "experts, clamped": partial(_experts, shape=MoeShape(3, 2, 64, 32, True), tokens=40),
        "experts, many rows": partial(_experts, shape=MoeShape(2, 1, 32, 32), tokens=300),
    }
    for label, check in small.items():
        for dtype in _TOLERANCE:
            if dtype != torch.float16 or label in _IN_FLOAT16_TOO:
                yield f"{label}, {str(dtype)[6:]}", partial(_compare, check, device, dtype)
    if device.type == "cuda":
        for label, check in _full_size().items():
            yield f"{label}, bfloat16", partial(_compare, check, device, torch.bfloat16)


def _full_size() -> dict[str, Check]:
    decode = [(n, n + 1) for n in (0, 15, 16, 700, 4095, 30_000)]
    mixed = [(0, 1500), *decode, (0, 0), (3000, 3777), (9, 11)]
    crowd = [(17 * n, 17 * n + 1 + (n % 70 == 69) * 5) for n in range(300)]
    agents = [(9000, 9001), (20_000, 20_130), (500, 520), (7000, 7002), (4000, 4001)]
    batches = {"mixed": mixed, "decode": decode, "crowd": crowd, "agents": agents}
    checks: dict[str, Check] = {
        "norms of Llama 8B": partial(_norms, tokens=2049, hidden=4096),
        "activations of Llama 8B": partial(_activations, tokens=513, width=14336),
        "routing of Qwen3 30B": partial(_routing, experts=128, top_k=8, biased=False),
        # A block of this shape has 2**14 elements.
        "attention, past 2**31 elements": partial(
            _attention, shape=inputs.LLAMA_8B, spans=[(0, 40), (700, 701)], unused=2**17
        ),
    }
    wide = partial(_attention, shape=AttentionShape(8, 1, 256), spans=agents)
    checks["attention, wide heads"] = wide
    for name, heads, size, patches in (("SmolVLM 256M", 12, 64, 1024), ("SmolVLM 2B", 16, 72, 729)):
        checks[f"attention of {name}'s tower"] = partial(
            _attention, shape=AttentionShape(heads, heads, size), spans=[(0, patches)], causal=False
        )
    for name, shape in (
        ("Llama 8B", inputs.LLAMA_8B),
        ("Qwen2 7B", inputs.QWEN2_7B),
        ("gpt-oss", inputs.GPT_OSS_SLIDING),
    ):
        for kind, spans in batches.items():
            checks[f"attention of {name}, {kind}"] = partial(_attention, shape=shape, spans=spans)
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


def _compare(check: Check, device: torch.device, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    errors = []
    for got, wanted in check(
        select_kernels("triton", device, dtype), TorchKernels(device, torch.float32)
    ):
        if got.shape != wanted.shape:
            raise AssertionError(f"the shape is {tuple(got.shape)}, not {tuple(wanted.shape)}")
        length = wanted.float().norm(dim=-1).clamp(min=1e-6)
        errors.append(float(((got.float() - wanted).norm(dim=-1) / length).max()))
    if not all(error <= _TOLERANCE[dtype] for error in errors):
        raise AssertionError(f"the errors are {errors}")
    return f"worst row off by {max(errors):.1e}"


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


def _attention(
    ours: Kernels,
    plain: Kernels,
    shape: AttentionShape,
    spans: Spans,
    page: int = PAGE,
    unused: int = 0,
    causal: bool = True,
) -> Pairs:
    """Our cache begins with `unused` blocks that the reference's lacks."""
    heads, kv_heads, size, window, has_sinks = shape
    batch, blocks = inputs.scattered_batch(spans, ours.device, page)
    slots = torch.where(batch.slots < 0, -1, batch.slots + unused * page)
    shifted = replace(batch, slots=slots, block_tables=batch.block_tables + unused)
    cache = ours.new_cache(unused + blocks, page, kv_heads, size)
    reference = plain.new_cache(blocks, page, kv_heads, size)
    sides = ((cache.keys[unused:], reference.keys), (cache.values[unused:], reference.values))
    # Only each sequence's past holds numbers, so a read of any other slot shows as NaN.
    for pages, expected in sides:
        expected.fill_(torch.nan)
        for table, (start, _) in zip(batch.block_tables, spans, strict=True):
            past = torch.arange(start, device=ours.device)
            expected[table[past // page], past % page] = noise(ours, start, kv_heads, size).float()
        pages.copy_(expected.transpose(1, 2))

    qkv = noise(ours, len(batch.slots), heads + 2 * kv_heads, size, scale=1.5)
    angles = noise(plain, batch.max_context_len, size // 2, scale=3)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    sinks = noise(plain, heads, scale=2) + 3 if has_sinks else None
    split = partial(Tensor.split_with_sizes, split_sizes=[heads, kv_heads, kv_heads], dim=1)
    q, k, v = split(qkv.float())
    expected_q = plain.rope_and_cache(q, k, v, cos_sin, reference, batch)
    q, k, v = split(qkv)
    q = ours.rope_and_cache(q, k, v, cos_sin, cache, shifted)
    pairs = [(q, expected_q)]
    for pages, expected in sides:
        pairs.append((pages.transpose(1, 2).nan_to_num(), expected.nan_to_num()))
        expected.copy_(pages.transpose(1, 2))  # From here both sides have the same rounded keys.
    settings = (size**-0.5, window, sinks, causal)
    got = ours.attention(q, cache, shifted, *settings)
    return [*pairs, (got, plain.attention(q.float(), reference, batch, *settings))]


def _routing(ours: Kernels, plain: Kernels, experts: int, top_k: int, biased: bool) -> Pairs:
    batch, _ = inputs.scattered_batch([(0, 5), (0, 0), (7, 8)], ours.device)
    # Distinct even in bfloat16, since the order of ties is not defined.
    order = torch.rand((7, experts), device=ours.device).argsort(1)
    logits = (order / 16 - 1).to(ours.dtype)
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
    weights[1], chosen[1] = 0, -1  # A padding token.
    return [
        (
            ours.moe(x, ours.pack_experts(experts), weights, chosen),
            plain.moe(x.float(), plain.pack_experts(experts), weights, chosen),
        )
    ]
