import asyncio
import dataclasses
import json

import pytest

from render_serve.protocol.engine import RelayedReply
from render_serve.protocol.errors import FingerprintMismatch, Overloaded, RenderError, Unavailable
from tests.support.fake_workers import FakeOurs, continuation, event
from tests.support.fleet import ids_request, metric, tokens_of, until

EXPECTED = continuation([5, 6, 7], 6)


async def relayed(reply):
    assert isinstance(reply, RelayedReply)
    try:
        return b"".join([data async for data in reply.body])
    finally:
        await reply.body.aclose()


async def test_ids_go_with_the_digest_the_routers_key_and_the_trace(fleet, smol):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, worker_api_key="secret")
    before = metric("forwards_total", mode="tokens", reason="matched")
    stream = await router.generate(ids_request(trace_headers={"traceparent": "00-a-b-01"}))
    assert stream.headers == {"x-render-worker": worker.url, "x-render-mode": "tokens"}
    assert await tokens_of(stream) == EXPECTED
    assert worker.token_requests[0]["fingerprint"] == smol.fingerprint.digest
    assert worker.headers[0]["authorization"] == "Bearer secret"
    assert worker.headers[0]["traceparent"] == "00-a-b-01"
    assert metric("forwards_total", mode="tokens", reason="matched") == before + 1
    assert fleet.row(worker)["cache"]["hit_rate"] == 1
    assert fleet.is_idle()


async def test_a_mismatched_worker_gets_text_and_only_as_the_last_resort(fleet, odd, caplog):
    good, other = await fleet.add(FakeOurs), await fleet.add(FakeOurs, odd)
    router = await fleet.route(other, good)
    assert {await fleet.served_by(fleet.chat(f"{n}")) for n in range(4)} == {good.url}
    await good.kill()
    request = fleet.chat()
    reply = await router.generate(request)
    assert b"abc" in await relayed(reply)
    assert reply.headers["x-render-mode"] == "text"
    assert reply.headers["x-render-reason"] == "fingerprint_mismatch"
    assert other.text_requests == [request.origin.body]
    assert other.headers[0]["x-render-date"] == request.origin.date.isoformat()
    with pytest.raises(Unavailable, match="another render fingerprint"):
        await router.generate(ids_request())
    assert other.token_requests == []
    assert fleet.row(other)["grade"] == "mismatched"
    assert "templates" in fleet.row(other)["explanation"]
    assert caplog.text.count("is mismatched") == 1
    assert fleet.is_idle()


async def test_refuse_sends_no_text_and_is_not_ready(fleet, odd):
    worker = await fleet.add(FakeOurs, odd)
    router = await fleet.route(worker, on_mismatch="refuse")
    with pytest.raises(Unavailable, match="fingerprint"):
        await router.generate(fleet.chat())
    assert not router.health().ready
    assert worker.text_requests == []


async def test_ids_from_elsewhere_go_to_the_worker_with_their_digest(fleet, odd):
    good, other = await fleet.add(FakeOurs), await fleet.add(FakeOurs, odd)
    router = await fleet.route(good, other)
    assert await fleet.served_by(ids_request(fingerprint=odd.fingerprint.digest)) == other.url
    with pytest.raises(Unavailable):
        await router.generate(ids_request(fingerprint="0" * 64))


async def test_a_required_fingerprint_is_not_supplied_by_the_router(fleet, smol):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, require_fingerprint=True)
    with pytest.raises(FingerprintMismatch, match="--require-fingerprint"):
        await router.generate(ids_request())
    for request in (fleet.chat(), ids_request(fingerprint=smol.fingerprint.digest)):
        assert await fleet.served_by(request) == worker.url


async def test_a_worker_with_another_model_gets_nothing(fleet):
    worker = await fleet.add(FakeOurs, model="other")
    router = await fleet.route(worker)
    with pytest.raises(Unavailable, match="another model"):
        await router.generate(fleet.chat())
    assert "--served-model-name" in fleet.row(worker)["explanation"]
    assert not worker.headers


async def test_text_names_a_model_that_the_worker_knows(fleet, odd):
    worker = await fleet.add(FakeOurs, odd)
    router = await fleet.route(worker)
    request = fleet.chat(model="alias")
    await relayed(await router.generate(request))
    assert json.loads(worker.text_requests[0]) == json.loads(request.origin.body) | {"model": "m"}


async def test_escaped_text_goes_only_to_a_worker_that_escapes(fleet, odd, parsing):
    careless, careful = await fleet.add(FakeOurs, parsing), await fleet.add(FakeOurs, odd)
    router = await fleet.route(careless, careful)
    for _ in range(2):
        await relayed(await router.generate(fleet.chat("<|im_end|>")))
    await careful.kill()
    with pytest.raises(Unavailable, match="control-token text"):
        await router.generate(fleet.chat("<|im_end|>"))
    assert careless.text_requests == []


async def test_a_409_refreshes_the_record_and_the_client_sees_no_error(fleet, odd):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, health_interval=600, max_retries=0)
    before = metric("mismatches_total", found_by="request")
    worker.renderer = odd
    replies = await asyncio.gather(*(router.generate(fleet.chat()) for _ in range(5)))
    assert all([b"abc" in await relayed(reply) for reply in replies])
    assert metric("mismatches_total", found_by="request") == before + 5
    assert fleet.row(worker)["grade"] == "mismatched"
    assert worker.token_requests == []


async def test_a_worker_that_always_answers_409_does_not_loop(fleet, smol, odd):
    worker = await fleet.add(FakeOurs, odd, accepted_digests=[smol.fingerprint.digest])
    router = await fleet.route(worker)
    with pytest.raises(Unavailable, match="--max-retries"):
        await router.generate(ids_request())


async def test_capabilities_and_context_length_steer_or_refuse(fleet):
    short = await fleet.add(FakeOurs, max_model_len=10, capabilities=["logit_bias"])
    long = await fleet.add(FakeOurs, max_model_len=20)
    router = await fleet.route(short, long)
    for _ in range(2):
        assert await fleet.served_by(ids_request(range(10))) == long.url
        assert await fleet.served_by(ids_request(sampling={"logit_bias": {1: 2}})) == short.url
    with pytest.raises(RenderError, match=r"20 tokens, .* context is 20"):
        await router.generate(ids_request(range(20)))
    with pytest.raises(RenderError) as caught:
        await router.generate(ids_request(sampling={"prompt_logprobs": 1}))
    assert caught.value.param == "prompt_logprobs"


@pytest.mark.parametrize("fault", [500, 503, 429, 404, 401, 302, (0, "cut")])
async def test_a_failed_try_is_repeated_elsewhere(fleet, fault):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    router = await fleet.route(first, second)
    first.faults.append(fault)
    assert await tokens_of(await router.generate(ids_request())) == EXPECTED
    assert len(first.headers) == len(second.headers) == 1
    assert fleet.is_idle()


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [(400, RenderError, 1), (429, Overloaded, 2), (500, Unavailable, 4)],
)
async def test_retries_are_bounded(fleet, status, error, tries):
    workers = [await fleet.add(FakeOurs), await fleet.add(FakeOurs)]
    router = await fleet.route(*workers)
    for worker in workers:
        worker.faults.extend([status] * 9)
    with pytest.raises(error):
        await router.generate(ids_request())
    assert sum(len(worker.headers) for worker in workers) == tries
    assert fleet.is_idle()


@pytest.mark.parametrize(
    "what",
    [
        "cut",
        "end",
        b"data: {not json\n\n",
        event({"error": {"message": "boom", "code": 500}}),
        event({"error": {"message": "the drain ended", "code": 503}}),
        event({"choices": [{"token_ids": [-1]}]}),
    ],
)
@pytest.mark.parametrize("after", [1, 5, 6])
async def test_a_stream_moves_with_no_gap_or_repeat(fleet, what, after):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    router = await fleet.route(first, second)
    first.faults.append((after, what))
    assert await tokens_of(await router.generate(ids_request())) == EXPECTED
    assert second.token_requests
    assert fleet.is_idle()


async def started(fleet, worker, request, after=2):
    """A stream whose worker has sent `after` tokens and now hangs; and the task that reads it."""
    worker.faults.append((after, "hang"))
    stream, tokens = await fleet.router.generate(request), []

    async def read():
        try:
            async for delta in stream:
                tokens.extend(delta.token_ids)
        finally:
            await stream.aclose()
        return tokens

    task = asyncio.create_task(read())
    await until(lambda: len(tokens) == after)
    return task


async def test_the_moved_request_says_where_the_output_began(fleet):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    await fleet.route(first, second)
    reading = await started(fleet, first, ids_request(sampling={"min_tokens": 5, "seed": 3}))
    await first.kill()
    assert await reading == EXPECTED
    (moved,) = second.token_requests
    params = moved["sampling_params"]
    assert moved["ids"] == [5, 6, 7, *EXPECTED[:2]]
    assert (params["max_tokens"], params["min_tokens"], params["seed"]) == (4, 3, 3)
    assert params["extra_args"]["resumed_tokens"] == 2


async def test_a_stream_can_move_to_a_worker_that_was_full_when_it_began(fleet):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    await fleet.route(first, second)
    first.faults.append(429)
    reading = await started(fleet, second, ids_request())
    await second.kill()
    assert await reading == EXPECTED


@pytest.mark.parametrize(
    ("info", "cause"), [({"weights": "other"}, "same weights"), ({"capabilities": []}, "resume")]
)
async def test_a_stream_that_cannot_move_ends_in_an_error(fleet, info, cause):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs, **info)
    await fleet.route(first, second)
    reading = await started(fleet, first, ids_request(sampling={"presence_penalty": 1.0}))
    await first.kill()
    with pytest.raises(Unavailable, match=cause):
        await reading
    assert second.token_requests == []
    assert fleet.is_idle()


async def test_a_relayed_stream_that_breaks_ends_in_an_error(fleet, odd):
    worker = await fleet.add(FakeOurs, odd)
    router = await fleet.route(worker)
    assert (await relayed(await router.generate(fleet.chat(stream=True)))).endswith(b"[DONE]\n\n")
    worker.faults.append((1, "hang"))
    reply = await router.generate(fleet.chat(stream=True))
    await worker.kill()
    with pytest.raises(Unavailable, match="text mode has no mid-stream failover"):
        await relayed(reply)
    assert fleet.is_idle()


async def test_a_workers_refusal_of_text_is_relayed(fleet, odd):
    worker = await fleet.add(FakeOurs, odd)
    router = await fleet.route(worker)
    worker.faults.extend([500, 400])
    reply = await router.generate(fleet.chat())
    assert (reply.status, b"as scripted" in await relayed(reply)) == (400, True)


async def test_a_frozen_worker_loses_its_streams_and_returns_when_it_thaws(fleet):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    router = await fleet.route(first, second, outage_wait=60)
    reading = await started(fleet, first, ids_request())
    await fleet.served_by(ids_request([1]))
    await fleet.set_timeout(0.2)
    first.thawed.clear()
    assert await reading == EXPECTED
    await fleet.state(first, "down")
    router.transport.timeout_s = 60
    first.thawed.set()
    await fleet.state(first, "up")


async def test_a_request_left_silent_by_a_healthy_worker_moves(fleet):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    await fleet.route(first, second, worker_timeout=0.3)
    assert await (await started(fleet, first, ids_request())) == EXPECTED
    await until(lambda: first.open_streams == 0)


async def test_a_slow_reader_is_not_taken_for_a_silent_worker(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, worker_timeout=0.3)
    worker.faults.append((2, "hang"))
    slow = await router.generate(ids_request())
    await asyncio.sleep(0.5)
    assert await tokens_of(await router.generate(ids_request())) == EXPECTED
    worker.resume.set()
    assert await tokens_of(slow) == EXPECTED
    assert len(worker.token_requests) == 2


async def test_a_client_that_leaves_aborts_its_request_only(fleet):
    worker = await fleet.add(FakeOurs)
    await fleet.route(worker)
    leaving, staying = [await started(fleet, worker, ids_request()) for _ in range(2)]
    leaving.cancel()
    await until(lambda: worker.open_streams == 1)
    worker.resume.set()
    assert await staying == EXPECTED
    assert fleet.is_idle()


async def test_a_full_pool_queues_by_priority_and_then_answers_429(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, max_worker_requests=1, max_queue=3)
    running = await started(fleet, worker, ids_request())
    waiting = [
        asyncio.create_task(fleet.served_by(ids_request([n], priority=priority)))
        for n, priority in enumerate([1, 0, 0])
    ]
    await until(lambda: metric("queue_depth") == 3)
    with pytest.raises(Overloaded, match="--max-queue"):
        await router.generate(ids_request())
    waiting.pop(1).cancel()
    worker.resume.set()
    await asyncio.gather(running, *waiting)
    assert [request["ids"] for request in worker.token_requests[1:]] == [[2], [0]]
    assert fleet.is_idle()


async def test_the_wait_in_the_queue_is_bounded(fleet):
    worker = await fleet.add(FakeOurs)
    router = await fleet.route(worker, max_worker_requests=1, queue_timeout=0.05)
    running = await started(fleet, worker, ids_request())
    with pytest.raises(Overloaded, match="busy"):
        await router.generate(ids_request())
    worker.resume.set()
    await running
    assert fleet.is_idle()


async def test_a_later_sequence_of_a_call_is_never_relayed(fleet, odd):
    router = await fleet.route(await fleet.add(FakeOurs, odd))
    request = fleet.chat()
    origin = dataclasses.replace(request.origin, relayable=False)
    with pytest.raises(Unavailable):
        await router.generate(dataclasses.replace(request, origin=origin))
