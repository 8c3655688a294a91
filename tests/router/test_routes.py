"""The router behind the shared routes."""

import asyncio

import pytest

from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT, FakeOurs
from tests.support.fleet import until

ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.mark.parametrize("mode", ["tokens", "text"])
async def test_workers_get_the_trace_and_never_the_callers_key(fleet, front, odd, mode):
    worker = await fleet.add(FakeOurs, odd if mode == "text" else None)
    client = await front(worker, worker_api_key="routers")
    reply = await client.post(
        CHAT, json=ASK, headers={"traceparent": TRACE, "x-request-id": "id-1"}
    )
    assert (reply.status_code, reply.headers["x-render-mode"]) == (200, mode)
    (sent,) = worker.headers
    assert (sent["traceparent"], sent["x-request-id"]) == (TRACE, "id-1")
    assert sent["authorization"] == "Bearer routers"
    assert "callers" not in str(sent)
    if mode == "text":
        assert worker.text_requests == [reply.request.content]


async def test_a_reply_that_moved_has_the_same_text_and_usage(fleet, front):
    workers = [await fleet.add(FakeOurs) for _ in range(2)]
    client = await front(*workers)
    body = ASK | {"n": 2}
    calm = (await client.post(CHAT, json=body)).json()
    for worker in workers:
        worker.faults.append((3, "end"))
    moved = (await client.post(CHAT, json=body)).json()
    assert (moved["choices"], moved["usage"]) == (calm["choices"], calm["usage"])
    assert sum(len(worker.token_requests) for worker in workers) > 4


async def test_an_image_goes_as_text_or_is_refused_by_name(fleet, front, smol):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
    ours, stock = await fleet.add(FakeOurs), await fleet.add(FakeVllm)
    refused = await (await front(ours)).post(CHAT, json=body)
    assert (refused.status_code, "media" in refused.text) == (400, True)
    reply = await (await front(ours, stock)).post(CHAT, json=body)
    assert (reply.status_code, reply.headers["x-render-reason"]) == (200, "media")


async def test_the_list_of_workers_needs_the_key(fleet, front):
    worker = await fleet.add(FakeOurs)
    client = await front(worker)
    assert (await client.get("/workers")).json()["workers"][0]["url"] == worker.url
    client.headers.clear()
    assert (await client.get("/workers")).status_code == 401


async def test_a_full_router_still_shows_its_workers(fleet, front):
    worker = await fleet.add(FakeOurs)
    client = await front(worker, max_requests=1)
    worker.faults.append((1, "hang"))
    held = asyncio.create_task(client.post(CHAT, json=ASK))
    await until(lambda: worker.open_streams)
    assert (await client.post(CHAT, json=ASK)).status_code == 429
    for path in ("/workers", "/v1/models", "/", "/ui/status.js"):
        assert (await client.get(path, follow_redirects=True)).status_code == 200
    worker.resume.set()
    assert (await held).status_code == 200
