"""Starts servers on loopback, and stops them."""

import contextlib
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from render_serve.bench.render_client import Connection
from render_serve.protocol.errors import SetupError

RENDER_SERVE = [sys.executable, "-m", "render_serve"]
CORES = sorted(os.sched_getaffinity(0))


class Server:
    def __init__(self, url: str, process: subprocess.Popen[bytes], ready_s: float) -> None:
        self.url, self.ready_s = url, ready_s
        self._process = psutil.Process(process.pid)

    def memory_mib(self) -> float:
        return self._process.memory_info().rss / (1 << 20)

    def reset_peak(self) -> None:
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


def pin_client() -> None:
    os.sched_setaffinity(0, CORES[-1:])


@contextlib.contextmanager
def start(command: list[object], cores: int = 1, **env: str) -> Iterator[Server]:
    """Runs `command --port N` on the first `cores` cores, and waits for `/health`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | env,
            preexec_fn=lambda: os.sched_setaffinity(0, CORES[:cores]),
        )
        try:
            while not _is_up(url):
                if process.poll() is not None or time.perf_counter() - started > 300:
                    log.seek(0)
                    raise SetupError(f"{command} did not start:\n{log.read()[-2000:].decode()}")
                time.sleep(0.02)
            yield Server(url, process, time.perf_counter() - started)
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


def _is_up(url: str) -> bool:
    with contextlib.suppress(SetupError), Connection(url) as connection:
        connection.send("/health")
        return True
    return False


def hardware() -> str:
    name = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    name = name.partition(":")[2].strip() or platform.machine()
    python, load = platform.python_version(), os.getloadavg()[0]
    return f"{name}, {len(CORES)} cores, Python {python}, load average {load:.1f}"
