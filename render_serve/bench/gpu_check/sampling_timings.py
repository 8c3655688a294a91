"""Times the sampler, on the host and on the device."""

import time
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.bench.gpu_check.sampling_checks import sampling_state
from render_serve.engine_worker.sampling.sampler import draw
from render_serve.kernels.interface import Kernels
from render_serve.kernels.select import select_kernels

# The logits' deviation, and the settings. Flat rows are the worst case of the search for a cutoff.
_KINDS: dict[str, tuple[float, dict[str, Any]]] = {
    "greedy": (5, {"temperature": 0}),
    "top-p": (5, {"top_p": 0.9}),
    "top-p on flat rows": (0.5, {"top_p": 0.9}),
    "top-k, top-p and a penalty": (5, {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}),
    "a grammar and logprobs": (5, {"masked": True, "logprobs": 5}),
}


def sampling_timings(device: torch.device) -> Cases:
    kernels = select_kernels("triton", device, torch.bfloat16)
    size, batches = (151936, (1, 64, 256)) if device.type == "cuda" else (600, (1,))
    for kind, rows in product(_KINDS, batches):
        yield f"sampling, {kind}, {rows} x {size}", partial(_time, kernels, kind, rows, size)


def _time(kernels: Kernels, kind: str, rows: int, size: int) -> str:
    deviation, settings = _KINDS[kind]
    states = [sampling_state(row, size, **settings) for row in range(rows)]
    logits = torch.randn((rows, size), device=kernels.device) * deviation
    launched, ended = [], []
    for _ in range(30 if logits.is_cuda else 1):
        copy = logits.clone()
        if logits.is_cuda:
            torch.cuda.synchronize()
        began = time.perf_counter()
        draws = draw(copy, states, kernels)
        launched.append(time.perf_counter() - began)
        draws.result()
        ended.append(time.perf_counter() - began)
    return f"launched in {median(launched) * 1e6:.0f} us, read after {median(ended) * 1e6:.0f} us"
