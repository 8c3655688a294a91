"""Schemathesis sends every route bodies that fit its schema, and bodies that nearly do."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.end_to_end.schema_hooks import MODEL_NAME
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# All three processes serve these with the same code, and no engine takes part.
RENDER_ONLY = "render$|tokenize$|count_tokens$"
# A router answers 503 to token IDs whose digest no worker has.
ROUTER_CONFIG = """
[[operations]]
include-path = "/inference/v1/generate"
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
"""


@pytest.mark.parametrize("role", ["serve", "worker", "up"])
def test_no_body_causes_a_500_a_crash_or_a_hang(role, tmp_path):
    model = tmp_path / "model"
    write_checkpoint(model, tokenizer=True)
    skipped = "^$" if role == "serve" else RENDER_ONLY
    if role == "up":
        (tmp_path / "schemathesis.toml").write_text(ROUTER_CONFIG)
    flags = ("--served-model-name", MODEL_NAME, "--max-model-len", 128, "--max-n", 4)
    with Server(role, model, *flags) as server:
        server.wait("/ready")
        result = subprocess.run(
            [
                *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
                *("run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"),
                *("--phases", "coverage,fuzzing", "--max-examples", "40", "--seed", "1"),
                *("--request-timeout", "60", "--suppress-health-check", "all"),
                *("--exclude-path-regex", skipped),
            ],
            cwd=tmp_path,
            env=os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).parent / "schema_hooks.py")},
            capture_output=True,
            text=True,
        )
        # A stream that fails has status 200 already, so only the log shows it.
        errors = [line for line in server.log().splitlines() if '"level": "error"' in line]
        assert not errors
        assert result.returncode == 0, result.stdout[-6000:]

        server.wait("/ready")
        paths = httpx.get(server.url + "/openapi.json").json()["paths"]
        metrics = httpx.get(server.url + "/metrics").text
        served = set(re.findall(r'request_seconds_count{route="(.+)",status="200"}', metrics))
        assert {path for path in paths if not re.search(skipped, path)} - served == set()
