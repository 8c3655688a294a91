"""Real vocabularies. The GPU check's dry run compares a small one in the quick suite."""

import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def run(*args, **env):
    command = [sys.executable, "-m", "tests.engine_worker.sampling.on_triton", *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("size", "rows"), [(320, 150), (8192, 100), (49155, 30), (262208, 6)])
def test_random_settings_give_the_hosts_logits_tokens_and_logprobs(size, rows):
    run("interpret", size, rows, TRITON_INTERPRET="1")


@pytest.mark.parametrize("size", [49155, 128256, 151936, 262208])
def test_the_warm_up_compiles_all_there_is_without_spills(size):
    run("build", size, 90)
