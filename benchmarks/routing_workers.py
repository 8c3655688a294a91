"""Time to first token with real workers on this machine, for each routing policy.

python -m benchmarks.routing_workers
"""

import argparse
import asyncio
import contextlib
import json
import random
import time

import httpx
import numpy as np

from render_serve.bench.render_workloads import Workloads
from tests.support.data import SMOL
from tests.support.processes import Server, wait_until


async def converse(url: str, policy: str, args: argparse.Namespace, floor: asyncio.Lock) -> None:
    """Policies take the `floor` in turn, so that a busy machine slows them alike."""
    texts, rng, waits, usages = Workloads("m", 0), random.Random(0), [], []
    openings = [texts.text(args.chars) for _ in range(args.conversations)]
    histories = [[{"role": "system", "content": opening}] for opening in openings]

    async def turn(client: httpx.AsyncClient, messages: list) -> None:
        messages.append({"role": "user", "content": texts.text(120)})
        body = {
            "messages": messages,
            "max_tokens": 4,
            "cache_salt": policy,  # Each policy starts with cold caches.
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        start, first = time.perf_counter(), None
        async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    if any(
                        c["delta"].get("content") or c["finish_reason"] for c in chunk["choices"]
                    ):
                        first = first or time.perf_counter()
        waits.append(first - start)
        usages.append(chunk["usage"])
        messages.append({"role": "assistant", "content": texts.text(120)})

    async def user(client: httpx.AsyncClient, queue: list) -> None:
        while queue:
            await turn(client, queue.pop())

    async with httpx.AsyncClient(base_url=url, timeout=600) as client:
        for _ in range(args.turns):
            queue = rng.sample(histories, len(histories))
            async with floor:
                await asyncio.gather(*(user(client, queue) for _ in range(args.workers + 1)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    hit_rate = cached / sum(usage["prompt_tokens"] for usage in usages)
    mean, p90 = np.mean(waits), np.percentile(waits, 90)
    print(f"{policy}: mean {mean:.2f} s, p90 {p90:.2f} s, hits {hit_rate:.0%}")


async def compare(urls: dict[str, str], args: argparse.Namespace) -> None:
    floor = asyncio.Lock()
    await asyncio.gather(*(converse(url, policy, args, floor) for policy, url in urls.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--chars", type=int, default=2000, help="of each one's system prompt")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        flags = "--threads=1", "--kv-cache-memory-bytes=1GiB"
        workers = [Server("worker", args.model, *flags) for _ in range(args.workers)]
        for worker in workers:
            stack.callback(worker.stop)
        listed = [f"--worker={worker.wait('/ready').url}" for worker in workers]
        urls = {}
        for policy in ("kv", "round-robin"):
            router = stack.enter_context(
                Server("router", args.model, f"--policy={policy}", *listed)
            )
            urls[policy] = url = router.url
            wait_until(
                lambda url=url: httpx.get(url + "/workers").text.count('"up"') == len(listed)
            )
        asyncio.run(compare(urls, args))


if __name__ == "__main__":
    main()
