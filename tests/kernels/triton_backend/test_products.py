"""8-bit weights and adapters. The GPU check's dry run has their quick cases."""

import json
import os
import subprocess
import sys

import pytest
import torch

from render_serve.kernels.interface import Lora
from tests.support.data import ROOT

pytest.importorskip("triton")

PRODUCTS = {"_multiply", "_project", "_shrink", "_grow"}


def run(script, *args, **environment):
    command = [sys.executable, "-m", f"tests.kernels.triton_backend.{script}", *map(str, args)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_products(*args):
    found = json.loads(run("compile_products", *args))
    assert {kernel["name"] for kernel in found["kernels"]} >= PRODUCTS | {"_add_spans", "_expand"}
    assert [kernel for kernel in found["kernels"] if kernel["shared"] > 99 << 10] == []
    assert found["while_serving"] == []
    return found


def test_an_adapter_takes_memory_for_its_own_rank():
    from render_serve.kernels.triton_backend.lora import pack_lora

    ranks = torch.tensor([2, 0, 512], dtype=torch.int32)
    lora = Lora(torch.zeros(3, 2, 512, 8), torch.zeros(3, 12, 512), ranks, (8, 4))
    packed = pack_lora(lora, torch.device("cpu"), torch.bfloat16)
    assert packed.down.nbytes + packed.up.nbytes == 514 * (2 * 8 + 12) * 2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_random_shapes_agree_with_the_reference():
    run("random_products", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("capability", [80, 90])
def test_bfloat16_compiles_to_pipelined_products_without_spills(capability, group):
    found = compile_products(capability, "bfloat16", group, "llama-8b", "qwen3-30b")
    assert min(found["first_grids"]) >= 2 * 132  # Llama's four layers, for one token.
    for kernel in found["kernels"]:
        assert not kernel["stack"], kernel
        if kernel["name"] in PRODUCTS:
            assert kernel["tensor_cores"], kernel
            assert kernel["async_copies"], kernel
        if kernel["name"] in {"_multiply", "_project", "_expand"}:
            assert kernel["converts"] == (capability == 90), kernel


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("dtype", "group"), [("float16", 32), ("float32", 0)])
@pytest.mark.parametrize("capability", [80, 90])
def test_other_types_compile(capability, dtype, group):
    compile_products(capability, dtype, group, "granite-1b")
