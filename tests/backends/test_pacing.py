import asyncio

from render_serve.backends import pacing
from tests.support.fake_workers import FakeOurs, continuation
from tests.support.fleet import ids_request, until


async def test_streams_with_a_backlog_take_turns_and_lose_nothing(fleet, monkeypatch):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker)
    monkeypatch.setattr(pacing, "_SLICE_S", 0)
    monkeypatch.setattr(pacing, "_UNTIMED_READS", 0)
    streams = [await router.generate(ids_request([n], 500)) for n in range(4)]
    await until(lambda: not worker.open_streams)
    order, outputs = [], [[] for _ in streams]

    async def read(n):
        async for delta in streams[n]:
            order.append(n)
            outputs[n] += delta.token_ids
            if n == 3:
                asyncio.get_running_loop().call_soon(tasks[3].cancel)  # While it is in the queue.

    tasks = [asyncio.create_task(read(n)) for n in range(4)]
    await asyncio.wait(tasks)
    await streams[3].aclose()
    assert outputs[:3] == [continuation([n], 500) for n in range(3)]
    assert order[:11] == [0, 0, 1, 2, 3, 0, 1, 2, 0, 1, 2]  # The first found the slice unspent.
    assert fleet.is_idle()
