"""Runs other engines' servers on loopback: vLLM's real ones where installed, or a fake."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.processes import free_port

_PROGRAMS = {"vllm": "RENDER_SERVE_TEST_VLLM", "vllm-rs": "RENDER_SERVE_TEST_VLLM_RS"}
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton that has no device.
}
_WORKERS = str(Path(__file__).with_name("vllm_on_cpu"))
_TORCHVISION = "RENDER_SERVE_TEST_TORCHVISION"  # A folder that holds it.
_ON_CPU = {
    "PYTHONPATH": _WORKERS,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Or the worker is a third process, pinned to core 0.
}
_ON_LOOPBACK = {
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ON_CPU_FLAGS = (
    *("--worker-cls", "transformers_worker.Worker", "--distributed-executor-backend", "uni"),
    *("--enforce-eager", "--no-async-scheduling", "--block-size", "16"),
)


def vllm_program(name="vllm"):
    """The path of 'vllm' or 'vllm-rs'. Skips the test where there is none."""
    program = os.environ.get(_PROGRAMS[name]) or shutil.which(name)
    if program is None:
        pytest.skip(f"{name} is not on PATH, and {_PROGRAMS[name]} is not set")
    return program


def vllm_render_server(name, folder, *flags):
    """`name` is 'vllm' or 'vllm-rs'. Yields the URL, or skips the test."""
    start = ["launch", "render", "--enable-auto-tool-choice"] if name == "vllm" else ["render"]
    command = [vllm_program(name), *start[:2], folder, *start[2:], "--tool-call-parser", "hermes"]
    return _serving([*command, *flags], free_port(), {})


def vllm_serve(folder, *flags, port=None):
    """The real `vllm serve`, with transformers for its forward pass. Yields the URL, or skips.

    The folder needs weights. Leaving the context kills the server, with no time to drain.
    """
    command = [vllm_program(), "serve", folder, *_ON_CPU_FLAGS, *flags]
    return _serving(command, port or free_port(), _ON_CPU)


def vllm_serve_without_weights(folder, *flags, rust=False):
    """For a made-up vision model. vLLM loads none but Idefics3's classes without torchvision."""
    if not (torchvision := os.environ.get(_TORCHVISION)):
        pytest.skip(f"{_TORCHVISION} is not set")
    path = os.pathsep.join((_WORKERS, str(Path(_WORKERS, "torchvision_on_cpu")), torchvision))
    command = [vllm_program(), "serve", folder, *_ON_CPU_FLAGS, *flags]
    command += ["--worker-cls", "weightless_worker.Worker"]
    return _serving(command, free_port(), _ON_CPU | {"PYTHONPATH": path} | _front_end(rust))


def _front_end(rust):
    if not rust:
        return {}
    return {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": vllm_program("vllm-rs")}


def vllm_serve_with_nixl(folder, kv_role, *flags, rust=False):
    """The same with the real NixlConnector, which moves KV blocks over loopback."""
    config = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    config["kv_connector_extra_config"] = {"kv_lease_duration": 600}  # For a loaded machine.
    command = [
        *(vllm_program(), "serve", folder, *_ON_CPU_FLAGS, "--worker-cls", "nixl_worker.Worker"),
        *("--block-size", 32, "--max-model-len", 2048, "--kv-transfer-config", json.dumps(config)),
    ]
    environment = _ON_CPU | _ON_LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return _serving([*command, *flags], free_port(), environment | _front_end(rust))


@contextlib.contextmanager
def _serving(command, port, environment):
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    if not any(word.startswith("--served-model-name") for word in command):
        command += ["--served-model-name", "m"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            env=os.environ | _ENVIRONMENT | environment,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_up(url):
                if process.poll() is not None:
                    log.seek(0)
                    said = log.read().decode(errors="replace")
                    pytest.fail(f"{command[0]} did not start:\n{said}")
                time.sleep(0.5)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def in_background(fake):
    """Runs one of `fake_workers` for a test that has no event loop. Yields the URL."""
    with start_blocking_portal() as portal:
        portal.call(fake.start)
        try:
            yield fake.url
        finally:
            portal.call(fake.kill)


def _is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url + "/health").status_code == 200
    return False
