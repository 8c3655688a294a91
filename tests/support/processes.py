"""Runs our commands as real processes on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import httpx
import psutil

from tests.support.data import ROOT

COMMAND = [sys.executable, "-m", "render_serve"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*args, env=None, **options):
    """Runs a command to its end."""
    options = {"capture_output": True, "text": True, "timeout": 200, "cwd": ROOT, **options}
    return subprocess.run([*COMMAND, *map(str, args)], env=os.environ | (env or {}), **options)


class Server:
    """Starts at once, so that several can load together. Entering it waits for `/health`."""

    def __init__(self, *args, port=None, env=None, command=COMMAND, cwd=ROOT):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, args), "--port", str(self.port)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            start_new_session=True,
        )

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait(self, path="/health", timeout=200):
        deadline = time.monotonic() + timeout
        with httpx.Client() as client:
            while time.monotonic() < deadline and self.process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(self.url + path).status_code == 200:
                        return self
                time.sleep(0.1)
        log = self.log()
        self.stop()
        raise AssertionError(f"the server did not answer {path}:\n{log}")

    def stop(self):
        """Kills the process and its children."""
        if not self._log.closed:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._log.close()

    def __enter__(self):
        return self.wait()

    def __exit__(self, *_):
        self.stop()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def children_of(pid):
    """A supervisor's servers, oldest first."""
    found = [p for p in psutil.Process(pid).children() if "spawn_main" in " ".join(p.cmdline())]
    return [p.pid for p in sorted(found, key=lambda p: (p.create_time(), p.pid))]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
