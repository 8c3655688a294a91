import json
import subprocess
import sys

import pytest

from tests.support.data import ROOT

pytest.importorskip("triton")

GEMMS = {"_attend", "_project"}
OTHERS = {
    *("_norm", "_activate", "_rope_and_cache", "_plan", "_merge"),
    *("_route", "_group", "_combine", "_edit", "_survey", "_draw"),
}


def compile_for_h100(dtype, *models):
    module = "tests.kernels.triton_backend.compile_for_h100"
    command = [sys.executable, "-m", module, dtype, *models]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == GEMMS | OTHERS
    assert [kernel for kernel in kernels if kernel["shared"] > 99 << 10] == []
    assert [kernel for kernel in kernels if kernel["while_serving"]] == []
    return kernels


def spilling(kernels):
    return [kernel for kernel in kernels if kernel["stack"]]


def test_every_kernel_compiles_in_bfloat16_without_spills():
    kernels = compile_for_h100("bfloat16", "llama-8b", "gpt-oss-20b")
    assert spilling(kernels) == []
    for kernel in kernels:
        if kernel["name"] in GEMMS:
            assert kernel["tensor_cores"], kernel
            assert kernel["async_copies"], kernel


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_so_do_other_models_shapes():
    assert spilling(compile_for_h100("bfloat16")) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types_compile(dtype):
    compile_for_h100(dtype, "llama-8b", "gpt-oss-20b")
