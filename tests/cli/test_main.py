import subprocess
import sys

import pytest
from click.testing import CliRunner

from render_serve.cli.main import root


@pytest.mark.parametrize(
    ("typed", "meant"), [("rooter", "router"), ("wroker", "worker"), ("dif", "diff")]
)
@pytest.mark.parametrize("rest", [["some/model", "--port", "0"], ["--port", "0", "some/model"], []])
def test_a_mistyped_command_gets_a_suggestion(typed, meant, rest):
    result = CliRunner().invoke(root, [typed, *rest])
    assert (result.exit_code, f"Did you mean '{meant}'?" in result.stderr) == (2, True)


@pytest.mark.parametrize("model", ["./rooter", "workers"])
def test_a_model_is_not_taken_for_a_command(model, tmp_path, monkeypatch):
    (tmp_path / "workers").mkdir()
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(root, [model, "--help"])
    assert "Run the render service" in result.stdout


def test_help_imports_nothing_that_is_slow_to_load():
    command = [sys.executable, "-X", "importtime", "-m", "render_serve", "--help"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert not imported & {"fastapi", "pydantic", "numpy", "tokenizers", "torch", "aiohttp"}
