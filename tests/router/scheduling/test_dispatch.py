import asyncio
import dataclasses
import random

import numpy as np
import pytest

from render_serve.backends.profile import KV_TRANSFER, Grade, Profile
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.router.kv.events import decode_batch
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions, Target
from render_serve.router.scheduling.dispatch import Dispatcher, Lease
from render_serve.router.scheduling.gate import Needs, decide
from tests.support.fleet import ids_request
from tests.support.kv_events import batch, handles, offloaded, removed, stored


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


@pytest.mark.parametrize(("on_gpu", "chosen", "hit"), [(1024, 1, 1920), (1600, 0, 1600)])
async def test_a_prefix_in_host_memory_is_worth_less_than_on_the_gpu(on_gpu, chosen, hit):
    index, prompt = KvIndex(1000, 1, lambda: 0), list(range(2000))
    workers = [Worker(Target(f"http://worker-{n}"), index.add()) for n in range(2)]
    names = handles(prompt[:1920], 16)
    in_host = [stored(prompt[:1920]), *map(offloaded, names), removed(names, medium="GPU")]
    for worker, events in zip(workers, ([stored(prompt[:on_gpu])], in_host), strict=True):
        profile = Profile(grade=Grade.STATED, digests=("a",))
        worker.known, worker.state = Inspected(None, profile), State.UP
        index.apply(worker.cache, decode_batch(batch(*events)).events)
    dispatcher = Dispatcher(workers, index, RouterOptions())
    lease = await dispatcher.acquire(ids_request(prompt), Needs(digest="a", length=len(prompt)))
    assert (lease.worker, lease.overlap) == (workers[chosen], hit)


@pytest.mark.parametrize(("prefill_state", "used"), [(State.UP, 2), (State.DOWN, 1)])
async def test_a_hot_prefix_spreads_over_decode_workers_that_can_fetch_it(prefill_state, used):
    index, prefix = KvIndex(100_000, 1, lambda: 0), list(range(32_000))
    workers = []
    for n, role in enumerate(("decode", "decode", "prefill")):
        able = {"capabilities": frozenset({KV_TRANSFER}), "prefills_only": role == "prefill"}
        workers.append(worker := Worker(Target(f"http://worker-{n}", role=role), index.add()))
        worker.known = Inspected(None, Profile(grade=Grade.STATED, digests=("a",), **able))
        worker.state = prefill_state if role == "prefill" else State.UP
    index.apply(workers[0].cache, decode_batch(batch(stored(prefix))).events)
    dispatcher = Dispatcher(workers, index, RouterOptions())
    dispatcher.pool_changed()
    for n in range(100):
        prompt = np.append(np.arange(len(prefix)), [40_000 + n] * 200)
        lease = await dispatcher.acquire(ids_request(prompt), Needs(digest="a", length=len(prompt)))
        lease.first_output()
    assert sum(worker.requests > 0 for worker in workers) == used


async def test_with_only_prefill_workers_listed_a_request_waits_as_in_any_outage():
    index, profile = KvIndex(1000, 1, lambda: 0), Profile(grade=Grade.STATED, digests=("a",))
    prefill, decode = (
        Worker(Target(role, role=role), index.add()) for role in ("prefill", "decode")
    )
    prefill.known = Inspected(None, dataclasses.replace(profile, prefills_only=True))
    decode.known, prefill.state, decode.state = Inspected(None, profile), State.UP, State.UP
    workers = [prefill]
    dispatcher = Dispatcher(workers, index, RouterOptions(outage_wait=600))
    lease = asyncio.create_task(dispatcher.acquire(ids_request(), Needs(digest="a", length=3)))
    await asyncio.sleep(0)
    workers.append(decode)
    dispatcher.pool_changed()
    assert (await lease).worker is decode


@pytest.mark.parametrize(("worker_timeout", "seconds"), [(60, 35), (600, 35), (6000, 305)])
def test_a_prefill_leg_gets_time_by_its_length(worker_timeout, seconds):
    dispatcher = Dispatcher([], None, RouterOptions(worker_timeout=worker_timeout))
    keys = PromptKeys(np.zeros(5000, np.uint32), None)
    assert dispatcher.patience_s(Lease(None, None, None, keys, 0)) == seconds
