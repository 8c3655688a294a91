"""A router and a worker under a memory cap, with a bystander streaming through both."""

import contextlib
import http.client
import itertools
import json
import resource
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADROOM = 2 << 30  # Of address space for data, beyond what a process has once it is ready.
_STREAM_TOKENS = 3000


class Outcome(NamedTuple):
    status: int | None  # None: it was still running when the client left.
    error: str
    router_cpu_s: float
    growth_mb: float  # Of the process that grew most, at its peak.
    total_growth_mb: float  # The same since the start, with what caches and heaps have kept.
    silence_s: float  # The bystander's longest wait for a token.


class Process(NamedTuple):
    pid: int

    def memory(self, name):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{name}:")[2].split()[0]) << 10

    def reset_peak(self):
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return self.memory("VmRSS")

    def cap(self):
        limit = self.memory("VmData") + HEADROOM
        resource.prlimit(self.pid, resource.RLIMIT_DATA, (limit, limit))


class Server:
    def __init__(self, log, *args):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [sys.executable, "-m", "render_serve", *args, "--port", str(self.port)]
        self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def connect(self, timeout):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout))

    def get(self, path):
        with self.connect(30) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                if self.get("/ready")[0] == 200:
                    # A worker's engine is its child. Grammar processes have limits of their own.
                    family = [self.process, *self.process.children()]
                    self.processes = [Process(one.pid) for one in family]
                    for one in self.processes:
                        one.cap()
                    return
            time.sleep(0.2)
        sys.exit("a server did not start: see --log")

    def stop(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def memory(self, name):
        return sum(one.memory(name) for one in self.processes)

    def cpu_s(self):
        return time.clock_gettime(~self.process.pid << 3 | 2)  # Linux's clock for one process.


class Bystander(threading.Thread):
    def __init__(self, router):
        super().__init__(daemon=True)
        self.times, self.leaving, self.has_failed = [], False, False
        self._router = router
        self.start()
        while not self.times and self.is_alive():
            time.sleep(0.01)

    def run(self):
        sampling = {"max_tokens": _STREAM_TOKENS, "ignore_eos": True}
        body = {"token_ids": [1000], "sampling_params": sampling, "stream": True}
        with contextlib.suppress(OSError, http.client.HTTPException), self._router.connect(60) as c:
            c.request("POST", "/inference/v1/generate", json.dumps(body))
            for line in c.getresponse():
                if self.leaving:
                    return
                if b"token_ids" in line:
                    self.times.append(time.monotonic())
        self.has_failed = True


class Fleet(contextlib.ExitStack):
    def __init__(self, log):
        super().__init__()
        # Caches have limits of their own, and are kept small so that they hide nothing.
        small = ("--cache-size", "32MiB")
        engine = ("--threads", "1", "--kv-cache-memory-bytes", "256MiB")
        self.worker = self._start(log, "worker", MODEL, *small, *engine)
        url = f"http://127.0.0.1:{self.worker.port}"
        self.router = self._start(log, "router", MODEL, *small, "--worker", url)
        self.servers = {"router": self.router, "worker": self.worker}
        for token in (5, 6):  # The KV cache's pages become resident when they are first written.
            body = json.dumps({"prompt": [token] * 6000, "max_tokens": 1})
            _post(self.worker, "/v1/completions", body, 600)
        processes = [*self.router.processes, *self.worker.processes]
        self._start_size = {one: one.memory("VmRSS") for one in processes}
        self._bystander = Bystander(self.router)

    def _start(self, log, *args):
        server = Server(log, *args)
        self.callback(server.stop)
        server.wait()
        return server

    def send(self, server, path, data, patience_s):
        """Raises `RuntimeError` if a process dies, or the bystander's stream ends."""
        if len(self._bystander.times) > _STREAM_TOKENS // 6:
            self._bystander.leaving = True
            self._bystander = Bystander(self.router)
        before = {one: one.reset_peak() for one in self._start_size}
        cpu_s, started = self.router.cpu_s(), time.monotonic()
        status, error = _post(server, path, data, patience_s)
        cpu_s = self.router.cpu_s() - cpu_s
        self._settle()
        times = [at for at in self._bystander.times if at > started]
        silence_s = max(b - a for a, b in itertools.pairwise([started, *times]))
        growth = max(one.memory("VmHWM") - size for one, size in before.items())
        total = max(one.memory("VmHWM") - size for one, size in self._start_size.items())
        return Outcome(status, error, cpu_s, growth / 1e6, total / 1e6, silence_s)

    def _settle(self):
        """Waits until the worker has only the bystander, and that has had two more tokens."""
        tokens = len(self._bystander.times) + 2
        while True:
            if any(server.process.poll() is not None for server in self.servers.values()):
                raise RuntimeError("a process died")
            if self._bystander.has_failed:
                raise RuntimeError("the bystander's stream ended")
            if len(self._bystander.times) >= tokens:
                load = json.loads(self.worker.get("/load")[1])
                if load["running"] + load["waiting"] <= 1:
                    return
            time.sleep(0.02)


def _post(server, path, data, patience_s):
    """Only a request that generates is left before its reply ends."""
    deadline = time.monotonic() + patience_s
    with server.connect(patience_s) as connection:
        try:
            connection.request("POST", path, data)
            reply = connection.getresponse()
            if reply.status != 200:
                return reply.status, json.load(reply)["error"]["message"]
            while reply.read1(1 << 20) and time.monotonic() < deadline:
                pass
        except TimeoutError:
            return None, ""
        except ConnectionError as error:
            return 599, type(error).__name__
    return 200, ""
