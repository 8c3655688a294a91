"""The router's line in the access log and its spans, as requests queue, move and split."""

import asyncio
import dataclasses

import pytest

from render_serve.api import app, tracing
from render_serve.router.render_services import RenderServices
from tests.support.dialects import CHAT, SIMPLE
from tests.support.fake_vllm import FakeNixlVllm
from tests.support.fake_workers import FakeOurs, event
from tests.support.fleet import metric, until
from tests.support.scripted_engine import make_service, serving
from tests.support.telemetry import (
    CALLER_ID,
    TRACE_ID,
    TRACED,
    AccessLog,
    client_of,
    collecting,
    router_service,
    stream_errors,
)

BODY = SIMPLE[CHAT] | {"max_tokens": 6}
STREAM = BODY | {"stream": True}


@pytest.fixture
def log():
    with AccessLog() as log:
        yield log


@pytest.fixture
def connect(fleet, smol):
    async def connect(*workers, **options):
        return client_of(router_service(await fleet.route(*workers, **options), smol))

    return connect


@pytest.fixture
def spans(monkeypatch):
    """Traces the servers that the test makes. Calling it, once, collects their spans."""
    monkeypatch.setattr(tracing, "_FLUSH_S", 60)
    started = []
    with collecting() as collector:

        def start(_, role):
            started.append(tracing.Tracing(tracing.exporter_for(collector.address), role))
            return started[-1]

        def collect():
            while started:
                started.pop().close()
            return collector

        monkeypatch.setattr(app, "start_tracing", start)
        yield collect
        collect()


def parent_at(worker):
    version, trace, parent, flags = worker.headers[-1]["traceparent"].split("-")
    assert (version, trace, int(flags, 16) & 1) == ("00", TRACE_ID, 1)
    return parent


async def test_several_sequences_are_not_several_tries(fleet, connect, log):
    workers = [await fleet.add(FakeOurs) for _ in range(2)]
    client, waits = await connect(*workers), metric("queue_seconds_count")
    reply = await client.post(CHAT, json=BODY | {"n": 3})
    prompt = reply.json()["usage"]["prompt_tokens"]
    fields = ("model", "mode", "reason", "tries", "prompt_tokens", "cached_tokens", "output_tokens")
    assert log.last(*fields, "finish") == ("m", "tokens", None, None, prompt, 3, 18, "length")
    used = {worker.url for worker in workers if worker.token_requests}
    assert sorted(log.lines[-1]["worker"].split(",")) == sorted(used)
    assert metric("queue_seconds_count") - waits == 3


async def test_the_wait_for_a_worker_is_queue_time(fleet, connect, log, monkeypatch):
    now = [1.0]
    for module in ("timeline", "guard"):
        monkeypatch.setattr(f"render_serve.api.{module}.perf_counter", lambda: now[0])
    worker = await fleet.add(FakeOurs)
    client, before = await connect(worker, max_worker_requests=1), metric("queue_seconds_sum")
    worker.faults.append((1, "hang"))
    first = asyncio.create_task(client.post(CHAT, json=BODY))
    await until(lambda: worker.open_streams)
    second = asyncio.create_task(client.post(CHAT, json=BODY))
    await until(lambda: fleet.router.report()["queued"])
    now[0] += 2
    worker.resume.set()
    await asyncio.gather(first, second)
    assert sorted(line["queue_ms"] for line in log.lines) == [0, 2000]
    assert metric("queue_seconds_sum") - before == pytest.approx(2)


async def test_a_failover_shows_both_tries(fleet, connect, log, spans):
    workers = [await fleet.add(FakeOurs) for _ in range(2)]
    client, before = await connect(*workers), stream_errors()
    workers[1].faults = workers[0].faults
    workers[0].faults.append((2, "cut"))
    reply = await client.post(CHAT, json=STREAM, headers=TRACED)
    failed, served = sorted(workers, key=lambda w: w.url != reply.headers["x-render-worker"])
    assert log.last("worker", "tries", "output_tokens", "finish") == (served.url, 2, 6, "length")
    assert stream_errors() == before

    got = spans()
    (root,), tries = got.named(f"POST {CHAT}"), got.named("try")
    children = sorted((s for s in got.spans if s.parent == root.id), key=lambda s: s.name)
    assert [s.name for s in children] == ["decode", "queue", "queue", "render", "try", "try"]
    assert all(root.start <= s.start <= s.end <= root.end for s in children)
    assert (root.parent, root.failed) == (CALLER_ID, False)
    assert [(s.id, s.attributes["render_serve.server"], s.failed) for s in tries] == [
        (parent_at(failed), failed.url, True),
        (parent_at(served), served.url, False),
    ]
    assert tries[0].attributes["error.type"] == "broken"


async def test_text_mode_says_why_and_counts_only_what_the_worker_does(
    fleet, connect, log, spans, odd
):
    worker = await fleet.add(FakeOurs, odd)
    client = await connect(worker, max_retries=0)
    reply = await client.post(CHAT, json=STREAM, headers=TRACED)
    why = reply.headers["x-render-reason"]
    assert log.last("worker", "mode", "reason") == (worker.url, "text", why)
    assert log.last("prompt_tokens", "output_tokens") == (None, None)
    assert "ttft_ms" in log.lines[-1]
    assert [parent_at(worker)] == [span.id for span in spans().named("try")]

    usage = {"prompt_tokens": 40, "completion_tokens": 2}
    worker.faults.append((2, event({"choices": [], "usage": usage})))
    await client.post(CHAT, json=STREAM)
    assert log.last("prompt_tokens", "cached_tokens", "output_tokens") == (40, None, 2)
    await client.post(CHAT, json=BODY)
    assert log.last("mode", "ttft_ms") == ("text", None)
    worker.faults.append(429)
    await client.post(CHAT, json=BODY)
    assert log.last("status", "mode", "prompt_tokens") == (429, "text", None)


@pytest.mark.parametrize("status", [400, 500, 503])
@pytest.mark.parametrize("mode", ["tokens", "text"])
async def test_a_stream_that_a_worker_fails_is_counted_once(fleet, connect, log, odd, mode, status):
    worker = await fleet.add(FakeOurs, *[odd] * (mode == "text"))
    client, before = await connect(worker, max_retries=0), stream_errors()
    fault = event({"error": {"message": "SECRET", "code": status}})
    worker.faults.append((1, "cut" if status == 503 else fault))
    await client.post(CHAT, json=STREAM)
    assert log.last("status", "mode", "finish") == (200, mode, "error")
    # Only in text mode does the client get the worker's own 500.
    assert stream_errors() - before == {503 if (mode, status) == ("tokens", 500) else status: 1}


async def test_a_prefill_leg_is_part_of_its_try(fleet, connect, log, spans, smol):
    prefill, decode = [await fleet.add(FakeNixlVllm) for _ in range(2)]
    roles = (f"{prefill.url},role=prefill", f"{decode.url},role=decode")
    client = await connect(*(f"{role},digest={smol.digest}" for role in roles), split_min_tokens=8)
    await client.post(CHAT, json=BODY, headers=TRACED)
    assert log.last("worker", "prefill_worker", "tries") == (decode.url, prefill.url, None)
    assert "prefill_ms" in log.lines[-1]
    (leg,), (attempt,) = map(spans().named, ("prefill", "try"))
    assert (parent_at(prefill), parent_at(decode), leg.parent) == (leg.id, attempt.id, attempt.id)


async def test_a_render_services_spans_lie_under_the_routers(fleet, smol, spans):
    router = await fleet.route(await fleet.add(FakeOurs))
    with serving(make_service(smol)) as url:
        pool = RenderServices([url], router.transport)
        service = dataclasses.replace(router_service(router, smol), render_pool=pool)
        await client_of(service).post(CHAT, json=BODY)
    got = spans()
    by_id, span, names = {span.id: span for span in got.spans}, got.named("render")[-1], []
    while span:
        names.append(span.name)
        span = by_id.get(span.parent)
    assert names == ["render", f"POST {CHAT}/render", "render service", "render", f"POST {CHAT}"]
