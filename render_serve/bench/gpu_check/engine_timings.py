"""Times the whole engine, with scheduling and sampling."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.bench.gpu_check.models import (
    LLAMA_8B,
    QWEN3_30B_PART,
    TINY_GPT_OSS,
    Config,
    request,
    run,
)
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import TokenRequest


def engine_timings(device: torch.device) -> Cases:
    if device.type == "cpu":
        yield "engine speed, tiny", partial(_time, TINY_GPT_OSS, device, 2, 1, (1,))
        return
    for name, config in (("Llama 8B", LLAMA_8B), ("4 layers of Qwen3 30B", QWEN3_30B_PART)):
        yield f"engine speed, {name}", partial(_time, config, device, 512, 32, (1, 32, 256))


def _time(
    config: Config, device: torch.device, length: int, steps: int, batches: tuple[int, ...]
) -> str:
    model = random_model(config, select_kernels("triton", device, torch.bfloat16))
    engine, rng = Engine(model, EngineOptions()), np.random.default_rng(0)
    lines = [f"the cache holds {engine.pool.num_blocks * engine.pool.block_size} tokens"]

    def prompts(count: int, **sampling: Any) -> list[TokenRequest]:
        rows = rng.integers(0, model.config.vocab_size, (count, length))
        return [request(row, **sampling) for row in rows]

    many = min(batches[-1], 32)
    run(engine, prompts(many, max_tokens=1))
    began = time.perf_counter()
    run(engine, prompts(many, max_tokens=1))
    lines.append(f"prefill: {many * length / (time.perf_counter() - began):.0f} tokens/s")
    # Random weights give flat logits, which are the worst case for top-p.
    for name, sampling in (("greedy", {"temperature": 0}), ("top-p", {"top_p": 0.9})):
        for batch in batches:
            jobs = [engine.add(request) for request in prompts(batch, **sampling)]
            # A smaller GPU may not hold the whole batch: then it runs as many as fit.
            for _ in range(batch * length // engine.scheduler.token_budget + 2):
                engine.step()
            began = time.perf_counter()
            tokens = sum(len(engine.step()) for _ in range(steps))
            seconds = time.perf_counter() - began
            lines.append(
                f"decode, batch {batch}, {name}: {seconds / steps * 1e3:.2f} ms a step, "
                f"{tokens / seconds:.0f} tokens/s"
            )
            for job in jobs:
                engine.abort(job)
    lines += _agent_steps(engine, 16 * length, length // 4 or 2, steps // 4 + 1, batches[:2])
    return "\n        ".join(lines)


def _agent_steps(
    engine: Engine, cached: int, new: int, steps: int, batches: tuple[int, ...]
) -> Iterator[str]:
    """One sequence adds a tool's result to its cached context, and the others decode."""
    rng = np.random.default_rng(1)

    def tokens(count: int) -> npt.NDArray[np.int64]:
        return rng.integers(0, engine.model.config.vocab_size, count)

    stem = tokens(cached)
    run(engine, [request(stem, max_tokens=1)])
    for batch in batches:
        # Each has its own second half, since one shared context would stay in the L2 cache.
        others = [np.append(stem[: cached // 2], tokens(cached // 2)) for _ in range(batch - 1)]
        jobs = [engine.add(request(prompt, temperature=0)) for prompt in others]
        for _ in range(batch * cached // 2 // engine.scheduler.token_budget + 1):
            engine.step()
        times = []
        for _ in range(steps):
            jobs.append(
                engine.add(request(np.append(stem, tokens(new)), max_tokens=1, temperature=0))
            )
            began = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - began)
        label = f"{new} tokens on {cached}, beside {batch - 1} decoding"
        yield f"{label}: {median(times) * 1e3:.2f} ms a step"
        for job in jobs:
            engine.abort(job)
