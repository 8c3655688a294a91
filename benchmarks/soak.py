"""Runs `up` under mixed load and looks for memory growth, lost requests and leaked blocks.

python benchmarks/soak.py [--model MODEL] [--minutes 10]

It exits with 1 if it finds any. A run too short to fill the caches may fail on memory.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CHAT = "/v1/chat/completions"
HAS_TEXT = re.compile(r'"content":"[^"]|"finish_reason":"')
# A process may grow this much in the second half: a record batch adds about 1% to a worker.
FLAT = 0.03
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


async def client_loop(client, seed, deadline, served, lost):
    rng = random.Random(seed)
    while time.monotonic() < deadline:
        kind, path, body, status = next_request(rng)
        if fault := await send(client, kind, path, body, status):
            lost[f"{kind}: {fault}"] += 1
        else:
            served[kind] += 1


async def send(client, kind, path, body, status):
    """What went wrong, if anything."""
    try:
        async with client.stream("POST", path, json=body) as reply:
            if reply.status_code != status:
                return f"{reply.status_code} {(await reply.aread()).decode()[:200]}"
            if kind == "abandoned":
                await anext(line async for line in reply.aiter_lines() if HAS_TEXT.search(line))
            elif not is_whole(path, reply, (await reply.aread()).decode()):
                return "cut short"
    except (httpx.HTTPError, StopAsyncIteration) as error:
        return repr(error)
    return None


def is_whole(path, reply, content):
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return bool(json.loads(content))
    last = content.strip().rpartition("\n\n")[2]
    if path == "/v1/responses":
        return last.startswith(("event: response.completed", "event: response.incomplete"))
    return ENDINGS[path] in last and '{"error":' not in content


def resident_mib(servers):
    return [server.memory_info().rss / (1 << 20) for server in servers]


async def run_load(client, servers, minutes, clients):
    """Counts of served and lost requests, and each server's memory at each tenth of the run."""
    served, lost, started = Counter(), Counter(), time.monotonic()
    deadline = started + 60 * minutes
    load = asyncio.gather(*(client_loop(client, i, deadline, served, lost) for i in range(clients)))
    samples = []
    print("minute  requests  resident MiB (router, then workers)")
    for tenth in range(1, 11):
        await asyncio.sleep(started + 6 * minutes * tenth - time.monotonic())
        samples.append(resident_mib(servers))
        memory = "  ".join(f"{size:6.1f}" for size in samples[-1])
        print(f"{minutes * tenth / 10:6.1f}  {served.total():8}  {memory}", flush=True)
    await load
    return served, lost, samples


async def leftovers(client):
    """What an idle fleet still holds, and what the router had to repair. All should be 0."""
    workers = (await client.get("/workers")).json()["workers"]
    found = Counter({"booked in the router": sum(w["load"]["requests"] for w in workers)})
    for url in (worker["url"] for worker in workers):
        load = (await client.get(url + "/load")).json()
        blocks = (await client.get(url + "/server_info")).json()["engine"]["num_blocks"]
        found["held blocks"] += round(load["kv_usage"] * blocks)
        found["open sequences"] += load["running"] + load["waiting"]
    metrics = (await client.get("/metrics")).text
    for name in ("retries", "failovers", "mismatches"):
        counts = re.findall(rf"^render_serve_router_{name}_total\S* (\S+)$", metrics, re.MULTILINE)
        found[name] = round(sum(map(float, counts)))
    return found


async def soak(url, servers, minutes, clients):
    async with httpx.AsyncClient(base_url=url, timeout=120) as client:
        served, lost, samples = await run_load(client, servers, minutes, clients)
        await asyncio.sleep(3)  # The last aborts are still on their way.
        left = await leftovers(client)
    growth = [end / middle - 1 for middle, end in zip(samples[4], samples[-1], strict=True)]
    print(f"served: {served.total()} {dict(served)}\nlost: {lost.total()} {dict(lost)}")
    print(f"afterwards: {dict(left)}")
    print("growth in the second half:", "  ".join(f"{share:+.1%}" for share in growth))
    return not lost and not left.total() and max(growth) <= FLAT


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=12)
    args = parser.parse_args()
    flags = "--workers 2 --port 0 --max-model-len 2048 --log-level warning"
    # Small caches fill in the first minutes, so that later growth can only be a leak.
    flags += " --kv-cache-memory-bytes 64m --cache-size 1m"
    command = [sys.executable, "-m", "render_serve", "up", args.model, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            ready = next((line for line in up.stdout if line.startswith("Ready at")), None)
            if ready is None:
                sys.exit("render-serve up did not start")
            children = sorted(psutil.Process(up.pid).children(), key=lambda p: p.create_time())
            servers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
            url = ready.split()[2].rstrip(",")
            clean = asyncio.run(soak(url, servers, args.minutes, args.clients))
        except psutil.NoSuchProcess:
            sys.exit("FAILED: a server died")
        finally:
            up.terminate()
    print("passed" if clean else "FAILED")
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
