"""The engine with FP8 and adapters, without overlap or graphs, and where its steps wait."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.bench.gpu_check.models import TINY_GPT_OSS, TINY_QWEN3_MOE, request, start
from render_serve.bench.gpu_check.tokens import check_tokens
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.select import select_kernels

_ADAPTERS = {"narrow": 4, "wide": 24}


def flag_checks(device: torch.device) -> Cases:
    """The cases share two models and one type, so that few kernels are compiled."""
    yield "engine, hidden waits", partial(_check_waits, device)
    sliding = partial(check_tokens, TINY_GPT_OSS, device, torch.float32)
    full = partial(check_tokens, TINY_QWEN3_MOE, device, torch.float32)
    yield "engine, adapters", partial(full, adapters=_ADAPTERS)
    yield "engine, FP8", partial(full, fp8_group=0)
    yield "engine, FP8 and adapters", partial(sliding, fp8_group=0, adapters=_ADAPTERS)
    yield "engine, no overlap", partial(sliding, async_scheduling=False)
    yield "engine, no graphs", partial(sliding, enforce_eager=True)
    yield "engine, neither", partial(sliding, async_scheduling=False, enforce_eager=True)


def _check_waits(device: torch.device) -> str:
    """A step may wait for its tokens' event, which torch does not report, and for nothing else.

    The steps are eager, mixed and decoding, with every kind of sampling among them.
    """
    kernels = select_kernels("triton", device, torch.float32)
    model = random_model(TINY_GPT_OSS, kernels, fp8_group=0, adapters=_ADAPTERS)
    engine = start(model, EngineOptions(kv_cache_memory_bytes=64 << 20, max_num_seqs=8))
    arrivals: list[tuple[int, str | None, dict[str, Any]]] = [
        (1, None, {"temperature": 0}),
        (2000 if device.type == "cuda" else 20, "wide", {"top_p": 0.9, "top_k": 50, "min_p": 0.01}),
        (9, None, {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {7: 1.0}}),
        (5, "narrow", {"logprobs": 3, "seed": 1}),
    ]

    def steps() -> None:
        for length, adapter, sampling in arrivals:
            engine.add(request([length % 300] * length, adapter, max_tokens=5, **sampling))
            engine.step()
        while engine.busy:
            engine.step()

    if device.type == "cuda" and not _waits(torch.ones(1, device=device).item, device):
        raise AssertionError("torch does not report even a plain wait")
    if places := _waits(steps, device):
        raise AssertionError(f"steps waited for the device at {', '.join(sorted(places))}")
    return "none"


def _waits(work: Callable[[], object], device: torch.device) -> set[str]:
    report = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    with warnings.catch_warnings(record=True, action="always") as caught:
        report("warn")
        try:
            work()
        finally:
            report("default")
    waits = [one for one in caught or () if "called a synchronizing" in str(one.message)]
    return {f"{one.filename}:{one.lineno}" for one in waits}
