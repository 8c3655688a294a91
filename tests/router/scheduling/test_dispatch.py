import dataclasses
import random

import numpy as np

from render_serve.backends.profile import Grade, Profile
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions, Target
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs, decide


async def test_kept_decisions_equal_fresh_ones_as_workers_and_requests_change():
    rng, index = random.Random(0), KvIndex(1000, 1, lambda: 0)
    workers = [Worker(Target(f"http://worker-{n}"), index.add()) for n in range(4)]
    able = Profile(grade=Grade.PROBED, digests=("a", "b"), capabilities=frozenset({"logprobs"}))
    for worker in workers:
        worker.known, worker.state = Inspected(None, able), State.UP
    options = RouterOptions(policy="round-robin", on_mismatch="fallback")
    dispatcher, modes = Dispatcher(workers, index, options), set()
    for _ in range(500):
        profile = dataclasses.replace(
            able, digests=(rng.choice("ab"),), max_model_len=rng.choice((None, 20))
        )
        if rng.random() < 0.2:
            rng.choice(workers[1:]).known = Inspected(None, profile)
        needs = Needs(digest=rng.choice("abc"), length=rng.choice((10, 20)), has_text=True)
        avoid, full = rng.sample(workers, rng.randrange(4)), rng.sample(workers[1:], 1)
        fresh = {w: decide(needs, w.known.profile, True) for w in workers if w not in full}
        expected = min(
            (worker for worker, decision in fresh.items() if decision.mode),
            key=lambda w: (w in avoid, fresh[w].mode == "text", w.last_used),
        )
        ids = np.zeros(needs.length, np.uint32)
        request = TokenRequest(request_id="r", token_ids=ids, sampling=SamplingParams())
        lease = await dispatcher.acquire(request, needs, avoid, full)
        assert (lease.worker, lease.decision) == (expected, fresh[expected])
        assert lease.known is expected.known
        dispatcher.release(lease)
        modes.add(lease.decision.mode)
    assert modes == {"tokens", "text"}
