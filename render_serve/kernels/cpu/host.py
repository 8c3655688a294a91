"""What this machine's CPU offers."""

import functools
import math
import os
import platform
import sys
from pathlib import Path

import torch

from render_serve.kernels.interface import KernelsUnavailable

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The features behind each instruction set, as /proc/cpuinfo names them. The fastest is first.
ISAS = {"avx512_bf16": (*_AVX512, "avx512_bf16"), "avx512": _AVX512, "avx2": _AVX2}


@functools.cache
def supported_isas() -> tuple[str, ...]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return ()
    try:
        with open("/proc/cpuinfo") as lines:
            features = set(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return ()
    return tuple(isa for isa, needed in ISAS.items() if features.issuperset(needed))


def choose_isa(wanted: str | None) -> str:
    for isa in supported_isas():
        if wanted in (None, isa):
            return isa
    raise KernelsUnavailable(
        f"the cpu kernels need Linux on x86-64 with {wanted or 'avx2'}, which this "
        f"{platform.machine()} {platform.system()} machine does not offer"
    )


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """How many cores' worth of time a container may use. More threads would only be throttled."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return quota / period
    return math.inf


@functools.cache
def default_threads() -> int:
    """torch's count (physical cores, or OMP_NUM_THREADS) as first seen, within our limits."""
    return max(1, int(min(torch.get_num_threads(), len(os.sched_getaffinity(0)), cpu_quota())))
