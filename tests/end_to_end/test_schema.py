"""Schemathesis sends every route bodies that fit its schema, and bodies that nearly do."""

import subprocess
import sys

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.mark.parametrize("role", ["serve", "worker", "up"])
def test_no_body_causes_a_500_a_crash_or_a_hang(role, tmp_path):
    model = tmp_path / "model"
    write_checkpoint(model, tokenizer=True)
    with Server(role, model, "--max-model-len", 128, "--max-n", 4) as server:
        server.wait("/ready")
        (tmp_path / "schemathesis.toml").write_text(
            # 503 is the honest answer when no worker can take a request.
            '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", "503"]\n'
        )
        result = subprocess.run(
            [
                *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
                *("run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"),
                *("--phases", "coverage,fuzzing", "--max-examples", "40", "--seed", "1"),
                *("--request-timeout", "60", "--suppress-health-check", "all"),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        errors = [line for line in server.log().splitlines() if '"level": "error"' in line]
        assert not errors
        assert result.returncode == 0, result.stdout[-6000:]
        server.wait("/ready")
