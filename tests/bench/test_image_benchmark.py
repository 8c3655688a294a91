import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tests.support.stock_servers import vllm_program


@pytest.mark.slow
def test_it_finds_the_rust_servers_ids_and_ranges_equal_to_ours():
    flags = ["--vllm-rs", vllm_program("vllm-rs"), "--requests", "1", "--earlier", "1"]
    command = [sys.executable, "-m", "benchmarks.images", *flags]
    table = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "| a 1080p JPEG |" in table
    assert "| next turn, 1 + 1 screenshots |" in table
