"""Times kernels in turns, and sets the result against the device's bandwidth."""

import time
from functools import cache, partial
from statistics import median

import torch
from torch import Tensor

from render_serve.bench.gpu_check.inputs import Calls
from render_serve.engine_worker.core.graphs import cuda_capture
from render_serve.kernels.interface import Kernels

CALLS = 8  # In one graph, so that a replay's own cost is spread thin.


def seconds_each(device: torch.device, *sides: Calls) -> list[float]:
    """The time of one call of each side: the median of rounds in which the sides take turns.

    A CUDA graph leaves out the cost of launching.
    """
    on_gpu = device.type == "cuda"
    runs = [partial(_run, calls) for calls in sides]
    replays = [cuda_capture()(run) if on_gpu else run for run in runs]
    rounds, repeats = (5, 10) if on_gpu else (1, 1)
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for replay, taken in zip(replays, times, strict=True):
            began = time.perf_counter()
            for _ in range(repeats):
                replay()
            if on_gpu:
                torch.cuda.synchronize()
            taken.append((time.perf_counter() - began) / repeats)
    return [median(taken) / len(calls) for taken, calls in zip(times, sides, strict=True)]


def _run(calls: Calls) -> Tensor:
    return [call() for call in calls][-1]


@cache
def bandwidth(kernels: Kernels) -> float:
    """Bytes a second: the better of a large read and a large copy."""
    data = torch.ones(1 << (28 if kernels.device.type == "cuda" else 10), device=kernels.device)
    copy = partial(torch.empty_like(data).copy_, data)
    read_time, copy_time = seconds_each(kernels.device, [data.sum] * 2, [copy] * 2)
    return data.nbytes / min(read_time, copy_time / 2)


def report(
    kernels: Kernels, calls: Calls, others: dict[str, Calls], size: float, flops: float
) -> str:
    seconds, *theirs = seconds_each(kernels.device, calls, *others.values())
    ratios = (
        f", {other / seconds:.2f}x {name}" for name, other in zip(others, theirs, strict=True)
    )
    return (
        f"{seconds * 1e6:.1f} us, {size / 1e6:.0f} MB at "
        f"{size / seconds / bandwidth(kernels):.0%} of memory's speed, "
        f"{flops / seconds / 1e12:.0f} TFLOPS{''.join(ratios)}"
    )
