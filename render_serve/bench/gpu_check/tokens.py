"""Holds what the engine generates on the Triton kernels to what it does on the CPU."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from render_serve.bench.gpu_check.models import Config, request, run, start
from render_serve.engine_worker.core.batching import HostBatch
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import StepGraphs
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import Logprob, TokenDelta, TokenRequest

LOGPROB_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def check_tokens(
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    fp8_group: int | None = None,
    adapters: Mapping[str, int] | None = None,
    async_scheduling: bool = True,
    enforce_eager: bool = False,
) -> str:
    """Prompts with a common stem join while others decode. Half are greedy, and half seeded."""
    length, count, new = (1300, 40, 30) if device.type == "cuda" else (18, 3, 3)
    options = EngineOptions(kv_cache_memory_bytes=64 << 20, max_num_seqs=48)
    model, plain_model = (
        random_model(config, kernels, fp8_group=fp8_group, adapters=adapters)
        for kernels in (
            select_kernels("triton", device, dtype),
            select_kernels("torch", "cpu", torch.float32),
        )
    )
    flags = replace(options, async_scheduling=async_scheduling, enforce_eager=enforce_eager)
    engine = start(model, replace(flags, max_num_batched_tokens=length - 2))
    if any(model.config.windows) and not any(cache.slides for cache in engine.caches):
        raise AssertionError("no layer has a sliding cache")
    for cache in engine.caches:  # A read of a slot that nobody wrote then fails its sequence.
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    replays = _count_replays(engine.graphs) if engine.graphs else Counter()

    stem, names = np.random.default_rng(0).integers(0, 300, length), [None, *model.adapters]
    requests = [
        request(
            [*stem, *[row] * (row * 37 % (length // 5))], names[row % len(names)],
            max_tokens=new + row % 20, logprobs=0, temperature=row % 2, seed=row,
        )
        for row in range(count)
    ]  # fmt: skip
    made = run(engine, requests, staggered=True)
    if engine.pool.available != engine.pool.num_blocks:
        raise AssertionError("blocks were lost")
    if len(replays) != (0 if enforce_eager else 2):
        raise AssertionError(f"the graphs' replays were {dict(replays)}")

    plain, errors, parted = Engine(plain_model, options), [], 0
    for one, deltas, expected in zip(requests, made, run(plain, requests), strict=True):
        ours, theirs = _chosen(deltas), _chosen(expected)
        if (tokens := [x.token_id for x in ours]) != [x.token_id for x in theirs]:
            parted, theirs = parted + 1, _scored(plain, one, tokens)
        errors += [abs(a.logprob - b.logprob) for a, b in zip(ours, theirs, strict=True)]
    if not np.max(errors) <= LOGPROB_TOLERANCE[dtype]:
        raise AssertionError(f"logprobs are off by up to {np.max(errors):.2g}")
    # Among thousands of tokens, one may be so near a tie that float32's rounding decides it.
    if dtype == torch.float32 and parted > count // 40:
        raise AssertionError(f"{parted} of {count} replies differ from the CPU's")
    return (
        f"{count - parted} of {count} replies equal the CPU's, {len(errors)} logprobs within "
        f"{max(errors):.1e}, {replays['decode']} decode and {replays['mixed']} mixed replays"
    )


def _count_replays(graphs: StepGraphs) -> Counter[str]:
    replays: Counter[str] = Counter()
    replay = graphs.run

    def counted(host: HostBatch, drawn: Tensor | None) -> Tensor | None:
        if (hidden := replay(host, drawn)) is not None:
            replays["decode" if len(host.token_ids) == len(host.context_lens) else "mixed"] += 1
        return hidden

    graphs.run = counted  # type: ignore[method-assign]
    return replays


def _chosen(deltas: list[TokenDelta]) -> list[Logprob]:
    return [item.chosen for delta in deltas for item in delta.logprobs or ()]


def _scored(engine: Engine, asked: TokenRequest, reply: list[int]) -> list[Logprob]:
    whole = request([*asked.token_ids, *reply], asked.adapter, max_tokens=0, prompt_logprobs=0)
    scores = run(engine, [whole])[0][0].prompt_logprobs or ()
    return [item.chosen for item in scores[len(asked.token_ids) :] if item]
