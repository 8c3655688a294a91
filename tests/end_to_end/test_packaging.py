"""Installs the project as users do, in clean environments outside the checkout."""

import subprocess
import sys
import zipfile

import httpx
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.processes import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


def install(folder, requirement, *options):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, *options, requirement], check=True)
    return {"command": [folder / "bin/render-serve"], "cwd": folder, "env": {"PYTHONPATH": ""}}


def test_the_base_install_from_git_renders_and_routes_without_torch(tmp_path, smol):
    installed = install(tmp_path, f"git+{ROOT.resolve().as_uri()}")
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))
    model = [model_folder(SMOL), "--served-model-name", "m"]
    for command in ("worker", "up"):
        refused = subprocess.run([*installed["command"], command, SMOL], capture_output=True)
        assert refused.returncode == 2
        assert b"[engine]" in refused.stderr

    weights = tmp_path / "model"
    write_checkpoint(weights, tokenizer=True)
    with (
        Server(*model, **installed) as service,
        Server("worker", weights) as worker,
        Server("router", weights, "--worker", worker.url, **installed) as router,
    ):
        rendered = httpx.post(service.url + "/v1/chat/completions/render", json=CHAT)
        assert rendered.json()["token_ids"] == smol.render(CHAT).token_ids
        assert httpx.get(service.url + "/ui", follow_redirects=True).status_code == 200
        reply = httpx.post(router.wait("/ready").url + "/v1/chat/completions", json=CHAT)
        assert reply.headers["x-render-mode"] == "tokens"


def test_the_wheel_with_its_extra_runs_up(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "render_serve/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)

    installed = install(tmp_path / "env", f"{wheel}[engine]", "-c", ROOT / "constraints.txt")
    write_checkpoint(tmp_path / "model", tokenizer=True)
    with Server("up", tmp_path / "model", "--kernels", "cpu", **installed) as up:
        reply = httpx.post(up.wait("/ready").url + "/v1/chat/completions", json=CHAT, timeout=60)
        assert reply.json()["usage"]["completion_tokens"] > 0
