import asyncio
import itertools

import numpy as np
import pytest

from benchmarks.routing_sim import formulas, mixtures, replay, workloads
from benchmarks.routing_sim import worker as model
from benchmarks.routing_sim.replay import Setting
from render_serve.backends.profile import Grade, Profile
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions, Target
from render_serve.router.scheduling import dispatch, policy
from render_serve.router.scheduling.gate import Needs


def test_the_simulator_gives_the_time_that_its_constants_imply():
    requests = [workloads.Request(n, tuple(range(8)), 4000, 10) for n in range(1, 5)]
    result = replay.replay(Setting(requests, 2, 0.01), formulas.ours("kv"))
    assert result.hit_rate == 7 * 512 / 4000
    assert abs(result.mean_ttft - (model.STEP_S + (4000 - 7 * 512) * model.PREFILL_S)) < 1e-9


def test_the_policy_beats_round_robin_on_simulated_shared_prefixes():
    setting = Setting(workloads.shared_prefix(2, 400, seed=0), 2, 0.5)
    ours, plain = (replay.replay(setting, formulas.ours(name)) for name in ("kv", "round-robin"))
    assert ours.hit_rate > plain.hit_rate
    assert ours.mean_ttft < 0.8 * plain.mean_ttft


def test_the_policy_keeps_up_with_llm_d_on_short_and_long_prompts():
    mixture, figures = mixtures.TUNING["short and long"], []
    for seed in range(3):  # One run's p90 moves by a tenth.
        setting = Setting(mixtures.generate(mixture, 1000, seed), 16, 0.7)
        figures.append([replay.replay(setting, f) for f in (formulas.ours("kv"), formulas.llm_d)])
    ours, theirs = map(replay.Result._make, np.mean(figures, axis=0))
    assert ours.mean_ttft < 1.05 * theirs.mean_ttft
    assert ours.p90_ttft < 1.05 * theirs.p90_ttft


@pytest.mark.parametrize(
    "mixture", [*mixtures.TUNING.values(), *map(mixtures.random_mixture, range(6))]
)
def test_a_generated_block_always_follows_the_same_one(mixture):
    requests, parents = mixtures.generate(mixture, 200, seed=1), {}
    assert requests == mixtures.generate(mixture, 200, seed=1)
    assert [request.time for request in requests] == sorted(request.time for request in requests)
    for request in requests:
        assert len(request.blocks) == -(-request.length // workloads.BLOCK)
        assert request.length + request.output < model.CACHE_BLOCKS * workloads.BLOCK
        for parent, block in itertools.pairwise((None, *request.blocks)):
            assert parents.setdefault(block, parent) == parent
    assert len(parents) < sum(len(request.blocks) for request in requests)


async def test_the_simulator_offers_the_policy_what_the_dispatcher_does(monkeypatch):
    setting = Setting(mixtures.generate(mixtures.TUNING["everything"], 300, seed=0), 4, 0.5)
    loop, workers, leases, offered, now = asyncio.get_running_loop(), [], [], [], 0.0
    index = KvIndex(1 << 30, 600.0, lambda: now)
    dispatcher = dispatch.Dispatcher(workers, index, RouterOptions())

    def mirrored(publish, first_token, finish):
        """A modelled worker that the dispatcher hears from as well."""
        worker = Worker(Target(f"http://worker-{len(workers)}"), index.add())
        worker.known = Inspected(None, Profile(grade=Grade.STATED, digests=("a",)))
        worker.state, worker.cache.following = State.UP, True
        workers.append(worker)
        return model.ModelWorker(
            lambda events: (publish(events), index.apply(worker.cache, events)),
            lambda job: (first_token(job), leases[job.number].first_output()),
            lambda job: (finish(job), dispatcher.release(leases[job.number])),
        )

    def choose(cost, candidates, last_used):
        offered.append(candidates)
        return policy.choose(cost, candidates, last_used)

    def formula(views, last_used):
        nonlocal now
        _, ids, _, now = setting.arrivals[len(leases)]
        request = TokenRequest(request_id="r", token_ids=ids, sampling=SamplingParams())
        acquiring = dispatcher.acquire(request, Needs(digest="a", length=len(ids)))
        leases.append(asyncio.run_coroutine_threadsafe(acquiring, loop).result())
        assert [view.offer for view in views] == offered[-1]
        return workers.index(leases[-1].worker)

    monkeypatch.setattr(replay, "ModelWorker", mirrored)
    monkeypatch.setattr(dispatch, "choose", choose)
    await asyncio.to_thread(replay.replay, setting, formula)
    given = [each[:-1] for candidates in offered for each in candidates]  # `choose` adds the last.
    assert np.any(given, axis=0).all(), "a field was always 0"
    assert not dispatcher._context
