"""The check's parts, the most valuable first."""

from collections.abc import Iterable
from importlib import import_module

import torch

from render_serve.bench.gpu_check.inputs import Cases

# Each module has a function of its own name, which yields its cases. They are imported late,
# since Triton chooses between the GPU and its interpreter on import.
PARTS = {
    "kernels": ("attention_checks", "kernel_checks", "product_checks"),
    "engine": ("sampling_checks", "engine_checks"),
    "serving": ("serving_checks",),
    "engine-flags": ("flag_checks",),
    "kernel-speed": ("kernel_timings", "product_timings"),
    "engine-speed": ("engine_timings", "sampling_timings"),
}


def cases_of(parts: Iterable[str], device: torch.device) -> Cases:
    for part in parts:
        for name in PARTS[part]:
            yield from getattr(import_module(f"{__package__}.{name}"), name)(device)
