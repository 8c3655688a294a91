"""Times render servers side by side on the same requests, and compares their IDs."""

import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from render_serve.bench.render_client import RENDER_PATH, Answer, Connection
from render_serve.bench.render_workloads import Request, Workloads
from render_serve.protocol.errors import SetupError
from render_serve.protocol.flags import option, positive_int

_WARM_UP = 3
_SHORT_FACTOR = 5
_Workload = Literal["short", "cold", "opening", "next", "agent", "messages", "responses"]


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    workload: tuple[_Workload, ...] = option(
        (),
        "short: a 130-token chat. cold: 40k unseen tokens. next: their next turn. opening: a new "
        "question under a known system prompt and tools. agent, messages, responses: an agent's "
        "next step in each API. Default: all.",
    )
    requests: int = option(
        100,
        "Timed requests for a long workload; short gets five times as many.",
        parse=positive_int,
    )
    concurrency: int = option(4, "Connections when measuring throughput.", parse=positive_int)
    messages: int = option(200, "Messages in a long conversation.", parse=positive_int)
    tool_calls: bool = option(False, "Put tool calls and their results in the conversations.")
    model: str | None = option(None, "The model's name. By default the first server is asked.")
    api_key: str | None = option(None, "Send this key to every server.")
    seed: int | None = option(
        None, "Fix the requests. A server that has seen this seed may have them cached."
    )


class Result(NamedTuple):
    workload: str
    url: str
    tokens: int  # The median length of this server's IDs.
    median_ms: float
    p99_ms: float
    requests_per_s: float
    same_ids: int  # Requests on which the IDs equal the first server's.
    requests: int
    as_chat: bool = False  # The server lacks the workload's route, and got the same as a chat.


def compare(urls: Sequence[str], options: BenchOptions) -> Iterator[Result]:
    seed = random.randrange(1 << 32) if options.seed is None else options.seed
    model = options.model or _served_model(urls[0], options.api_key)
    workloads = Workloads(model, seed, options.tool_calls, options.messages).by_name()
    for name in options.workload or workloads:
        make = workloads[name]
        count = options.requests * (_SHORT_FACTOR if name == "short" else 1)
        warm_up = [request._replace(timed=False) for request in make(_WARM_UP)]
        lacking = {url for url in urls if _lacks_route(url, warm_up[0], options.api_key)}
        samples = _interleave(urls, warm_up + make(count), options.api_key, lacking)
        rates = _throughput(urls, make, count, options, lacking)
        for url, taken, rate in zip(urls, samples, rates, strict=True):
            times = sorted(sample.seconds * 1000 for sample in taken)
            yield Result(
                name,
                url,
                statistics.median_low(sample.tokens for sample in taken),
                statistics.median(times),
                times[math.ceil(0.99 * count) - 1],
                rate,
                sum(sample.same_ids for sample in taken),
                count,
                url in lacking,
            )


def _lacks_route(url: str, request: Request, api_key: str | None) -> bool:
    if request.as_chat is None:
        return False
    with Connection(url, api_key) as connection:
        return connection.send(request.path, request.body, may_lack=True).status == 404


def _send(connection: Connection, request: Request, lacking: Collection[str]) -> Answer:
    if request.as_chat is not None and connection.url in lacking:
        return connection.send(RENDER_PATH, request.as_chat)
    return connection.send(request.path, request.body)


def _served_model(url: str, api_key: str | None) -> str:
    with Connection(url, api_key) as connection:
        body = connection.send("/v1/models").body
    try:
        return str(orjson.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{url} lists no model: name one with --model") from error


class _Sample(NamedTuple):
    seconds: float
    tokens: int
    same_ids: bool


def _interleave(
    urls: Sequence[str], requests: list[Request], api_key: str | None, lacking: Collection[str] = ()
) -> list[list[_Sample]]:
    """One request at a time, to the servers in a new order for each.

    A rotation would not do: a server would always follow the same one, and pay for whatever that
    one leaves in the processor's caches. A health check waits for what it does after its reply.
    """
    rng = random.Random(0)
    samples: list[list[_Sample]] = [[] for _ in urls]
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(url, api_key)) for url in urls]
        for request in requests:
            order = rng.sample(range(len(urls)), len(urls))
            answers = {}
            for at in order:
                answers[at] = _send(connections[at], request, lacking)
                connections[at].send("/health", may_lack=True)
            if request.timed:
                ids = [_token_ids(url, answers[at].body) for at, url in enumerate(urls)]
                for at, answer in answers.items():
                    samples[at].append(_Sample(answer.seconds, len(ids[at]), ids[at] == ids[0]))
    return samples


def _token_ids(url: str, body: bytes) -> list[int]:
    try:
        return list(orjson.loads(body)["token_ids"])
    except (ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{url} answered without token_ids") from error


def _throughput(
    urls: Sequence[str],
    make: Callable[[int], list[Request]],
    count: int,
    options: BenchOptions,
    lacking: Collection[str],
) -> list[float]:
    """One server at a time. Each connection has its own conversations."""
    each = math.ceil(count / options.concurrency)
    shares = [make(each) for _ in range(options.concurrency)]

    def send(connection: Connection, share: list[Request], timed: bool = True) -> None:
        for request in share:
            if request.timed == timed:
                _send(connection, request, lacking)

    rates = []
    for url in urls:
        with ExitStack() as stack, ThreadPoolExecutor(len(shares)) as pool:
            connections = [stack.enter_context(Connection(url, options.api_key)) for _ in shares]
            list(pool.map(send, connections, shares, [False] * len(shares)))
            started = time.perf_counter()
            list(pool.map(send, connections, shares))
            rates.append(each * len(shares) / (time.perf_counter() - started))
    return rates


def table_row(result: Result | None, width: int) -> str:
    """A line of the report, or its heading."""
    cells = ("workload", "server", "tokens", "median ms", "p99 ms", "req/s", "same IDs")
    if result is not None:
        cells = (
            result.workload,
            result.url,
            str(result.tokens),
            f"{result.median_ms:.2f}",
            f"{result.p99_ms:.2f}",
            f"{result.requests_per_s:.0f}",
            f"{result.same_ids}/{result.requests}",
        )
    row = f"{cells[0]:<10}{cells[1]:<{width}}" + "".join(f"{cell:>11}" for cell in cells[2:])
    return f"{row}  (sent as chat)" if result and result.as_chat else row
