"""Measures the render service's start-up, growth, fairness, memory and use of two cores."""

import argparse
import contextlib
import io
import json
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.render_bench import report, servers
from benchmarks.render_bench.peers import GRANITE
from render_serve.bench.render import BenchOptions, compare, table_row
from render_serve.bench.render_client import RENDER_PATH, Connection
from render_serve.bench.render_workloads import Workloads

SERVE = [*servers.RENDER_SERVE, GRANITE, "--max-model-len", "none"]
_CACHED_BYTES_PER_PROMPT = 400_000  # Roughly, with its IDs.
_work = Workloads(GRANITE, seed=0)


def _prose(chars: int) -> str:
    return " ".join(_work.text(1000) for _ in range(chars // 1008))


def _question(text: str) -> bytes:
    return _work.body([{"role": "user", "content": text}])


def start_up() -> None:
    runs = []
    for _ in range(3):
        with servers.start(SERVE) as server:
            runs.append((server.ready_s, server.memory_mib()))
    seconds, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"ready in {seconds:.2f} s, with {memory:.0f} MiB")


def growth() -> None:
    def chat(messages: int) -> bytes:
        return _work.body(Workloads(GRANITE, time.time_ns(), messages=messages).history())

    shapes: dict[str, tuple[Callable[[int], bytes], int, int]] = {
        "characters of prose": (lambda n: _question(_prose(n)), 400_000, 4_000_000),
        "messages": (chat, 100, 5000),
        "letters in one word": (lambda n: _question("ab" * (n // 2)), 200_000, 2_000_000),
        "spaces": (lambda n: _question(" " * n + "x"), 100_000, 1_000_000),
    }
    for name, (make, *sizes) in shapes.items():
        with servers.start(SERVE) as server, Connection(server.url) as connection:
            before = server.memory_mib()
            for size in sizes:
                server.reset_peak()
                answers = [connection.send(RENDER_PATH, make(size + 2 * i)) for i in range(3)]
                tokens = len(json.loads(answers[0].body)["token_ids"])
                median = statistics.median(answer.seconds for answer in answers) * 1000
                peak = server.peak_mib() - before
                print(f"{size:>9} {name:<20}{tokens:>9} tokens{median:8.1f} ms{peak:6.0f} MiB more")


def fairness() -> None:
    def probe(connection: Connection, goes_on: Callable[[int], bool]) -> str:
        times: dict[str, list[float]] = {"/health": [], RENDER_PATH: []}
        while goes_on(len(times["/health"])):
            for path, taken in times.items():
                body = _work.short(1)[0].body if path == RENDER_PATH else b""
                taken.append(connection.send(path, body).seconds * 1000)
            time.sleep(0.001)
        return ", ".join(
            f"{label} median {statistics.median(taken):.1f} worst {max(taken):.1f} ms"
            for label, taken in zip(("health", "short chat"), times.values(), strict=True)
        )

    size = 10 << 20
    large = {
        "one 10 MB message": _question(_prose(size)),
        "10 MB in 15,000 messages": _work.body(Workloads(GRANITE, 1, messages=15_000).history()),
        "one 3 MB word": _question("ab" * 1_500_000),
    }
    roomy = [*SERVE, "--max-request-memory", "1GiB"]
    with servers.start(roomy) as server, Connection(server.url) as small:
        print(f"idle: {probe(small, lambda done: done < 200)}")
        for name, body in large.items():
            with Connection(server.url) as big, ThreadPoolExecutor(1) as pool:
                answer = pool.submit(big.send, RENDER_PATH, body)
                report = probe(small, lambda done, answer=answer: not (done and answer.done()))
                print(f"{name} ({answer.result().seconds:.2f} s): {report}")


def cache() -> None:
    mib = 64
    count = math.ceil(3 * (mib << 20) / _CACHED_BYTES_PER_PROMPT)
    grown = []
    for flags in (["--no-cache"], ["--cache-size", f"{mib}MiB"]):
        with servers.start([*SERVE, *flags]) as server, Connection(server.url) as connection:
            before = server.memory_mib()
            server.reset_peak()
            for _ in range(count):
                # Later turns are what fill the cache of known beginnings.
                for request in _work.next_turn(2):
                    connection.send(RENDER_PATH, request.body)
            grown.append(server.peak_mib() - before)
    print(f"after {count} conversations: {grown[0]:.0f} MiB more with no cache, ", end="")
    print(f"{grown[1]:.0f} MiB more with --cache-size {mib}MiB")


def processes() -> None:
    print("The client shares the two cores.\n" + table_row(None, 12))
    for count in (1, 2):
        with servers.start([*SERVE, "--api-server-count", count], cores=2) as server:
            time.sleep(3 * (count - 1))  # `/health` answers as soon as one process is up.
            options = BenchOptions(workload=("short", "cold"), requests=200, concurrency=8)
            for result in compare([server.url], options):
                print(table_row(result._replace(url=f"count {count}"), 12))


def main() -> None:
    parts: dict[str, Any] = {f.__name__: f for f in (start_up, growth, fairness, cache, processes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--publish", action="store_true", help=f"update {report.PAGE}")
    args = parser.parse_args()
    servers.pin_client()
    for name in args.only or parts:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            parts[name]()
        text = f"{output.getvalue()}({servers.hardware()})"
        print(f"\n{name}\n{text}", flush=True)
        if args.publish:
            report.replace_section(name, f"```text\n{text}\n```")


if __name__ == "__main__":
    main()
