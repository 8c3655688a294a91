"""What a step costs in a whole worker, with streaming clients and a model that does nothing.

    python benchmarks/worker_overhead.py

It runs the two processes of `render-serve worker` around the engine of `step_overhead.py`. The
engine steps as fast as it can, so the HTTP process sends several steps' tokens at once. The CPU
time of the engine's process includes its report of each step.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = (1, 64, 256)
CONTEXT = 1024
SECONDS = 2.0
WORKER = [sys.executable, "-c", f"from {Path(__file__).stem} import serve; serve()"]


def load_idle(plan):
    import torch
    from step_overhead import idle_engine

    from render_serve.engine_worker.service.engine_process import Loaded

    torch.set_num_threads(1)
    return Loaded(idle_engine(), "idle", {})


def serve():
    from render_serve.cli import worker

    values = worker.command.make_context("worker", sys.argv[1:]).params
    worker.run(values.pop("model"), values, load_idle)


async def stream(port, first_token):
    prompt = [first_token, *range(1, CONTEXT)]
    fields = {"max_tokens": 100_000, "ignore_eos": True, "skip_special_tokens": False}
    body = json.dumps({"prompt": prompt, "stream": True, "top_p": 0.9} | fields)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
    try:
        writer.write((head + body).encode())
        assert b" 200 " in (status := await reader.readline()), status
        while await reader.read(1 << 20):
            await asyncio.sleep(0.1)  # The clients must not take a core from the worker.
    finally:
        writer.close()


async def measure(port, processes, batch):
    """Steps a second, and each process's CPU seconds for a step."""
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:

        async def until_running(count):
            while (await client.get("/load")).json()["running"] != count:
                for task in filter(asyncio.Task.done, clients if count else ()):
                    task.result()
                await asyncio.sleep(0.05)

        async def reading():
            text = (await client.get("/metrics")).text
            tokens = float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", text, re.M)[1])
            return tokens / batch, time.monotonic(), *(sum(x.cpu_times()[:2]) for x in processes)

        clients = [asyncio.create_task(stream(port, index)) for index in range(batch)]
        await until_running(batch)
        before = await reading()
        await asyncio.sleep(SECONDS)
        steps, seconds, *cpu = (b - a for a, b in zip(before, await reading(), strict=True))
        assert (await client.get("/load")).json()["running"] == batch
        for task in clients:
            task.cancel()
        await until_running(0)
    return steps / seconds, *(spent / steps for spent in cpu)


def start(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [TOKENIZER, f"--port={port}", "--max-model-len=131072", "--log-level=warning"]
    worker = subprocess.Popen([*command, *flags], cwd=Path(__file__).parent)
    while worker.poll() is None:
        try:
            httpx.get(f"http://127.0.0.1:{port}/health")
            return worker, port
        except httpx.TransportError:
            time.sleep(0.2)
    sys.exit("the worker did not start")


def main():
    worker, port = start(WORKER)
    try:
        http = psutil.Process(worker.pid)
        print("| Batch | Steps a second | The engine's CPU for a step | The HTTP process's |")
        print("|---|---|---|---|")
        for batch in BATCHES:
            rate, *cpu = asyncio.run(measure(port, [*http.children(), http], batch))
            print(f"| {batch} | {rate:.0f} | {' | '.join(f'{x * 1e3:.2f} ms' for x in cpu)} |")
    finally:
        worker.kill()


if __name__ == "__main__":
    main()
