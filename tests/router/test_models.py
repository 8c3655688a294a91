"""Several models behind one router."""

import asyncio

import pytest

from render_serve.protocol.errors import Overloaded, RenderError, Unavailable
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT, GENERATE, FakeOurs
from tests.support.fleet import ids_request, metric, tokens_of, until

ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture
def added(granite):
    return [granite.served_as("g")]


@pytest.mark.parametrize("kind", [FakeOurs, FakeVllm])
async def test_each_model_s_workers_get_its_own_ids(fleet, front, smol, granite, added, kind):
    small, large = await fleet.add(kind), await fleet.add(kind, granite, model="g")
    client = await front(small, large, added=added)
    for name, worker, renderer in [("m", small, smol), ("g", large, granite)] * 2:
        reply = await client.post(CHAT, json={"model": name, **ASK})
        assert (reply.json()["model"], reply.headers["x-render-worker"]) == (name, worker.url)
        assert worker.token_requests[-1]["ids"] == renderer.render(ASK).token_ids
    assert (await client.post(CHAT, json={"model": "other", **ASK})).status_code == 404
    report = (await client.get("/workers")).json()
    assert [row["model"] for row in report["workers"]] == ["m", "g"]
    digests = [(row["name"], row["fingerprint"]) for row in report["models"]]
    assert digests == [("m", smol.digest), ("g", granite.digest)]


async def test_models_that_render_alike_keep_their_own_workers(fleet, front, smol):
    workers = {name: await fleet.add(FakeOurs, model=name) for name in ("m", "tuned")}
    client = await front(*workers.values(), added=[smol.served_as("tuned")])
    tokens = {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 2}}
    for name in ("m", "m", "tuned", "tuned"):
        for path, body in ((CHAT, ASK), (GENERATE, tokens)):
            reply = await client.post(path, json={"model": name, **body})
            assert reply.headers["x-render-worker"] == workers[name].url
    await client.post("/_resource_governor/truncate", json={"model": "tuned", **ASK})
    assert [len(worker.truncations) for worker in workers.values()] == [0, 1]


async def test_a_worker_follows_the_model_that_it_restarts_with(fleet, granite, added):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, added=added)
    with pytest.raises(Unavailable):
        await router.generate(ids_request(model="g"))
    await worker.kill()
    worker.renderer, worker.model = granite, "g"
    await worker.start()
    await until(lambda: (fleet.row(worker)["model"], fleet.row(worker)["state"]) == ("g", "up"))
    assert await fleet.served_by(ids_request(model="g")) == worker.url
    with pytest.raises(Unavailable):
        await router.generate(ids_request(model="m"))
    assert [metric("model_workers", model=name) for name in "mg"] == [0, 1]
    assert router.health().ready


async def test_each_model_has_its_own_context_and_vocabulary(fleet, granite, added):
    small, large = await fleet.add(FakeOurs), await fleet.add(FakeOurs, granite, model="g")
    small.max_model_len, large.max_model_len = 100, 200
    router = await fleet.route(small, large, added=added)
    assert [model.renderer.max_model_len for model in router.models] == [100, 200]
    last = granite.id_limit - 1
    assert await fleet.served_by(ids_request([last], model="g")) == large.url
    with pytest.raises(RenderError, match="token_ids"):
        await router.generate(ids_request([last], model="m"))


async def test_a_full_queue_holds_up_no_other_model(fleet, granite, added):
    small, large = await fleet.add(FakeOurs), await fleet.add(FakeOurs, granite, model="g")
    router = await fleet.route(small, large, added=added, max_worker_requests=1, max_queue=1)
    running = await router.generate(ids_request())
    waiting = asyncio.create_task(router.generate(ids_request()))
    await until(lambda: router.report()["queued"])
    with pytest.raises(Overloaded):
        await router.generate(ids_request())
    other = await router.generate(ids_request(model="g"))
    other_waiting = asyncio.create_task(router.generate(ids_request(model="g")))
    await until(lambda: [row["queued"] for row in router.report()["models"]] == [1, 1])
    await tokens_of(other)
    await tokens_of(await other_waiting)
    assert not waiting.done()
    await tokens_of(running)
    await tokens_of(await waiting)
    assert fleet.is_idle()


async def test_a_model_s_last_worker_is_not_ejected_for_another_model_s_sake(fleet, granite, added):
    small, large = await fleet.add(FakeOurs), await fleet.add(FakeOurs, granite, model="g")
    router = await fleet.route(small, large, added=added, max_retries=0)
    for number in range(4):
        small.faults.append(500)
        with pytest.raises(Unavailable, match="max-retries"):
            await router.generate(ids_request([number + 5]))
        await fleet.state(small, "up")
    assert router.workers[0].ejected_until == 0
    assert not large.token_requests


async def test_a_worker_of_no_model_is_told_how_to_be_used(fleet, added):
    worker = await fleet.add(FakeVllm, model="x")
    await fleet.route(worker.url + ",digest=stated", added=added)  # Or it would be probed.
    row = fleet.row(worker)
    assert (row["grade"], row["model"]) == ("other_model", None)
    assert "it serves x, not m or g" in row["explanation"]
    worker.model = "m"  # With no restart that the router could see.
    await until(lambda: fleet.row(worker)["model"] == "m")
