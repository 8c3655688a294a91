"""Kept tokens on their way through the real router, to workers that speak the wire formats."""

from render_serve.router.pool import rechecks
from tests.support.dialects import CHAT, HI, MESSAGES
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs, continuation
from tests.support.fleet import metric, until

MORE = {"role": "user", "content": "And then?"}


async def turn(client, history, **fields):
    reply = await client.post(CHAT, json={"messages": history, "max_tokens": 6, **fields})
    assert reply.status_code == 200, reply.text
    return [*history, reply.json()["choices"][0]["message"], MORE], reply.headers


def sequence(worker, at):
    prompt = worker.token_requests[at]["ids"]
    return prompt + continuation(prompt, 6)


async def test_without_the_flag_nothing_is_kept_or_said(front, fleet):
    client = await front(await fleet.add(FakeOurs))
    _, headers = await turn(client, (await turn(client, HI))[0])
    assert "x-render-kept" not in headers
    assert "sampled_tokens" not in (await client.get("/server_info")).json()["router"]


async def test_a_reply_that_failed_over_is_one_rollout(front, fleet):
    worker = await fleet.add(FakeOurs)
    client = await front(worker, keep_sampled_tokens=True)
    worker.faults.append((3, "cut"))
    history, _ = await turn(client, HI)
    assert len(worker.token_requests) == 2
    facts = (await client.get("/server_info")).json()["router"]["sampled_tokens"]
    assert facts["turns"] == 1
    assert 0 < facts["bytes"] == metric("kept_bytes")
    _, headers = await turn(client, history)
    kept = sequence(worker, 0)
    assert worker.token_requests[2]["ids"][: len(kept)] == kept
    assert headers["x-render-kept-tokens"] == str(len(kept))


async def test_two_routers_each_know_their_own_replies(front, fleet):
    worker = await fleet.add(FakeOurs)
    one, other = [await front(worker, keep_sampled_tokens=True) for _ in range(2)]
    history, outcomes = HI, []
    for client in (one, one, other, other, one):
        history, headers = await turn(client, history)
        outcomes.append((headers["x-render-kept"], int(headers["x-render-kept-tokens"])))
    size = [len(sequence(worker, at)) for at in range(3)]
    assert outcomes == [
        *(("first_turn", 0), ("kept", size[0]), ("unknown", 0)),
        *(("kept", size[2]), ("unknown", size[1])),
    ]


async def test_a_remembered_prefix_falls_back_to_text_but_a_callers_does_not(front, fleet, odd):
    ours, other = await fleet.add(FakeOurs), await fleet.add(FakeOurs, odd)
    client = await front(ours, other, keep_sampled_tokens=True)
    history, _ = await turn(client, HI)
    await ours.kill()
    await fleet.state(ours, "down")
    before = metric("kept_prompts_total", outcome="text_mode")
    _, headers = await turn(client, history)
    assert (headers["x-render-mode"], headers["x-render-kept-tokens"]) == ("text", "0")
    assert metric("kept_prompts_total", outcome="text_mode") == before + 1
    body = {"messages": history, "prefix_token_ids": sequence(ours, 0)}
    reply = await client.post(CHAT, json=body)
    assert reply.status_code == 503
    assert "would lose its prefix_token_ids" in reply.text
    reply = await client.post(MESSAGES, json={"messages": HI, "return_token_ids": True})
    assert reply.status_code == 503
    assert "would lose its return_token_ids" in reply.text
    assert len(other.text_requests) == 1


async def test_a_stock_worker_is_never_blamed_for_kept_tokens_nor_sent_a_callers_as_text(
    front, fleet, monkeypatch
):
    made, create = [], rechecks.Rechecks.__init__
    monkeypatch.setattr(
        rechecks.Rechecks, "__init__", lambda self, *rest: made.append(self) or create(self, *rest)
    )
    worker, before = await fleet.add(FakeVllm), metric("rechecks_total", result="agreed")
    client = await front(worker, keep_sampled_tokens=True, recheck_rate=1)

    async def agreed():
        await until(lambda: not made[0]._running)
        return metric("rechecks_total", result="agreed") - before

    history, _ = await turn(client, HI)
    assert await agreed() == 1
    _, headers = await turn(client, history)
    assert headers["x-render-kept"] == "kept"
    assert await agreed() == 2
    own, rendered = {"prefix_token_ids": sequence(worker, 0)}, worker.rendered
    await turn(client, history, **own)
    assert await agreed() == 2
    assert worker.rendered == rendered

    only_as_text = {"logprobs": True, "logprobs_mode": "processed_logprobs"}
    reply = await client.post(CHAT, json={"messages": history, **own, **only_as_text})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "logprobs_mode")
    assert "together with prefix_token_ids" in error["message"]
