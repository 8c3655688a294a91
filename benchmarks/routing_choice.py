"""The CPU that choosing a worker takes, beside that of rendering the same prompt."""

import argparse
import itertools
import json
import statistics
import time

from render_serve import Renderer
from render_serve.backends.profile import Grade, Profile
from render_serve.bench.render_workloads import Request, Workloads
from render_serve.fingerprint.blocks import block_hashes
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.router.kv.events import HOST, RECURRENT, Event, Offloaded, Removed, Sparse, Stored
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions, Target
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import needs_of

WORKERS, BLOCK, ROUNDS = 64, 16, 20


def _workers(index: KvIndex, count: int, digest: str, following: bool) -> list[Worker]:
    workers = [Worker(Target(f"http://worker-{n}"), index.add()) for n in range(count)]
    for worker in workers:
        profile = Profile(ours=True, grade=Grade.MATCHED, digests=(digest,))
        worker.known, worker.state = Inspected(None, profile), State.UP
        worker.cache.following = following
    return workers


def _layouts(names: range) -> dict[str, list[Event]]:
    """What follows the event that stores these blocks. The window has 1,024 tokens."""
    return {
        "full attention": [],
        "and a window": [Sparse(names[-64:], 1, BLOCK, 1024, False)],
        "and a state": [Sparse(names[-1:], 1, BLOCK, RECURRENT, False)],
        "all offloaded": [Offloaded(names, 0, HOST, True), Removed(names[::-1])],
    }


async def choice(args: argparse.Namespace) -> None:
    """Gate, hash, score, book and release, when each of 64 workers holds part of the prompt."""
    for layout in _layouts(range(0)):
        await _choice(Renderer.from_pretrained(args.model), layout)


async def _choice(renderer: Renderer, layout: str) -> None:
    options, digest = RouterOptions(), renderer.fingerprint.digest
    index = KvIndex(options.max_index_blocks, options.prediction_ttl, time.monotonic)
    workers = _workers(index, WORKERS, digest, following=True)
    dispatcher = Dispatcher(workers, index, options)
    renders, choices, lengths = [], [], []
    for number, request in enumerate(Workloads("m", 0, messages=160).cold(ROUNDS)):
        body, start = json.loads(request.body), time.process_time()
        ids = renderer.render(body).ids
        renders.append(time.process_time() - start)
        for n, worker in enumerate(workers, 1):
            blocks = (len(ids) - 1) // BLOCK * n // WORKERS
            handles = range(number << 20, (number << 20) + blocks)
            stored = Stored(handles, None, ids[: blocks * BLOCK], BLOCK)
            index.apply(worker.cache, [stored, *_layouts(handles)[layout]])
        sequence = TokenRequest(request_id="r", token_ids=ids, sampling=SamplingParams())
        start = time.process_time()
        lease = await dispatcher.acquire(sequence, needs_of(sequence, digest))
        lease.first_output()
        dispatcher.release(lease)
        choices.append(time.process_time() - start)
        assert lease.worker is workers[-1]
        lengths.append(len(ids))
    chosen, rendered = statistics.median(choices) * 1e3, statistics.median(renders) * 1e3
    print(
        f"{layout}, {statistics.median(lengths):.0f} tokens, {index.blocks} blocks in the index: "
        f"choice {chosen:.2f} ms of CPU, cold render {rendered:.2f} ms"
    )


async def turns(args: argparse.Namespace) -> None:
    """The same, in microseconds, for prompts as they are rendered and routed one after another."""
    renderer = Renderer.from_pretrained(args.model)
    for seed, (following, count) in enumerate(itertools.product((True, False), (1, 8, 64))):
        row, makers = [], Workloads("m", seed).by_name()
        for name, number in {"short": 400, "cold": 20, "next": 40}.items():
            requests = makers[name](number)
            row.append(f"{name} {await _route(renderer, requests, count, following) * 1e6:.0f}")
        print(f"{count} workers, {'events' if following else 'predicted'}: {', '.join(row)}")


async def _route(renderer: Renderer, requests: list[Request], count: int, following: bool) -> float:
    """Two seconds pass between requests, so events take the place of predictions."""
    options, digest, now, times = RouterOptions(), renderer.fingerprint.digest, 0.0, []
    index = KvIndex(options.max_index_blocks, options.prediction_ttl, lambda: now)
    workers = _workers(index, count, digest, following)
    dispatcher = Dispatcher(workers, index, options)
    for request in requests:
        rendered, now = renderer.render(json.loads(request.body)), now + 2
        ids, segments = rendered.ids, rendered.segments
        sequence = TokenRequest(
            request_id="r", token_ids=ids, segments=segments, sampling=SamplingParams()
        )
        start = time.perf_counter()
        lease = await dispatcher.acquire(sequence, needs_of(sequence, digest))
        lease.first_output()
        dispatcher.release(lease)
        times += [time.perf_counter() - start] * request.timed
        if following:
            handles = block_hashes(ids, BLOCK, 1)
            event = Stored(handles, None, ids[: len(handles) * BLOCK], BLOCK)
            index.apply(lease.worker.cache, [event])
        for worker in workers:  # As their monitors do.
            index.expire(worker.cache)
    return statistics.median(times)
