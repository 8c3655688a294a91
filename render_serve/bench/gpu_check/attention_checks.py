"""Checks RoPE, the KV write and attention, and counts the programs that share attention's work."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from render_serve.bench.gpu_check import inputs
from render_serve.bench.gpu_check.comparing import TOLERANCE, Check, Pairs, compare
from render_serve.bench.gpu_check.inputs import PAGE, AttentionShape, Cases, Spans, noise
from render_serve.kernels.interface import Kernels
from render_serve.kernels.triton_backend.attention import cuts
from render_serve.kernels.triton_backend.spans import plan

_H100_PROCESSORS = 132


def attention_checks(device: torch.device) -> Cases:
    mixed = [(0, 37), (290, 291), (0, 0), (70, 75), (15, 16), (0, 1)]
    decode = [(0, 1), (1200, 1201), (0, 0), (127, 128)]
    returning = [(0, 3), (790, 860), (300, 301)]
    small: dict[str, Check] = {
        "mixed": partial(attend, shape=AttentionShape(6, 2, 24), spans=mixed),
        "window and sinks": partial(
            attend, shape=AttentionShape(4, 1, 16, window=150, sinks=True), spans=mixed
        ),
        "short window": partial(
            attend, shape=AttentionShape(1, 1, 16, window=9), spans=[(90, 135), (3, 48)]
        ),
        "split decode": partial(attend, shape=AttentionShape(2, 1, 32, sinks=True), spans=decode),
        "split prompts, padded": partial(
            attend, shape=AttentionShape(1, 1, 16, 700, True), spans=returning, padded_to=(80, 5)
        ),
        "large pages": partial(
            attend, shape=AttentionShape(2, 2, 16), spans=mixed[:3], page=128, unused=3
        ),
        "unmasked": partial(
            attend, shape=AttentionShape(2, 1, 24), spans=[(0, 70), (600, 604)], causal=False
        ),
    }
    for label, check in small.items():
        for dtype in TOLERANCE:
            if dtype != torch.float16 or label == "large pages":
                yield (
                    f"attention, {label}, {str(dtype)[6:]}",
                    partial(compare, check, device, dtype),
                )
    for others in (0, 31):
        label = f"attention's programs, 128 tokens on 8192, beside {others} decoding"
        yield label, partial(_count_programs, device, others)
    if device.type == "cuda":
        for label, check in _full_size().items():
            yield f"attention, {label}, bfloat16", partial(compare, check, device, torch.bfloat16)


def _full_size() -> dict[str, Check]:
    decode = [(n, n + 1) for n in (0, 15, 16, 700, 4095, 30_000)]
    mixed = [(0, 1500), *decode, (0, 0), (3000, 3777), (9, 11)]
    crowd = [(17 * n, 17 * n + 1 + (n % 70 == 69) * 5) for n in range(300)]
    agents = [(9000, 9001), (20_000, 20_130), (500, 520), (7000, 7002), (4000, 4001)]
    batches = {"mixed": mixed, "decode": decode, "crowd": crowd, "agents": agents}
    checks: dict[str, Check] = {}
    for name, shape in (
        ("Llama 8B", inputs.LLAMA_8B),
        ("Qwen2 7B", inputs.QWEN2_7B),
        ("gpt-oss", inputs.GPT_OSS_SLIDING),
        ("Mistral 7B", inputs.LLAMA_8B._replace(window=4096)),
    ):
        for kind, spans in batches.items():
            checks[f"{name}, {kind}"] = partial(attend, shape=shape, spans=spans)
        checks[f"{name}, padded"] = partial(attend, shape=shape, spans=agents, padded_to=(192, 32))
    # A block of this shape has 2**14 elements.
    checks["past 2**31 elements"] = partial(
        attend, shape=inputs.LLAMA_8B, spans=[(0, 40), (700, 701)], unused=2**17
    )
    checks["wide heads"] = partial(attend, shape=AttentionShape(8, 1, 256), spans=agents)
    for name, heads, size, patches in (("SmolVLM 256M", 12, 64, 1024), ("SmolVLM 2B", 16, 72, 729)):
        checks[f"{name}'s tower"] = partial(
            attend, shape=AttentionShape(heads, heads, size), spans=[(0, patches)], causal=False
        )
    return checks


def attend(
    ours: Kernels,
    plain: Kernels,
    shape: AttentionShape,
    spans: Spans,
    page: int = PAGE,
    unused: int = 0,
    causal: bool = True,
    padded_to: tuple[int, int] | None = None,
) -> Pairs:
    """Our cache slides if there is a window, and begins with `unused` blocks of its own."""
    heads, kv_heads, size, window, has_sinks = shape
    batch, blocks = inputs.scattered_batch(spans, ours.device, page)
    real = len(batch.slots)
    if padded_to:
        batch = inputs.padded(batch, *padded_to)
    slots = torch.where(batch.slots < 0, -1, batch.slots + unused * page)
    tables = batch.block_tables + unused
    shifted = replace(batch, slots=slots, block_tables=tables)
    cache = ours.new_cache(unused + blocks, page, kv_heads, size)._replace(slides=bool(window))
    if window:  # The other layers' pages lead nowhere.
        shifted.window_slots, shifted.slots = slots, slots.clamp(max=0)
        shifted.window_tables, shifted.block_tables = tables, tables * 0
    reference = plain.new_cache(blocks, page, kv_heads, size)
    sides = ((cache.keys[unused:], reference.keys), (cache.values[unused:], reference.values))
    # Only the past that a sequence can see holds numbers, so a read of any other slot shows as NaN.
    for pages, expected in sides:
        expected.fill_(torch.nan)
        for table, (start, _) in zip(batch.block_tables, spans, strict=False):
            past = torch.arange(max(0, start + 1 - window) if window else 0, start).to(ours.device)
            numbers = noise(ours, len(past), kv_heads, size)
            expected[table[past // page], past % page] = numbers.float()
        pages.copy_(expected.transpose(1, 2))

    qkv = noise(ours, len(batch.slots), heads + 2 * kv_heads, size, scale=1.5)
    qkv[real:] = torch.nan
    angles = noise(plain, max(1, batch.max_context_len), size // 2, scale=3)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    sinks = noise(plain, heads, scale=2) + 3 if has_sinks else None
    split = partial(Tensor.split_with_sizes, split_sizes=[heads, kv_heads, kv_heads], dim=1)
    q, k, v = split(qkv.float())
    expected_q = plain.rope_and_cache(q, k, v, cos_sin, reference, batch)
    q, k, v = split(qkv)
    q = ours.rope_and_cache(q, k, v, cos_sin, cache, shifted)
    pairs = [(q[:real], expected_q[:real])]
    for pages, expected in sides:
        pairs.append((pages.transpose(1, 2).nan_to_num(), expected.nan_to_num()))
        expected.copy_(pages.transpose(1, 2))  # From here both sides have the same rounded keys.
    settings = (size**-0.5, window, sinks, causal)
    got = ours.attention(q, cache, shifted, *settings)
    wanted = plain.attention(q.float(), reference, batch, *settings)
    return [*pairs, (got[:real], wanted[:real])]


def _count_programs(device: torch.device, others: int) -> str:
    """Reads the plans for Llama 8B on an H100. Each launch must have work for every processor."""
    heads, kv_heads, size = inputs.LLAMA_8B[:3]
    batch, _ = inputs.scattered_batch([(8192, 8320), *[(8191, 8192)] * others], device)
    q = torch.empty((len(batch.slots), heads, size), dtype=torch.bfloat16, device="meta")
    split, unsplit = (
        [int(plan(batch, cut).items[0, 0]) * kv_heads for cut in cuts(q, kv_heads, batch, None, n)]
        for n in (_H100_PROCESSORS, 0)
    )
    if min(split) < _H100_PROCESSORS:
        raise AssertionError(f"only {split} programs have work")
    return f"{split} have work, and unsplit {unsplit}"
