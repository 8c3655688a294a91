import asyncio

import numpy as np
import pytest

from render_serve.protocol.errors import Unavailable
from render_serve.protocol.worker import LOAD_PATH
from tests.support.fake_workers import DONE, FakeOurs, continuation, event
from tests.support.fleet import ids_request, metric, tokens_of, until

FAILURE = event({"error": {"message": "dead", "code": 500}})


def prompt(number, length=600):
    return np.arange(length) + 1000 * number


async def test_the_router_starts_with_its_workers_down(fleet):
    worker = await fleet.add(FakeOurs)
    await worker.kill()
    router = await fleet.route(worker)
    assert router.health()[:2] == (True, False)
    assert "cannot connect" in fleet.row(worker)["detail"]
    with pytest.raises(Unavailable):
        await router.generate(ids_request())
    await worker.start()
    await until(lambda: router.health().ready)
    assert await fleet.served_by(ids_request()) == worker.url
    assert metric("workers", state="up", grade="matched") == 1


async def test_each_new_cause_of_an_outage_is_logged_once(fleet, caplog):
    worker = await fleet.add(FakeOurs)
    await worker.kill()
    await fleet.route(worker)
    worker.healthy = False
    await worker.start()
    await until(lambda: "HTTP 503" in fleet.row(worker)["detail"])
    await fleet.set_timeout(60)
    assert caplog.text.count("is down: HTTP 503") == 1


async def test_a_request_waits_out_a_restart(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, outage_wait=60)
    await worker.kill()
    await fleet.state(worker, "down")
    waiting = asyncio.create_task(fleet.served_by(ids_request()))
    await until(lambda: router.report()["queued"])
    await worker.start()
    assert await waiting == worker.url


async def test_a_request_that_fails_during_a_check_goes_on_when_the_check_ends(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, health_interval=600, queue_timeout=30)
    worker.faults.append((0, "hang"))
    reading = asyncio.create_task(tokens_of(await router.generate(ids_request())))
    (record,) = router.workers
    worker.thawed.clear()
    record.wake.set()
    await until(lambda: not record.wake.is_set())
    next(iter(record.exchanges)).abort()
    await until(lambda: router.report()["queued"])
    worker.thawed.set()
    assert await reading == continuation([5, 6, 7], 6)


async def test_a_new_boot_id_brings_a_new_record_and_an_empty_cache(fleet, odd):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker)
    await fleet.served_by(ids_request(prompt(1)))
    assert len(router.workers[0].cache.sent)
    worker.renderer, worker.boot_id = odd, "new"
    await until(lambda: fleet.row(worker)["grade"] == "mismatched")
    assert not len(router.workers[0].cache.sent)


async def test_an_unready_worker_keeps_its_streams_and_gets_no_more(fleet):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    router = await fleet.route(first, second)
    first.faults.append((2, "hang"))
    reading = asyncio.create_task(tokens_of(await router.generate(ids_request())))
    first.healthy = False
    await fleet.state(first, "down")
    assert {await fleet.served_by(ids_request([n])) for n in range(3)} == {second.url}
    first.resume.set()
    assert await reading == continuation([5, 6, 7], 6)
    assert len(second.token_requests) == 3


@pytest.mark.parametrize("fault", [500, (0, "cut"), (2, b"data: {not json\n\n")])
async def test_a_worker_that_passes_checks_but_fails_requests_is_ejected(fleet, caplog, fault):
    bad, good = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    await fleet.route(bad, good, policy="round-robin")
    bad.faults.extend([fault] * 3)
    for _ in range(3):
        await fleet.state(bad, "up")
        await fleet.served_by(ids_request())
    assert len(good.token_requests) == 3
    await until(lambda: "failed 3 requests in a row" in caplog.text)
    await fleet.state(bad, "up")
    assert await fleet.served_by(ids_request()) == bad.url


async def relayed(fleet):
    reply = await fleet.router.generate(fleet.chat(stream=True))
    return reply.headers["x-render-worker"], b"".join([data async for data in reply.body])


async def test_a_worker_that_fails_a_relayed_stream_gets_nothing_until_it_is_checked(fleet, odd):
    bad, good = await fleet.add(FakeOurs, odd), await fleet.add(FakeOurs, odd)
    good.other_load = 100
    await fleet.route(bad, good, policy="least-loaded", health_interval=600)
    bad.faults.append((1, FAILURE))
    bad.stalled_path, before = LOAD_PATH, metric("retries_total", reason="failed")
    url, data = await relayed(fleet)
    assert url == bad.url
    assert FAILURE in data
    assert data.endswith(DONE)
    assert [(await relayed(fleet))[0] for _ in range(3)] == [good.url] * 3
    assert metric("retries_total", reason="failed") == before + 1


async def test_a_worker_that_fails_three_relayed_streams_is_ejected(fleet, odd, caplog):
    bad, good = await fleet.add(FakeOurs, odd), await fleet.add(FakeOurs, odd)
    good.other_load = 100
    await fleet.route(bad, good, policy="least-loaded", health_interval=600)
    bad.faults.extend([(1, FAILURE)] * 3)
    for _ in range(3):
        await fleet.state(bad, "up")
        assert (await relayed(fleet))[0] == bad.url
    await until(lambda: fleet.row(bad)["state"] != "checking")
    assert "failed 3 requests in a row" in caplog.text


async def test_a_check_that_began_before_a_failure_does_not_clear_it(fleet, monkeypatch):
    router = await fleet.route(await fleet.add(FakeOurs), health_interval=600)
    (record,) = router.workers
    poll, states = record.known.backend.poll, []

    async def overtaken():
        states.append(record.state)
        report = await poll()
        if len(states) == 1:
            record.doubt("a request failed")
        return report

    monkeypatch.setattr(record.known.backend, "poll", overtaken)
    record.wake.set()
    await until(lambda: len(states) == 2 and record.state == "up")
    assert states == ["up", "checking"]


async def test_failures_at_once_count_as_one_and_any_good_reply_clears_them(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, health_interval=600)
    worker.faults.extend([(0, "hang")] * 3 + [(1, "hang")] * 3)
    streams = [await router.generate(ids_request()) for _ in range(3)]
    (record,) = router.workers
    for exchange in record.exchanges:
        exchange.abort()
    await asyncio.gather(*(anext(aiter(stream)) for stream in streams))
    assert record.failures == 1
    for stream in streams:
        await stream.aclose()  # As a route does at a stop string.
    assert record.failures == 0


async def test_workers_join_and_drain_through_the_file(fleet, tmp_path, caplog):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    listing = tmp_path / "workers"
    listing.write_text(f"# the fleet\n{first.url}\n")
    router = await fleet.route(worker_file=str(listing))
    first.faults.append((2, "hang"))
    reading = asyncio.create_task(tokens_of(await router.generate(ids_request())))

    def replace(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(listing)

    replace("http://[broken\n")
    await until(lambda: "line 1" in caplog.text)
    assert fleet.row(first)["state"] == "up"
    replace(f"{second.url}  # new\n")
    await fleet.state(first, "draining")
    await fleet.state(second, "up")
    assert await fleet.served_by(ids_request()) == second.url
    first.resume.set()
    assert await reading == continuation([5, 6, 7], 6)
    await until(lambda: fleet.row(first) is None)
    assert len(second.token_requests) == 1


async def test_conversations_spread_out_and_then_stay(fleet):
    await fleet.route(*[await fleet.add(FakeOurs) for _ in range(3)], health_interval=600)
    homes = [await fleet.served_by(ids_request(prompt(n))) for n in range(3)]
    assert len(set(homes)) == 3
    for n in (2, 2, 0, 1):
        assert await fleet.served_by(ids_request(prompt(n, 700))) == homes[n]
    assert await fleet.served_by(ids_request(prompt(1), cache_salt="tenant")) != homes[1]


async def test_a_burst_with_one_prefix_stays_together(fleet):
    workers = [await fleet.add(FakeOurs) for _ in range(3)]
    await fleet.route(*workers)
    requests = [ids_request([*prompt(1, 4096), *prompt(n + 2, 20)]) for n in range(12)]
    assert len(set(await asyncio.gather(*map(fleet.served_by, requests)))) == 1


@pytest.mark.parametrize("policy", ["kv", "least-loaded"])
async def test_load_from_other_replicas_counts(fleet, policy):
    busy, idle = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    busy.other_load = 50
    await fleet.route(busy, idle, policy=policy)
    assert fleet.row(busy)["load"]["other_requests"] == 50
    assert {await fleet.served_by(ids_request(prompt(n))) for n in range(4)} == {idle.url}


async def test_own_load_is_not_counted_twice(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker)
    worker.faults.append((1, "hang"))
    stream = await router.generate(ids_request())
    worker.other_load = 2
    await until(lambda: fleet.row(worker)["load"]["other_requests"])
    assert fleet.row(worker)["load"] == {"requests": 1, "prefill_tokens": 3, "other_requests": 2}
    await stream.aclose()


async def test_round_robin_ignores_the_cache(fleet):
    workers = [await fleet.add(FakeOurs) for _ in range(2)]
    await fleet.route(*workers, policy="round-robin")
    served = [await fleet.served_by(ids_request(prompt(1))) for _ in range(4)]
    assert served == [worker.url for worker in workers] * 2


async def test_truncation_reaches_matching_workers_with_the_admin_key(fleet, odd):
    good, other = await fleet.add(FakeOurs), await fleet.add(FakeOurs, odd)
    router = await fleet.route(good, other, worker_api_key="k", worker_admin_key="admin")
    await router.truncate_cache(np.array([1, 2], np.uint32), 1, "salt")
    body = {"token_ids_b64": "AQAAAAIAAAA=", "keep": 1, "cache_salt": "salt"}
    assert (good.truncations, other.truncations) == ([(body, "Bearer admin")], [])
