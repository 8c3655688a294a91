"""Times the whole engine, with scheduling and sampling."""

import math
import time
from collections.abc import Collection, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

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
    start,
)
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import TokenRequest

# Whether steps overlap, and whether they replay graphs.
_MODES = {
    "default": (True, True),
    "no overlap": (False, True),
    "no graphs": (True, False),
    "neither": (False, False),
}


class Load(NamedTuple):
    length: int  # Of a prompt. An agent's context is 16 times that, and its tool's result a fourth.
    steps: int
    batches: tuple[int, ...]


def engine_timings(device: torch.device) -> Cases:
    if device.type == "cpu":
        yield "engine speed, tiny", partial(_time, TINY_GPT_OSS, device, Load(2, 1, (1,)), _MODES)
        return
    timed = partial(_time, device=device, load=Load(512, 24, (1, 32, 256)), modes=["default"])
    yield "engine speed, Llama 8B", partial(timed, LLAMA_8B, modes=_MODES)
    yield "engine speed, Llama 8B in FP8", partial(timed, LLAMA_8B, fp8_group=0)
    yield "engine speed, 4 layers of Qwen3 30B", partial(timed, QWEN3_30B_PART)
    adapters = {"a": 16, "b": 16}
    yield "engine speed, Llama 8B with two adapters", partial(timed, LLAMA_8B, adapters=adapters)


def _time(
    config: Config, device: torch.device, load: Load, modes: Collection[str], **weights: Any
) -> str:
    model = random_model(config, select_kernels("triton", device, torch.bfloat16), **weights)
    return "\n        ".join(_lines(start(model, EngineOptions()), load, modes))


def _lines(engine: Engine, load: Load, modes: Collection[str]) -> Iterator[str]:
    length, steps, batches = load
    rng, size = np.random.default_rng(0), engine.model.config.vocab_size
    names, graphs = engine.model.adapters or (None,), engine.graphs

    def draw(*shape: int) -> npt.NDArray[np.int64]:
        return rng.integers(0, size, shape)

    def requests(prompts: Any, **sampling: Any) -> list[TokenRequest]:
        return [request(row, name, **sampling) for row, name in zip(prompts, cycle(names))]

    def in_each_mode(decoding: list[TokenRequest], stem: Any = None) -> str:
        """The first mode leaves the prompts in the cache for the others."""
        times = []
        for mode in modes:
            engine.overlap, engine.graphs = _MODES[mode][0], graphs if _MODES[mode][1] else None
            turns = [] if stem is None else [np.append(stem, draw(new)) for _ in range(steps + 1)]
            returning = [request(turn, names[0], max_tokens=1, temperature=0) for turn in turns]
            times.append(f"{mode} {_step_seconds(engine, decoding, returning, steps) * 1e3:.2f}")
        return f"{', '.join(times)} ms a step"

    yield f"the cache holds {engine.pool.num_blocks * engine.pool.block_size} tokens"
    many, cached, new = min(batches[-1], 32), 16 * length, length // 4 or 2
    for _ in range(2):
        began = time.perf_counter()
        run(engine, requests(draw(many, length), max_tokens=1))
    yield f"prefill: {many * length / (time.perf_counter() - began):.0f} tokens/s"
    prompts = draw(batches[-1], length)
    # Random weights give flat logits, which are the worst case for top-p.
    for name, sampling in (("greedy", {"temperature": 0}), ("top-p", {"top_p": 0.9})):
        for batch in batches:
            times = in_each_mode(requests(prompts[:batch], **sampling))
            yield f"decode, batch {batch}, {name}: {times}"
    stem = draw(cached)
    run(engine, requests([stem], max_tokens=1))
    for batch in batches[:2]:
        # Each has its own second half, since one shared context would stay in the L2 cache.
        others = [np.append(stem[: cached // 2], draw(cached // 2)) for _ in range(batch - 1)]
        times = in_each_mode(requests(others, temperature=0), stem)
        yield f"{new} tokens on {cached}, beside {batch - 1} decoding: {times}"


def _step_seconds(
    engine: Engine, decoding: list[TokenRequest], returning: list[TokenRequest], steps: int
) -> float:
    """The mean of steady steps, each of which one of `returning` joins. Leaves the engine idle.

    NaN if the cache cannot hold them all, as on a smaller GPU.
    """
    jobs, arrivals = [engine.add(one) for one in decoding], [engine.prepare(x) for x in returning]
    silent = set(jobs)
    for _ in range(len(jobs) + 2):  # No prompt is longer than a step.
        if silent:
            silent -= {job for job, _ in engine.step()}
    ends = []
    for _ in range(steps + 1):
        if arrivals:
            engine.add(arrivals.pop())
        engine.step()
        ends.append(time.perf_counter())
    for job in jobs:
        engine.abort(job)
    while engine.busy:
        engine.step()
    return math.nan if silent else (ends[-1] - ends[0]) / steps
