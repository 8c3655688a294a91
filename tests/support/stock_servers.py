"""Runs other engines' servers on loopback: vLLM's real ones where installed, or a fake."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.processes import free_port

_PROGRAMS = {"vllm": "RENDER_SERVE_TEST_VLLM", "vllm-rs": "RENDER_SERVE_TEST_VLLM_RS"}
_ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@contextlib.contextmanager
def vllm_render_server(name, folder, *flags):
    """`name` is 'vllm' or 'vllm-rs'. Yields the URL, or skips the test."""
    program = os.environ.get(_PROGRAMS[name]) or shutil.which(name)
    if program is None:
        pytest.skip(f"{name} is not on PATH, and {_PROGRAMS[name]} is not set")
    port = free_port()
    start = ["launch", "render", "--enable-auto-tool-choice"] if name == "vllm" else ["render"]
    where = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "m"]
    command = [program, *start[:2], str(folder), *start[2:], *where, "--tool-call-parser", "hermes"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, *map(str, flags)],
            stdout=log,
            stderr=log,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_up(url):
                if process.poll() is not None:
                    log.seek(0)
                    pytest.fail(f"{name} did not start:\n{log.read().decode(errors='replace')}")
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
