"""The spot check before real engines, with SmolLM2-Instruct and the base that it was tuned from."""

import contextlib
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.support.data import ROOT, SMOL, model_folder
from tests.support.processes import Server, wait_until
from tests.support.stock_servers import vllm_program, vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NAMED = ("--served-model-name", "m")


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    """Other weights under the same tokenizer and template, so that no fingerprint can tell."""
    folder = tmp_path_factory.mktemp("relative")
    for path in model_folder(SMOL, True).iterdir():
        if path.is_file() and path.suffix != ".safetensors":
            shutil.copyfile(path, folder / path.name)
    weights = model_folder("HuggingFaceTB/SmolLM2-135M", True) / "model.safetensors"
    (folder / weights.name).symlink_to(weights)
    return folder


def our_worker(folder, dtype):
    return Server("worker", folder, *NAMED, "--dtype", dtype, "--kv-cache-memory-bytes", 1 << 27)


@pytest.fixture(scope="module")
def usual():
    with our_worker(model_folder(SMOL, True), "bfloat16") as worker:
        yield worker.wait("/ready").url


@contextlib.contextmanager
def routed(*urls, flags=()):
    workers = [word for url in urls for word in ("--worker", url)]
    with Server("router", model_folder(SMOL), *NAMED, *workers, *flags) as router:
        yield router


def verdicts(router):
    """Once each worker has one by logprobs."""

    def found():
        rows = [row["weights"] for row in get(router, "/workers").json()["workers"]]
        for row in rows:  # A check that times out on a loaded machine is tried again.
            assert not row["detail"] or row["detail"].endswith("no answer in time")
        return all(row["found_by"] == "logprobs" for row in rows) and rows

    return [row["verdict"] for row in wait_until(found, 600)]


def get(router, path):
    return httpx.get(router.url + path, timeout=200, verify=False)  # It loads no authorities.


def test_other_weights_under_one_name_are_shown_and_another_dtype_is_not(usual, relative):
    with our_worker(relative, "bfloat16") as odd:
        with routed(usual, odd.url) as router:
            assert verdicts(router) == ["split", "split"]
            assert {row["grade"] for row in get(router, "/workers").json()["workers"]} == {
                "matched"
            }
            assert router.log().count("do not all have the same weights") == 1
            gauge = 'render_serve_router_weight_mismatches{found_by="logprobs",model="m"} 2.0'
            assert gauge in get(router, "/metrics").text
        with our_worker(model_folder(SMOL, True), "float32") as wide:
            with routed(usual, wide.url) as router:
                assert verdicts(router) == ["agrees", "agrees"]
                assert "the same weights" not in router.log()
            with routed(usual, odd.url, wide.url) as router:
                assert verdicts(router) == ["agrees", "differs", "agrees"]


@pytest.mark.parametrize("flags", [(), ("--enable-scale-out",)], ids=["completions", "generate"])
def test_vllm_agrees_with_our_worker(usual, flags):
    with vllm_serve(model_folder(SMOL, True), *flags) as url, routed(usual, url) as router:
        assert verdicts(router) == ["agrees", "agrees"]


def test_vllms_rust_server_agrees_with_our_worker(usual, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", vllm_program("vllm-rs"))
    with vllm_serve(model_folder(SMOL, True)) as url, routed(usual, url) as router:
        assert verdicts(router) == ["agrees", "agrees"]


def test_llama_cpp_agrees_despite_its_defaults_unless_its_weights_differ(usual, relative, tmp_path):
    program = os.environ.get("RENDER_SERVE_TEST_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        pytest.skip("needs llama-server, on PATH or in RENDER_SERVE_TEST_LLAMA_SERVER")
    pytest.importorskip("gguf")

    def llama(folder, path):
        export = [sys.executable, ROOT / "benchmarks/gguf_export.py", folder, path]
        subprocess.run(export, check=True)
        # Without a cache each prompt is long enough for BLAS, which is far faster in bfloat16.
        flags = "--alias m -c 4096 -np 1 -t 1 --no-cache-prompt"
        flags += " --temp 0.3 --top-k 2 --repeat-penalty 1.5"
        return Server("-m", path, *flags.split(), command=[program])

    with (
        llama(model_folder(SMOL, True), tmp_path / "same.gguf") as same,
        llama(relative, tmp_path / "odd.gguf") as odd,
        routed(usual, same.url, odd.url) as router,
    ):
        assert verdicts(router) == ["agrees", "agrees", "differs"]


def test_sglang_agrees_despite_its_defaults_until_it_is_updated_in_place(usual, relative):
    if not (python := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
        pytest.skip("RENDER_SERVE_TEST_SGLANG does not name a Python that has SGLang")
    command = [python, ROOT / "tests/support/sglang_on_cpu/launch.py"]
    flags = ["--model-path", model_folder(SMOL, True), *NAMED, "--max-total-tokens", 2048]
    flags += ["--admin-api-key", "test"]
    defaults = '{"temperature": 0.3, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}'
    sglang = Server(*flags, "--preferred-sampling-params", defaults, command=command)
    with (
        sglang.wait("/ready", 600),
        routed(usual, sglang.url, flags=("--spot-check-interval", 5)) as router,
    ):
        assert verdicts(router) == ["agrees", "agrees"]
        url, admin = sglang.url + "/update_weights_from_disk", {"authorization": "Bearer test"}
        reply = httpx.post(url, json={"model_path": str(relative)}, headers=admin, timeout=600)
        assert reply.status_code == 200, reply.text
        wait_until(lambda: verdicts(router) == ["split", "split"], 600)
