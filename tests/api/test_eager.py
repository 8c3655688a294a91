import asyncio
from contextvars import Context, ContextVar

import pytest

from render_serve.api.eager import Runner, own_task

name = ContextVar("name", default=None)


def start(runner, work):
    """From a plain callback, as a connection does."""
    asyncio.get_running_loop().call_soon(runner.run, work, Context())


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_work_has_a_task_only_once_it_asks_and_keeps_its_own_context():
    runner, go, seen = Runner(), asyncio.Event(), []

    async def work(label):
        seen.append((name.get(), asyncio.current_task() is not None))
        name.set(label)
        await go.wait()
        seen.append((name.get(), asyncio.current_task() is not None))
        await own_task()
        async with asyncio.timeout(60):
            seen.append((name.get(), asyncio.current_task() is not None))

    start(runner, work("a"))
    start(runner, work("b"))
    await settle()
    assert len(runner.pending) == 2
    go.set()
    await settle()
    assert seen == [(None, False)] * 2 + [("a", False), ("b", False), ("a", True), ("b", True)]
    assert not runner.pending


@pytest.mark.parametrize("has_task", [False, True])
async def test_cancelling_what_is_pending_cancels_the_work(has_task):
    runner, seen = Runner(), []

    async def work():
        if has_task:
            await own_task()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            seen.append("cancelled")

    start(runner, work())
    await settle()
    (waiter,) = runner.pending
    waiter.cancel()
    await settle()
    assert (seen, runner.pending) == (["cancelled"], set())
