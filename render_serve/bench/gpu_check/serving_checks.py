"""Agents against `render-serve worker`, in a process of its own, over HTTP on loopback."""

import json
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from render_serve.bench.gpu_check.checkpoint import write_checkpoint
from render_serve.bench.gpu_check.inputs import PAGE, Cases
from render_serve.bench.gpu_check.models import LLAMA_1B, TINY_LLAMA, Config

_START_SECONDS = 120


class Traffic(NamedTuple):
    agents: int
    turns: int  # After the first, which fills the cache and is not timed.
    context: int  # Tokens in the first prompt.
    result: int  # The most tokens that a tool gives.
    reply: int


class Turn(NamedTuple):
    first_token_seconds: float
    seconds: float


def serving_checks(device: torch.device) -> Cases:
    if not find_spec("fastapi"):
        print("The HTTP worker is left out, as render-serve's own dependencies are not installed")
    elif device.type == "cuda":
        yield "serving, Llama 1B", partial(_serve, LLAMA_1B, device, Traffic(16, 12, 8192, 256, 48))
    else:
        yield "serving, tiny", partial(_serve, TINY_LLAMA, device, Traffic(2, 1, 40, 8, 2))


def _serve(config: Config, device: torch.device, traffic: Traffic) -> str:
    with TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, device)
        torch.cuda.empty_cache()
        with _worker(Path(folder), device) as port, ThreadPoolExecutor(traffic.agents) as pool:
            _check_grammar(port)
            agents = [_agent(port, traffic, config["vocab_size"], n) for n in range(traffic.agents)]
            list(pool.map(next, agents))
            began = time.perf_counter()
            turns = [turn for done in pool.map(lambda agent: [*agent], agents) for turn in done]
            seconds = time.perf_counter() - began
    firsts = [turn.first_token_seconds * 1e3 for turn in turns]
    later = median(turn.seconds - turn.first_token_seconds for turn in turns) / (traffic.reply - 1)
    return (
        f"{traffic.agents} agents, {len(turns) * traffic.reply / seconds:.0f} tokens/s, "
        f"first token in {median(firsts):.1f} ms (at worst {max(firsts):.1f}), "
        f"then {later * 1e3:.2f} ms each"
    )


def _agent(port: int, traffic: Traffic, vocab_size: int, seed: int) -> Iterator[Turn]:
    """Sends token IDs, as a router does. Each turn must find the turns before it in the cache."""
    rng = random.Random(seed)
    tokens, known = rng.choices(range(vocab_size), k=traffic.context), 0
    sampling = {"max_tokens": traffic.reply, "ignore_eos": True, "temperature": 0.7, "top_p": 0.9}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    for _ in range(1 + traffic.turns):
        body = {"token_ids": tokens, "sampling_params": sampling, **stream}
        began, times, events = time.perf_counter(), [], []
        with _call(port, "/inference/v1/generate", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - began)
                    events.append(json.loads(line[6:]))
        reply = [t for event in events for x in event.get("choices", ()) for t in x["token_ids"]]
        if len(reply) != traffic.reply:
            raise AssertionError(f"a reply has {len(reply)} tokens, and ends with {events[-1:]}")
        if (cached := events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]) != known:
            raise AssertionError(f"a turn found {cached} tokens in the cache, not {known}")
        yield Turn(times[0], times[-1])
        known = (len(tokens) + len(reply) - 1) // PAGE * PAGE
        tokens += reply + rng.choices(range(vocab_size), k=rng.randint(1, traffic.result))


def _check_grammar(port: int) -> None:
    pattern = "[0-9]{2}[A-Z]"
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    with _call(
        port, "/v1/chat/completions", body | {"structured_outputs": {"regex": pattern}}
    ) as response:
        text = json.load(response)["choices"][0]["message"]["content"]
    if not re.fullmatch(pattern, text):
        raise AssertionError(f"the reply {text!r} does not match {pattern}")


@contextmanager
def _call(port: int, path: str, body: Any = None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise AssertionError(f"{path} gave {response.status}: {response.read().decode()}")
        yield response


@contextmanager
def _worker(folder: Path, device: torch.device) -> Iterator[int]:
    """Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--device={device}", "--kernels=triton", "--host=127.0.0.1", f"--port={port}"]
    flags.append("--gpu-memory-utilization=0.5")  # Later cases need not wait for it to come free.
    with (log := folder / "log").open("w") as file:
        command = [sys.executable, "-m", "render_serve", "worker", str(folder), *flags]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"the worker did not start: {log.read_text()[-1500:]}")
            time.sleep(0.2)
        yield port
    finally:
        process.terminate()  # It then ends its engine's process.
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()


def _is_healthy(port: int) -> bool:
    with suppress(OSError, AssertionError), _call(port, "/health"):
        return True
    return False
