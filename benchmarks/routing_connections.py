"""New connections to a router that is busy with streams: how long they wait, and SIGTERM.

python -m benchmarks.routing_connections [--rate TOKENS_PER_S] [--tls]

It exits with 1 if a connection waits too long for `/health`, or gets no answer after SIGTERM.
"""

import argparse
import asyncio
import contextlib
import json
import ssl
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.routing_fakes import Paced, instant_workers
from benchmarks.routing_scale import CHAT, cpu_s
from tests.support.certificates import self_signed
from tests.support.data import GRANITE, ROOT
from tests.support.processes import Server, wait_until

GOAL_S = 0.5
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"


class Client(asyncio.Protocol):
    """Sends one request, notes when 200 comes back, and drops the rest of the reply."""

    def __init__(self, request: bytes) -> None:
        self._request = request
        self._started = time.perf_counter()
        self.waited_s: asyncio.Future[float] = asyncio.Future()  # Infinite without a 200.
        self.heard_at = self._started
        self.lost = False
        self.silent_s = 0.0  # Its longest silence.

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        self.silent_s, self.heard_at = max(self.silent_s, now - self.heard_at), now
        if not self.waited_s.done():
            good = data.startswith(b"HTTP/1.1 200")
            self.waited_s.set_result(now - self._started if good else float("inf"))

    def connection_lost(self, error: Exception | None) -> None:
        self.lost = True
        self.data_received(b"")


def chat(number: int) -> bytes:
    messages = [{"role": "user", "content": f"Question {number}"}]
    body = json.dumps({"messages": messages, "stream": True, "max_tokens": 100_000})
    return f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def measure(args: argparse.Namespace, router: Server, tls: ssl.SSLContext | None) -> bool:
    async def connect(request: bytes) -> Client:
        client, loop = Client(request), asyncio.get_running_loop()
        await loop.create_connection(lambda: client, "127.0.0.1", router.port, ssl=tls)
        return client

    async def waits(clients: list[Client]) -> list[float]:
        return await asyncio.gather(*(client.waited_s for client in clients))

    streams = await asyncio.gather(*(connect(chat(n)) for n in range(args.streams)))
    if max(await waits(streams)) == float("inf"):
        raise RuntimeError(f"a stream was refused:\n{router.log()}")
    await asyncio.sleep(2)
    started, cpu = time.perf_counter(), cpu_s(router.process.pid)
    slowest = []
    for stream in streams:
        stream.silent_s = 0.0
    for _ in range(args.rounds):
        clients = await asyncio.gather(*(connect(HEALTH) for _ in range(args.connections)))
        slowest.append(max(await waits(clients)))
        await asyncio.sleep(0.5)
    busy = (cpu_s(router.process.pid) - cpu) / (time.perf_counter() - started)
    flowing = sum(stream.heard_at > started and not stream.lost for stream in streams)
    silent_s = max(max(s.silent_s, time.perf_counter() - s.heard_at) for s in streams)
    print(f"{flowing} of {args.streams} streams flowed, and none was silent over {silent_s:.2f} s")
    print(f"the router used {busy:.0%} of a core")
    print(
        f"the slowest of {args.connections} new connections got /health in "
        f"{statistics.median(slowest):.2f} s (median round) and {max(slowest):.2f} s (worst round)"
    )

    clients = await asyncio.gather(*(connect(HEALTH) for _ in range(args.connections)))
    router.process.terminate()
    answered = sum(wait < float("inf") for wait in await waits(clients))
    print(f"{answered} of {args.connections} connections made just before SIGTERM were answered")
    return max(slowest) <= GOAL_S and flowing == args.streams and answered == args.connections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--streams", type=int, default=400)
    parser.add_argument("--rate", type=float, default=50, help="tokens a second in each stream")
    parser.add_argument("--connections", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=120, help="seconds before it gives up")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--checkout", default=ROOT, help="run the router from this source tree")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(
            instant_workers(args.model, 4, partial(Paced, rate=args.rate))
        )
        flags, tls = [f"--worker={url}" for url in workers], None
        if args.tls:
            cert, key = self_signed(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            flags += [f"--ssl-certfile={cert}", f"--ssl-keyfile={key}"]
            tls = ssl.create_default_context(cafile=cert)
        router = Server("router", args.model, "--served-model-name=m", *flags, cwd=args.checkout)
        stack.callback(router.stop)
        wait_until(lambda: "is ready" in router.log() and router.log().count("is up") == 4)
        met = uvloop.run(asyncio.wait_for(measure(args, router, tls), args.timeout))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
