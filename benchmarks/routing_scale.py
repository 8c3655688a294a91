"""The router's own costs, in front of workers that answer at once.

python -m benchmarks.routing_scale choice turns events clients latency streams memory [--smg PATH]
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import aiohttp
import httpx
import psutil
import uvloop

from benchmarks.routing_choice import choice, turns
from benchmarks.routing_events import events
from benchmarks.routing_fakes import TOKENS, instant_workers
from render_serve.backends.client import Transport
from render_serve.bench.render_workloads import Workloads
from tests.support.data import GRANITE
from tests.support.processes import Server, free_port

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}


def streamed(body: bytes) -> bytes:
    return json.dumps(json.loads(body) | {"stream": True, "max_tokens": TOKENS}).encode()


async def post(session: aiohttp.ClientSession, url: str, body: bytes) -> None:
    async with session.post(url + CHAT, data=body, headers=JSON) as response:
        data = await response.read()
    if response.status != 200 or not data.endswith(b"[DONE]\n\n") or b'"error"' in data:
        raise RuntimeError(f"{url} answered {response.status}: {data[-300:]!r}")


def cpu_s(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def rss_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


@contextlib.contextmanager
def router(model: str, workers: Sequence[str], *flags: str) -> Iterator[Server]:
    listed = [f"--worker={url}" for url in workers]
    with Server("router", model, "--served-model-name=m", *listed, *flags) as server:
        yield server.wait("/ready")


async def clients(args: argparse.Namespace) -> None:
    """CPU for one streamed request, with 32 in flight."""
    body, transport = streamed(Workloads("m", 0).short(1)[0].body), Transport(None, 60)
    with instant_workers(args.model, 1) as (url,):
        limits = httpx.Limits(max_keepalive_connections=32)
        async with transport, httpx.AsyncClient(limits=limits) as client:
            senders = {
                "httpx": lambda: client.post(url + CHAT, content=body),
                "aiohttp": lambda: transport.fetch(url + CHAT, body),
            }
            for name, send in senders.items():
                start = time.process_time()
                for _ in range(30):
                    await asyncio.gather(*(send() for _ in range(32)))
                print(f"{name}: {(time.process_time() - start) / 960 * 1e3:.2f} ms of CPU")


async def latency(args: argparse.Namespace) -> None:
    """One request at a time, in turn to a worker directly and through each router."""
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(instant_workers(args.model, 4))
        ours = stack.enter_context(router(args.model, workers))
        urls, pids = {"direct": workers[0], "ours": ours.url}, {"ours": ours.process.pid}
        session = aiohttp.ClientSession()
        if args.smg:
            urls["smg"], pids["smg"] = await _smg(args.smg, workers, stack, session)
        async with session:
            makers = Workloads("m", 0).by_name()
            for name, count in {"short": 500, "cold": 60, "next": 60}.items():
                times, requests = defaultdict(list), makers[name](count)
                cpu = {target: cpu_s(pid) for target, pid in pids.items()}
                for request in requests:
                    body = streamed(request.body)
                    for target, url in urls.items():
                        start = time.perf_counter()
                        await post(session, url, body)
                        times[target] += [time.perf_counter() - start] * request.timed
                direct = statistics.median(times.pop("direct"))
                print(f"{name}: direct {direct * 1e3:.2f} ms")
                for target, pid in pids.items():
                    added = (statistics.median(times[target]) - direct) * 1e3
                    each = (cpu_s(pid) - cpu[target]) / len(requests) * 1e3
                    print(f"  {target} adds {added:.2f} ms, and uses {each:.2f} ms of CPU")


async def _smg(
    path: str, workers: Sequence[str], stack: contextlib.ExitStack, session: aiohttp.ClientSession
) -> tuple[str, int]:
    port = free_port()
    flags = (
        f"launch --policy cache_aware --host 127.0.0.1 --port {port} --log-level error "
        f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} --backend vllm "
        "--disable-tokenizer-autoload --worker-startup-check-interval 1 --worker-urls"
    )
    process = stack.enter_context(
        subprocess.Popen([path, *flags.split(), *workers], stdout=subprocess.DEVNULL)
    )
    stack.callback(process.kill)
    url, body = f"http://127.0.0.1:{port}", streamed(Workloads("m", 1).short(1)[0].body)
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(aiohttp.ClientError, RuntimeError):
                await post(session, url, body)
                return url, process.pid
            await asyncio.sleep(0.2)


async def streams(args: argparse.Namespace) -> None:
    """Holds many streams open at once, half way through, and then finishes them all."""
    bodies = [streamed(request.body) for request in Workloads("m", 0).short(args.streams)]
    with instant_workers(args.model, 4) as workers, router(args.model, workers) as server:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            for url in workers:
                await session.post(url + "/hold", json={"streams": args.streams})
            before = rss_mib(server.process.pid)
            tasks = [asyncio.create_task(post(session, server.url, body)) for body in bodies]
            held = 0
            while held < args.streams and not any(task.done() for task in tasks):
                await asyncio.sleep(0.2)
                rows = (await (await session.get(server.url + "/workers")).json())["workers"]
                held = sum(r["load"]["requests"] for r in rows if not r["load"]["prefill_tokens"])
            grown = rss_mib(server.process.pid) - before
            for url in workers:
                await session.post(url + "/release", json={})
            await asyncio.gather(*tasks)
            print(f"{held} streams were open at once, in {grown:.0f} MiB more; all finished")


async def memory(args: argparse.Namespace) -> None:
    """Every prompt is new. The caches are set small, so that they fill early."""
    flags = "--cache-size=8MiB", "--max-index-blocks=200000", f"--encoder={args.encoder}"
    texts, tenth = Workloads("m", 0), args.requests // 10
    with instant_workers(args.model, 8) as workers, router(args.model, workers, *flags) as server:
        async with aiohttp.ClientSession() as session:

            async def send(requests: Iterator) -> None:
                for request in requests:
                    await post(session, server.url, streamed(request.body))

            for part in range(1, 11):
                requests, cpu = iter(texts.short(tenth)), cpu_s(server.process.pid)
                await asyncio.gather(*(send(requests) for _ in range(32)))
                each = (cpu_s(server.process.pid) - cpu) / tenth * 1e3
                size = rss_mib(server.process.pid)
                print(
                    f"{part * tenth} requests: {size:.1f} MiB, {each:.2f} ms of CPU each",
                    flush=True,
                )


def main() -> None:
    known = choice, turns, events, clients, latency, streams, memory
    parts = {part.__name__: part for part in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--smg", help="the smg program, to compare latency with")
    parser.add_argument("--batches", type=int, default=20, help="a second, from each worker")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument(
        "--encoder", default="auto", help="'tokenizers' leaves fastokens' words out of `memory`"
    )
    args = parser.parse_args()
    for name in args.parts:
        print(f"# {name}: {parts[name].__doc__}", flush=True)
        uvloop.run(parts[name](args))


if __name__ == "__main__":
    main()
