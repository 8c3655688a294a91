"""Requests under which workers die, and those that only happen to be there."""

import asyncio
import time
from functools import partial

import pytest

from render_serve.api.bodies import drain_ended
from render_serve.dialects.registry import error_body
from render_serve.protocol.errors import Unavailable
from render_serve.router.forwarding.quarantine import Quarantine
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Worker
from render_serve.router.router_options import Target
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT, POISON, FakeOurs, continuation, event
from tests.support.fleet import ids_request, metric, tokens_of, until

ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
DEADLY = ASK | {"temperature": POISON}
EXPECTED = continuation([5, 6, 7], 6)


async def poisoned(fleet, poison, count=4, kind=FakeOurs, renderer=None):
    workers = [await fleet.add(kind, renderer) for _ in range(count)]
    for worker in workers:
        worker.poison = poison
    return workers


async def route_in_order(fleet, workers):
    """Every request goes to the first worker that is up."""
    for rank, worker in enumerate(workers):
        worker.other_load = 100 * rank
    await fleet.route(*workers, policy="least-loaded")


def survivors(workers):
    return sum(worker.healthy for worker in workers)


async def serve(fleet, **fields):
    return await tokens_of(await fleet.router.generate(ids_request(**fields)))


async def serve_poison(fleet):
    with pytest.raises(Unavailable, match="workers died"):
        await serve(fleet, sampling={"temperature": POISON})


@pytest.mark.parametrize("how", ["die", "fail"])
@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("mode", ["tokens", "text"])
async def test_a_deadly_request_takes_two_workers_however_often_it_is_sent(
    fleet, front, smol, caplog, mode, after, how
):
    workers = await poisoned(fleet, (after, how), kind=FakeVllm)
    digest = smol.fingerprint.digest if mode == "tokens" else "another"
    client = await front(*(f"{worker.url},digest={digest}" for worker in workers))
    before = metric("refusals_total", reason="worker_deaths")
    for _ in range(4):
        reply = await client.post(CHAT, json=DEADLY | {"stream": True})
    assert survivors(workers) == 2
    assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "false")
    assert "2 workers died" in reply.text
    assert caplog.text.count("2 workers died") == 1
    assert metric("refusals_total", reason="worker_deaths") > before
    assert (await client.post(CHAT, json=ASK)).headers["x-render-mode"] == mode
    assert fleet.is_idle()


async def test_our_workers_report_a_failed_engine_with_503(fleet, odd):
    workers = await poisoned(fleet, (0, "fail"), 3, renderer=odd)
    router = await fleet.route(*workers)
    with pytest.raises(Unavailable, match="workers died"):
        await router.generate(fleet.chat(temperature=POISON, stream=True))
    assert survivors(workers) == 1


@pytest.mark.parametrize("prompts", [{"n": 8}, {"prompt": [[n] for n in range(8)]}])
async def test_the_sequences_of_one_request_do_not_take_a_worker_each(fleet, front, prompts):
    kind = partial(FakeOurs, capabilities=["structured_outputs", "resume"])
    workers = await poisoned(fleet, (1, "die"), kind=kind)
    client = await front(*workers, policy="round-robin")
    for _ in range(2):
        body = {"prompt": "a", "max_tokens": 6, "temperature": POISON} | prompts
        body["structured_outputs"] = {"regex": ".*"}
        reply = await client.post("/v1/completions", json=body)
        assert reply.headers["x-should-retry"] == "false"
    assert survivors(workers) == 2


async def test_a_plain_batch_uses_the_whole_fleet(fleet, front):
    workers = [await fleet.add(FakeOurs) for _ in range(4)]
    client = await front(*workers, policy="round-robin")
    await client.post("/v1/completions", json={"prompt": [[n] for n in range(8)], "max_tokens": 2})
    assert [worker.forwards["tokens"] for worker in fleet.router.workers] == [2] * 4


@pytest.mark.parametrize(("after", "count"), [(0, 3), (1, 4)])
async def test_bystanders_outlive_the_deaths_that_they_share(fleet, after, count):
    workers = await poisoned(fleet, (after, "die"), count)
    await route_in_order(fleet, workers)
    for worker in workers[:2]:
        worker.faults.extend([(1, "hang")] * 3)
    bystanders = [asyncio.create_task(serve(fleet, ids=[n])) for n in range(3)]
    await until(lambda: workers[0].open_streams == 3 and not fleet.router.workers[0].prefill_tokens)
    await serve_poison(fleet)
    assert await asyncio.gather(*bystanders) == [continuation([n], 6) for n in range(3)]
    assert survivors(workers) == 1


async def test_a_bystander_that_learns_of_a_death_late_is_not_blamed(fleet):
    workers = await poisoned(fleet, (0, "die"), 3)
    await route_in_order(fleet, workers)
    for worker in workers[:2]:
        worker.faults.append((1, "hang"))
    slow = aiter(await fleet.router.generate(ids_request()))
    tokens = [*(await anext(slow)).token_ids]
    moving = asyncio.ensure_future(anext(slow))  # It reads no more until the second death is known.
    workers[1].poison = (1, "die")
    await serve_poison(fleet)
    tokens += (await moving).token_ids
    assert tokens + [token async for delta in slow for token in delta.token_ids] == EXPECTED


@pytest.mark.parametrize("fault", [(0, "cut"), (1, "cut"), 500])
async def test_a_failure_of_a_worker_that_lives_is_no_death(fleet, fault):
    workers = [await fleet.add(FakeOurs) for _ in range(4)]
    await fleet.route(*workers)
    for worker in workers[:3]:
        worker.faults.append(fault)
    assert await serve(fleet) == EXPECTED
    assert [len(worker.headers) for worker in workers] == [1] * 4


@pytest.mark.parametrize("ending", ["says so", "is killed"])
async def test_a_stream_outlasts_the_drains_of_a_rolling_restart(fleet, ending):
    workers = [await fleet.add(FakeOurs) for _ in range(3)]
    await fleet.route(*workers)
    for worker in workers[:2]:
        worker.faults.append((1, "hang"))
    reading = asyncio.create_task(serve(fleet))
    for worker, record in zip(workers[:2], fleet.router.workers, strict=False):
        await until(lambda worker=worker: worker.open_streams)
        await worker.drain()
        if ending == "says so":
            worker.say(event(error_body(CHAT, drain_ended())))
            await until(lambda record=record: not record.requests)
        else:
            await until(lambda record=record: record.uptime.drains)
        await worker.kill()
    assert await reading == EXPECTED


async def test_a_request_that_was_served_starts_afresh(fleet):
    workers = [await fleet.add(FakeOurs) for _ in range(4)]
    await route_in_order(fleet, workers)
    for worker in workers[:3]:
        worker.faults.append((1, "die"))
        assert await serve(fleet) == EXPECTED
    assert survivors(workers) == 1


async def test_the_same_ids_for_other_weights_are_another_request():
    index = KvIndex(100, 1, time.monotonic)
    workers = [Worker(Target(f"http://{name}"), index.add()) for name in "ab"]
    quarantine = Quarantine(workers, health_interval=0)
    for worker in workers:
        worker.uptime.ended_at = 0
        quarantine.group_of(ids_request(adapter="deadly")).lost(worker, had_output=False)
    with pytest.raises(Unavailable, match="workers died"):
        await quarantine.group_of(ids_request(adapter="deadly")).admit()
    for adapter in (None, "another"):
        await quarantine.group_of(ids_request(adapter=adapter)).admit()


async def test_the_refusal_ends(fleet):
    workers = await poisoned(fleet, (0, "die"))
    router = await fleet.route(*workers)
    await serve_poison(fleet)
    for worker in workers:
        worker.poison = None
    await serve_poison(fleet)
    router.quarantine.clock = lambda: time.monotonic() + 121
    assert await serve(fleet, sampling={"temperature": POISON}) == EXPECTED
