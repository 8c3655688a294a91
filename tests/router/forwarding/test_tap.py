"""Tokens that go out from the callback of the worker's socket, beside those that wake a task."""

import asyncio

import pytest

from render_serve.dialects.registry import DIALECTS
from render_serve.pipeline import generation
from render_serve.pipeline.body import body_of
from render_serve.pipeline.prepare import PrepareOptions, prepare
from render_serve.pipeline.sequences import generation_for
from render_serve.protocol.errors import LimitError
from tests.support.dialects import CHAT, SIMPLE
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import event
from tests.support.fleet import until

TOKENS = 12


class Paced(FakeVllm):
    """Each event is read before the next is sent. Like most, it goes on past a stop string."""

    def _choices(self, tokens, params, as_text):
        return super()._choices(tokens, params | {"stop": ()}, as_text)

    async def stream(self, request, events):
        self.thawed, thawed = self, self.thawed
        try:
            return await super().stream(request, events)
        finally:
            self.thawed = thawed

    async def wait(self):
        for _ in range(10):
            await asyncio.sleep(0)


async def steps_of(fleet, emit=lambda step: None, **fields):
    """Each step, and whether it came from a callback."""
    body = body_of(SIMPLE[CHAT] | {"max_tokens": TOKENS} | fields)
    prepared = prepare(fleet.router.models[0], CHAT, body, PrepareOptions("generate"))
    work, steps, tapped = generation_for(DIALECTS[CHAT], prepared, {}), [], []

    def keep(step):
        steps.append(step)
        tapped.append(asyncio.current_task() is None)
        return emit(step)

    await work.run(fleet.router, await fleet.router.generate(work.sequences[0][0]), keep)
    return (steps, work.writer.reply.usage), tapped


@pytest.fixture
async def workers(fleet):
    workers = [await fleet.add(Paced) for _ in range(2)]
    await fleet.route(*workers, policy="round-robin")
    yield workers
    await until(lambda: fleet.is_idle() and not any(worker.open_streams for worker in workers))


@pytest.mark.parametrize("fault", [None, "cut", b"data: {\n\n", event({"error": {"code": 500}})])
@pytest.mark.parametrize("stops", [False, True])
async def test_the_steps_are_the_same(fleet, workers, monkeypatch, fault, stops):
    (calm, _), _ = await steps_of(fleet)
    fields = {"stop": calm[8].events[0].text} if stops else {}
    workers[1].faults.extend([(5, fault)] if fault else [])
    result, tapped = await steps_of(fleet, **fields)
    assert not workers[1].faults
    monkeypatch.setattr(generation, "Tappable", type(None))
    expected, never = await steps_of(fleet, **fields)
    assert result == expected
    assert result[0][-1].finish_reason == ("stop" if stops else "length")
    assert (sum(tapped) > 3, any(never)) == (True, False)


async def test_nothing_more_goes_out_while_the_client_is_behind(fleet, workers):
    (expected, _), _ = await steps_of(fleet)
    seen, drained = [], asyncio.Event()

    def emit(step):
        seen.append(step)
        return drained.wait() if len(seen) == 4 else None

    reading = asyncio.create_task(steps_of(fleet, emit))
    await until(lambda: seen and not any(worker.open_streams for worker in workers))
    assert len(seen) == 4
    drained.set()
    (steps, _), tapped = await reading
    assert tapped[3]
    assert [t for s in steps for t in s.token_ids] == [t for s in expected for t in s.token_ids]


async def test_an_error_in_the_callback_is_the_requests(fleet, workers):
    def emit(step):
        if asyncio.current_task() is None:
            raise LimitError("too much")

    with pytest.raises(LimitError, match="too much"):
        await steps_of(fleet, emit)
    assert sum(len(worker.token_requests) for worker in workers) == 1
