"""The GPU check's dry run. It has a process of its own, as Triton picks its mode on import."""

import os
import subprocess
import sys

import pytest
import torch

from render_serve.bench.gpu_check.parts import PARTS, cases_of
from render_serve.kernels.interface import KernelsUnavailable
from render_serve.kernels.select import select_kernels
from tests.support.data import ROOT

pytest.importorskip("triton")

CPU = torch.device("cpu")
QUICK = ("kernels", "engine")
MAIN = 'import runpy; runpy.run_module("render_serve.bench.gpu_check", run_name="__main__")'
# The command promises to need none of these.
BARE_HOST = f"""
import sys
for name in ("fastapi starlette uvicorn pydantic httpx aiohttp orjson msgspec zmq click "
             "prometheus_client llguidance fastokens openai_harmony uvloop httptools tqdm "
             "jinja2 tokenizers transformers huggingface_hub").split():
    sys.modules[name] = None
{MAIN}
"""


def gpu_check(*args, script=BARE_HOST):
    command = [sys.executable, "-c", script, *args]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def dry_run():
    return gpu_check("--dry-run", *(f"--only={part}" for part in QUICK))


@pytest.mark.parametrize("label", [label for label, _ in cases_of(QUICK, CPU)])
def test_triton_agrees_with_the_reference(dry_run, label):
    assert f"ok    {label}: " in dry_run.stdout, dry_run.stdout + dry_run.stderr


def test_the_dry_run_prints_no_warning_of_the_interpreters(dry_run):
    assert "RuntimeWarning" not in dry_run.stderr


def test_an_agents_step_has_work_for_every_processor(dry_run):
    """The counts are for the prompt's launch, and then the decoding sequences'."""
    assert "beside 0 decoding: [256] have work, and unsplit [32]" in dry_run.stdout
    assert "beside 31 decoding: [256, 744] have work, and unsplit [32, 248]" in dry_run.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_attention_agrees_on_random_batches():
    command = [sys.executable, "-m", "tests.kernels.triton_backend.random_attention", "60"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_other_part_runs_too():
    done = gpu_check("--dry-run", *(f"--only={part}" for part in PARTS if part not in QUICK))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok    engine, FP8 and adapters: 3 of 3 replies" in done.stdout
    assert "decode, batch 1, top-p" in done.stdout
    assert "The HTTP worker is left out" in done.stdout


@pytest.mark.slow
def test_agents_are_served_over_http_where_the_packages_exist():
    done = gpu_check("--dry-run", "--only", "serving", script=MAIN)
    assert "ok    serving, tiny: 2 agents" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_what_there_was_no_time_for_counts_as_failed():
    done = gpu_check("--dry-run", "--only", "engine", "--seconds", "-1")
    assert done.returncode == 1
    assert "FAIL  sampler: not run" in done.stdout


@pytest.mark.slow
def test_a_numpy_that_breaks_the_interpreter_is_named():
    versions = "import numpy, triton; numpy.__version__, triton.__version__ = '2.4.6', '3.6.0'"
    done = gpu_check("--dry-run", script=versions + BARE_HOST)
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs numpy<2.4" in done.stderr


STICKY_FAULT = """
import sys, torch
from render_serve.bench.gpu_check import __main__ as check

def fault(*args, **kwargs):
    raise RuntimeError("an illegal memory access")

def poison():
    torch.rand = fault
    fault()

def sound():
    return len(torch.rand(1))

check.cases_of = lambda parts, device: zip("abcde", (fault, poison, sound, poison, sound))
sys.exit(check.main())
"""


@pytest.mark.slow
def test_a_fault_that_spoils_the_process_hides_no_later_case():
    done = gpu_check("--dry-run", script=STICKY_FAULT)
    starts = [line[:7] for line in done.stdout.splitlines()]
    new = "torch 2"
    assert starts == [
        new,
        "FAIL  a",
        "FAIL  b",
        new,
        "ok    c",
        "FAIL  d",
        new,
        "ok    e",
        "3 faile",
    ]
    assert done.returncode == 1


def test_triton_on_a_cpu_is_refused_with_the_cause():
    with pytest.raises(KernelsUnavailable, match="needs a GPU"):
        select_kernels("triton", CPU, torch.float32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a Triton that finds no driver")
def test_a_triton_that_cannot_launch_is_unavailable_from_the_start(monkeypatch):
    monkeypatch.setattr("render_serve.kernels.triton_backend.backend.INTERPRETED", True)
    with pytest.raises(KernelsUnavailable, match=r"cannot launch a kernel.*active drivers"):
        select_kernels("triton", CPU, torch.float32)
