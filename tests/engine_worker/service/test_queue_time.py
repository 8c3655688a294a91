"""A worker's queue time is the wait in its engine's scheduler."""

import asyncio

from render_serve.api.timeline import Timeline, request_timeline
from tests.support.engines import request, tiny_engine
from tests.support.fleet import tokens_of, until


async def admitted(worker, one):
    request_timeline.set(timeline := Timeline())
    return await worker.generate(one), timeline


def waits(timeline):
    return [stage for stage in timeline.stages if stage.name == "queue"]


async def test_a_sequence_waits_until_the_step_that_takes_it(start):
    engine, hold = tiny_engine(max_num_seqs=1), [True]
    plan = engine.scheduler.plan
    engine.scheduler.plan = lambda: [] if hold and engine.scheduler.running else plan()
    worker = await start(engine)
    first, running = await admitted(worker, request([5, 6], ignore_eos=True))
    await until(lambda: waits(running)[0].end)
    second, waiting = await admitted(worker, request([7, 8], max_tokens=1))
    left, leaving = await admitted(worker, request([9, 10]))
    for _ in range(2):  # Each takes its turn between steps.
        await worker.snapshot()
    assert [waits(each)[0].end for each in (waiting, leaving)] == [0, 0]
    await left.aclose()
    hold.clear()
    await asyncio.gather(tokens_of(first), tokens_of(second))
    assert [stage.name for stage in waiting.stages] == ["admit", "queue"]
    assert 0 < waits(leaving)[0].end < waits(waiting)[0].end
    assert not worker._queued


async def test_a_preempted_sequence_waits_again(start):
    engine = tiny_engine(8)
    step, tokens = engine.step, 6 * engine.pool.block_size
    engine.step = lambda: [] if hold else step()
    worker, hold = await start(engine), [True]
    one, other = (request([n, n + 1], max_tokens=tokens, ignore_eos=True) for n in (5, 7))
    (first, _), (second, timeline) = [await admitted(worker, each) for each in (one, other)]
    await worker.snapshot()
    hold.clear()
    await asyncio.gather(tokens_of(first), tokens_of(second))
    assert len(waits(timeline)) == 1 + engine.scheduler.preemptions > 1
    assert all(wait.end for wait in waits(timeline))
