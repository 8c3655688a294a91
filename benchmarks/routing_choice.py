"""The CPU that choosing a worker takes, beside that of rendering the same prompt."""

import argparse
import json
import statistics
import time

from render_serve import Renderer
from render_serve.backends.profile import Grade, Profile
from render_serve.bench.render_workloads import Workloads
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.router.kv.events import Stored
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions, Target
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import needs_of

WORKERS, BLOCK, ROUNDS = 64, 16, 20


async def choice(args: argparse.Namespace) -> None:
    """Gate, hash, score, book and release, when each of 64 workers holds part of the prompt."""
    renderer, options = Renderer.from_pretrained(args.model), RouterOptions()
    digest = renderer.fingerprint.digest
    index = KvIndex(options.max_index_blocks, options.prediction_ttl, time.monotonic)
    workers = [Worker(Target(f"http://worker-{n}"), index.add()) for n in range(WORKERS)]
    profile = Profile(ours=True, grade=Grade.MATCHED, digests=(digest,))
    for worker in workers:
        worker.known, worker.state, worker.cache.following = (
            Inspected(None, profile),
            State.UP,
            True,
        )
    dispatcher = Dispatcher(workers, index, options)
    renders, choices, lengths = [], [], []
    for number, request in enumerate(Workloads("m", 0, messages=160).cold(ROUNDS)):
        body, start = json.loads(request.body), time.process_time()
        ids = renderer.render(body).ids
        renders.append(time.process_time() - start)
        for n, worker in enumerate(workers, 1):
            blocks = len(ids) // BLOCK * n // WORKERS
            handles = range(number << 20, (number << 20) + blocks)
            index.apply(worker.cache, [Stored(handles, None, ids[: blocks * BLOCK], BLOCK)])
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
        f"{statistics.median(lengths):.0f} tokens, {index.blocks} blocks in the index: "
        f"choice {chosen:.2f} ms of CPU, cold render {rendered:.2f} ms"
    )
