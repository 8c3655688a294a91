import pytest
import torch

from render_serve.kernels.cpu.backend import CpuKernels
from render_serve.kernels.cpu.host import supported_isas

BUILDS = [
    "avx512_bf16-bfloat16",
    "avx512_bf16-float32",
    "avx2-bfloat16",
    # Where it is the only float32 build, the quick suite needs it.
    pytest.param("avx2-float32", marks=[pytest.mark.slow] * ("avx512_bf16" in supported_isas())),
    pytest.param("avx512-bfloat16", marks=pytest.mark.slow),
]


@pytest.fixture(scope="session", params=BUILDS)
def cpu(request):
    """Each build of the library, on three threads so that work divides unevenly."""
    isa, dtype = request.param.split("-")
    if isa not in supported_isas():
        pytest.skip(f"this CPU lacks {isa}")
    return CpuKernels(torch.device("cpu"), getattr(torch, dtype), threads=3, isa=isa)


@pytest.fixture(scope="session")
def fastest():
    if not supported_isas():
        pytest.skip("the cpu kernels do not run on this machine")
    return CpuKernels(torch.device("cpu"), torch.bfloat16, threads=3)
