"""The header and the count of lost tokens, through the router's routes."""

import asyncio

import pytest

from render_serve.router.breaks import watch
from tests.support.chats import say
from tests.support.fake_vllm import FakeNixlVllm
from tests.support.fake_workers import CHAT, DONE, FakeOurs, event
from tests.support.fleet import metric, until

CAUSES = ("client", "template", "eviction", "routing")
HEADER = "x-render-cache-break"


class Caching(FakeOurs):
    """Reports the whole blocks that a prompt shares with those that it has had."""

    reports = True

    def __init__(self, renderer):
        super().__init__(renderer)
        self.prompts = []

    async def choices(self, request, tokens):
        ids = self.token_requests[-1]["ids"]
        blocks = range(0, len(ids), 16)
        cached = max([n for n in blocks for old in self.prompts if old[:n] == ids[:n]], default=0)
        self.prompts.append(ids)
        usage = {"prompt_tokens_details": {"cached_tokens": cached}} if self.reports else {}
        choice = {"token_ids": tokens, "finish_reason": "length"}
        events = [event({"choices": [choice]}), event({"choices": [], "usage": usage}), DONE]
        return await self.stream(request, events)


def chat(turns, clock="12:00"):
    messages = [say("system", "Be brief and kind. " * 40 + f"It is {clock}.")]
    for turn in range(turns):
        messages += [say("assistant", f"Reply {turn}.")] * bool(turn)
        messages.append(say("user", f"Question {turn}: " + "how many are left? " * 50))
    return messages


class Caller:
    def __init__(self, client):
        self.client = client

    async def ask(self, messages, **fields):
        """The losses that the request adds."""
        before = [metric("cache_lost_tokens_total", cause=cause) for cause in CAUSES]
        body = {"messages": messages, "max_tokens": 8, **fields}
        self.reply = (await self.client.post(CHAT, json=body)).raise_for_status()
        self.header = self.reply.headers.get(HEADER)
        after = [metric("cache_lost_tokens_total", cause=cause) for cause in CAUSES]
        return {cause: b - a for cause, a, b in zip(CAUSES, before, after, strict=True) if b != a}


@pytest.fixture
def length(smol):
    return lambda messages: len(smol.render({"messages": messages}).ids)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 3}, {"n": 3, "stream": True}])
async def test_a_clock_is_in_the_header_and_counts_once(fleet, front, length, fields):
    worker = await fleet.add(Caching)
    caller = Caller(await front(worker))
    assert (await caller.ask(chat(1), **fields), caller.header) == ({}, None)
    assert (await caller.ask(chat(2), **fields), caller.header) == ({}, None)
    losses = await caller.ask(chat(3, "12:01"), **fields)
    earlier, later = worker.prompts[-1 - fields.get("n", 1)], worker.prompts[-1]
    fork = next(at for at, (a, b) in enumerate(zip(earlier, later, strict=False)) if a != b)
    lost = length(chat(2)) - fork // 16 * 16
    assert losses == {"client": lost}
    assert caller.header == f"messages[0]; lost={lost}; cause=client"
    # A retry has the same fault, but computes nothing again.
    assert await caller.ask(chat(3, "12:01"), **fields) == {}
    assert caller.header == f"messages[0]; lost={lost}; cause=client"


async def test_a_worker_that_dropped_the_prompt_is_eviction(fleet, front, length):
    worker = await fleet.add(Caching)
    caller = Caller(await front(worker))
    await caller.ask(chat(2))
    worker.prompts[0] = worker.prompts[0][:64]
    assert await caller.ask(chat(3)) == {"eviction": length(chat(2)) // 16 * 16 - 64}
    assert caller.header is None


async def test_a_break_and_an_eviction_share_the_loss(fleet, front, length):
    worker = await fleet.add(Caching)
    caller = Caller(await front(worker))
    await caller.ask(chat(2))
    worker.prompts.clear()
    losses = await caller.ask(chat(3, "12:01"))
    assert (set(losses), sum(losses.values())) == ({"client", "eviction"}, length(chat(2)))


async def test_another_worker_is_routing(fleet, front, length):
    workers = [await fleet.add(Caching) for _ in range(2)]
    caller = Caller(await front(*workers, policy="round-robin"))
    await caller.ask(chat(2))
    assert await caller.ask(chat(3)) == {"routing": length(chat(2)) // 16 * 16}


async def test_a_move_after_the_prompt_was_dropped_is_eviction(fleet, front, length):
    workers = [await fleet.add(Caching) for _ in range(2)]
    caller = Caller(await front(*workers, policy="round-robin"))
    await caller.ask(chat(2))
    for worker in fleet.router.workers:
        fleet.router.index.clear(worker.cache)
    assert await caller.ask(chat(3)) == {"eviction": length(chat(2)) // 16 * 16}


async def test_a_worker_that_fails_the_turn_is_routing(fleet, front, length):
    workers = [await fleet.add(Caching) for _ in range(2)]
    caller = Caller(await front(*workers))
    await caller.ask(chat(2))
    next(worker for worker in workers if worker.prompts).faults.append((0, "cut"))
    assert await caller.ask(chat(3)) == {"routing": length(chat(2)) // 16 * 16}


async def test_a_prefill_worker_that_lacks_what_the_decode_worker_has_is_routing(
    fleet, front, smol, length
):
    workers = {role: await fleet.add(FakeNixlVllm) for role in ("prefill", "decode")}
    targets = [f"{worker.url},role={role},digest={smol.digest}" for role, worker in workers.items()]
    caller = Caller(await front(*targets, split_min_tokens=64))
    await caller.ask(chat(1))
    missed = length(chat(1)) // 16 * 16 - workers["prefill"].prefill_cached
    assert await caller.ask(chat(2)) == {"routing": missed}


async def test_without_reports_a_prefix_that_holds_loses_nothing(fleet, front):
    worker = await fleet.add(Caching)
    worker.reports = False
    caller = Caller(await front(worker))
    assert [await caller.ask(chat(turns)) for turns in range(1, 6)] == [{}] * 5
    assert set(await caller.ask(chat(6, "12:01"))) == {"client"}


async def test_a_request_that_goes_as_text_has_the_header(fleet, front, odd):
    caller = Caller(await front(await fleet.add(FakeOurs, odd)))
    assert [await caller.ask(chat(turns)) for turns in (1, 2)] == [{}] * 2
    assert set(await caller.ask(chat(3, "12:01"))) == {"client"}
    assert caller.reply.headers["x-render-mode"] == "text"
    assert caller.header.startswith("messages[0]; ")


async def test_a_turn_that_was_refused_is_not_remembered(fleet, front):
    worker = await fleet.add(Caching)
    client = await front(worker)
    worker.faults.append(400)
    assert (await client.post(CHAT, json={"messages": chat(1), "max_tokens": 1})).status_code == 400
    caller = Caller(client)
    assert (await caller.ask(chat(2, "12:01")), caller.header) == ({}, None)


async def test_a_first_question_that_changes_is_known_by_the_workers_reply(fleet, front):
    caller = Caller(await front(await fleet.add(Caching)))
    await caller.ask([say("user", "At 12:00: how many?")], max_tokens=90)
    reply = caller.reply.json()["choices"][0]["message"]
    await caller.ask([say("user", "At 12:01: how many?"), reply, say("user", "Why?")])
    assert caller.header.startswith("messages[0]; ")


async def test_kept_tokens_hold_the_prefix_and_a_clock_is_still_named(fleet, front):
    caller = Caller(await front(await fleet.add(Caching), keep_sampled_tokens=True))
    messages = chat(1)
    for _ in range(3):
        assert (await caller.ask(messages), caller.header) == ({}, None)
        messages = [*messages, caller.reply.json()["choices"][0]["message"], say("user", "More")]
    assert caller.reply.headers["x-render-kept-tokens"] != "0"
    await caller.ask([chat(1, "12:01")[0], *messages[1:]])
    assert caller.header.startswith("messages[0]; ")


async def test_a_client_that_leaves_during_the_comparison_frees_its_worker(
    fleet, front, monkeypatch
):
    worker = await fleet.add(Caching)
    caller = Caller(await front(worker))
    await caller.ask(chat(1))
    waiting = asyncio.Event()

    async def offload(_):
        waiting.set()
        await asyncio.Future()

    monkeypatch.setattr(watch, "offload", offload)
    task = asyncio.create_task(caller.ask(chat(2, "12:01")))
    await waiting.wait()
    assert fleet.router.workers[0].requests == 1
    task.cancel()
    await until(lambda: fleet.router.workers[0].requests == 0)
    await asyncio.gather(task, return_exceptions=True)
