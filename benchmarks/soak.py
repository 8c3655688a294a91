"""Runs `render-serve up` under mixed load and reports memory, lost requests and leaked blocks.

python benchmarks/soak.py [--model MODEL] [--minutes 10]
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

WORDS = (Path(__file__).parents[1] / "README.md").read_text().split()
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CHAT = "/v1/chat/completions"
# What a whole stream ends with, on each route.
ENDINGS = {
    CHAT: "[DONE]",
    "/v1/completions": "[DONE]",
    "/v1/messages": "message_stop",
}


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def next_request(rng):
    """A kind, a path, a body and the status that it should get."""
    system = text(random.Random(rng.randrange(8)), 60)
    user = {"role": "user", "content": text(rng, rng.randint(3, 40))}
    limit = {"max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.5}
    chat = {"messages": [{"role": "system", "content": system}, user], **limit}
    constrained = {"type": "json_schema", "json_schema": {"name": "ok", "schema": SCHEMA}}
    long = {"messages": [{"role": "user", "content": text(rng, 1000)}]}
    responses = {"input": user["content"], "max_output_tokens": 16, "stream": limit["stream"]}
    return rng.choice(
        [
            ("chat", CHAT, chat, 200),
            ("n and stop", CHAT, chat | {"n": 3, "stop": ["e "], "logprobs": True}, 200),
            ("schema", CHAT, chat | {"response_format": constrained}, 200),
            ("abandoned", CHAT, chat | {"stream": True, "max_tokens": 500}, 200),
            ("completion", "/v1/completions", {"prompt": user["content"], **limit}, 200),
            ("messages", "/v1/messages", {"system": system, "messages": [user], **limit}, 200),
            ("responses", "/v1/responses", responses, 200),
            ("render", CHAT + "/render", long, 200),
            ("bad", CHAT, chat | {"temperature": "hot"}, 400),
        ]
    )


async def client_loop(client, seed, deadline, done, lost):
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        kind, path, body, status = next_request(rng)
        try:
            async with client.stream("POST", path, json=body) as reply:
                if kind == "abandoned":
                    good = reply.status_code == status
                else:
                    content = (await reply.aread()).decode()
                    good = reply.status_code == status and is_whole(path, reply, content)
        except httpx.HTTPError:
            good = False
        (done if good else lost)[kind] += 1


def is_whole(path, reply, content):
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return bool(json.loads(content))
    last = content.strip().rpartition("\n\n")[2]
    if path == "/v1/responses":
        return last.startswith(("event: response.completed", "event: response.incomplete"))
    return ENDINGS[path] in last and '{"error":' not in content


async def soak(url, servers, minutes, clients):
    done, lost, started = Counter(), Counter(), time.monotonic()
    async with httpx.AsyncClient(base_url=url, timeout=120) as client:
        deadline = started + 60 * minutes
        load = asyncio.gather(
            *(client_loop(client, i, deadline, done, lost) for i in range(clients))
        )
        print("minute  requests  resident MiB (router, then workers)")
        while not load.done():
            await asyncio.wait([load], timeout=6 * minutes)
            memory = "  ".join(f"{p.memory_info().rss / (1 << 20):6.1f}" for p in servers)
            print(
                f"{(time.monotonic() - started) / 60:6.1f}  {done.total():8}  {memory}", flush=True
            )
        await load
        await asyncio.sleep(3)
        workers = (await client.get("/workers")).json()["workers"]
        loads = [(await client.get(worker["url"] + "/load")).json() for worker in workers]
    held = sum(load["kv_usage"] + load["running"] + load["waiting"] for load in loads)
    booked = sum(worker["load"]["requests"] for worker in workers)
    print(f"served: {dict(done)}\nlost: {dict(lost)}")
    print(f"left in the workers: {held}; left booked in the router: {booked}")
    return not (lost or held or booked)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=12)
    args = parser.parse_args()
    # Small caches fill in the first minutes, so that later growth can only be a leak.
    flags = "--workers 2 --port 0 --kv-cache-memory-bytes 128m --cache-size 2m --log-level warning"
    command = [sys.executable, "-m", "render_serve", "up", args.model, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            url = next(line.split()[2].rstrip(",") for line in up.stdout if "Ready at" in line)
            children = sorted(psutil.Process(up.pid).children(), key=lambda p: p.create_time())
            servers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
            clean = asyncio.run(soak(url, servers, args.minutes, args.clients))
        finally:
            up.terminate()
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
