"""The access log's fields, and the time between tokens."""

import logging
import random
import re

import httpx
import pytest
from prometheus_client import REGISTRY, Histogram

from render_serve.api import guard, metrics, timeline
from render_serve.api.logs import LineFormatter
from render_serve.protocol.errors import Overloaded, RenderError, Unavailable
from tests.support.dialects import CHAT, COMPLETIONS, SIMPLE
from tests.support.fake_workers import GENERATE
from tests.support.processes import wait_until
from tests.support.scripted_engine import HANG, ScriptedEngine, make_service, serving
from tests.support.telemetry import AccessLog, client_of, stream_errors

GAPS = "render_serve_inter_token_latency_seconds"
COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")
IDS = {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 9}}


@pytest.fixture
def log():
    with AccessLog() as log:
        yield log


@pytest.fixture
def engine(smol):
    return ScriptedEngine(smol, respond=lambda request: [100, 101, 102])


@pytest.fixture
def client(smol, engine):
    return client_of(make_service(smol, engine, access_log=True))


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    for module in (timeline, guard):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return now


def gaps():
    samples = metrics.INTER_TOKEN_SECONDS.collect()[0].samples
    return {sample.labels.get("le", sample.name[len(GAPS) :]): sample.value for sample in samples}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [*SIMPLE.items(), (GENERATE, IDS)])
async def test_every_api_logs_its_counts_and_times(client, engine, log, path, body, stream):
    engine.cached_tokens, before = 1, gaps()["_count"]
    assert (await client.post(path, json=body | {"stream": stream})).status_code == 200
    prompt = len(engine.requests[0].token_ids)
    assert log.last("model", *COUNTS, "finish") == ("m", prompt, 1, 4, "stop")
    assert {"ttft_ms", "decode_ms"} <= log.lines[-1].keys()
    assert ("render_ms" in log.lines[-1]) == (path != GENERATE)
    assert gaps()["_count"] - before == 3


async def test_a_batch_counts_each_prompt_once_and_each_sequence_apart(client, engine, log):
    engine.cached_tokens, before = 1, gaps()["_count"]
    engine.say([100])
    body = {"prompt": [[5, 6], [7, 8, 9]], "n": 2, "max_tokens": 3}
    usage = (await client.post(COMPLETIONS, json=body)).json()["usage"]
    assert log.last(*COUNTS, "finish") == (5, 2, 11, "length,stop")
    assert usage["completion_tokens"] == 11
    assert gaps()["_count"] - before == 11 - 4


async def test_what_is_not_known_is_left_out(client, engine, log):
    engine.cached_tokens = None
    await client.post(CHAT, json=SIMPLE[CHAT])
    assert not {"cached_tokens", "worker", "tries", "error_type"} & log.lines[-1].keys()
    prompt = log.lines[-1]["prompt_tokens"]
    engine.say(Overloaded("SECRET"))
    await client.post(CHAT, json=SIMPLE[CHAT])
    assert log.last(*COUNTS, "ttft_ms", "error_type") == (prompt, None, None, None, "Overloaded")
    await client.post(f"{CHAT}/render", json=SIMPLE[CHAT])
    assert log.last("model", *COUNTS, "finish") == ("m", prompt, None, None, None)
    await client.get("/v1/models")
    assert list(log.lines[-1]) == ["method", "path", "status", "ms"]


async def test_polls_are_logged_only_for_debugging_or_when_they_fail(smol, engine, log):
    client = client_of(make_service(smol, engine, access_log=True, api_key="k"))
    for level in ("INFO", "DEBUG"):
        guard.logger.setLevel(level)
        for path in ("/health", "/ready", "/metrics"):
            await client.get(path, headers={"x-api-key": "k"})
        await client.get("/metrics")
    assert [line["status"] for line in log.lines] == [401, 200, 200, 200, 401]


async def test_a_stream_that_fails_is_logged_without_the_flag(smol, engine, log):
    client = client_of(make_service(smol, engine))
    await client.post(CHAT, json=SIMPLE[CHAT] | {"stream": True})
    assert not log.lines
    engine.say([100, 101, Unavailable("SECRET")])
    await client.post(CHAT, json=SIMPLE[CHAT] | {"stream": True})
    assert log.last("status", "output_tokens", "finish") == (200, 2, "error")
    assert "SECRET" not in str(log.lines)


@pytest.mark.parametrize(("path", "body"), [*SIMPLE.items(), (GENERATE, IDS)])
async def test_a_streams_error_is_counted_by_the_status_that_it_hides(
    client, engine, log, path, body
):
    errors = {400: RenderError("x"), 429: Overloaded("x"), 500: KeyError(), 503: Unavailable("x")}
    for status, error in errors.items():
        before = stream_errors()
        assert status in before  # Or Prometheus would miss the first.
        for script, stream in (([100, error], False), (error, True), ([100, error], True)):
            assert stream_errors() == before
            engine.say(script)
            await client.post(path, json=body | {"stream": stream})
        assert [line["status"] for line in log.lines[-3:]] == [status, status, 200]
        assert set(log.levels[-3:]) == {"WARNING" if status >= 500 else "INFO"}
        assert stream_errors() - before == {status: 1}


async def test_an_overflow_that_is_told_in_a_stream_stays_the_callers_fault(client, log):
    before, body = stream_errors(), {"input": "word " * 20_000, "stream": True}
    await client.post("/v1/responses", json=body)
    assert log.last("status", "error_type") == (200, "ContextOverflow")
    assert stream_errors() - before == {400: 1}


def test_a_client_that_leaves_is_named(smol, engine, log):
    engine.say(["Hello", HANG])
    with serving(make_service(smol, engine, access_log=True)) as url:
        with httpx.stream("POST", url + CHAT, json=SIMPLE[CHAT] | {"stream": True}) as reply:
            next(line for line in reply.iter_lines() if "Hello" in line)
        wait_until(lambda: log.lines)
    assert log.last("status", "output_tokens", "finish") == (200, 1, "client_left")


@pytest.mark.parametrize("logprobs", [False, True])
async def test_tokens_that_come_together_share_their_wait(client, engine, log, clock, logprobs):
    async def generate(request, admit=engine.generate):
        clock[0] += 0.5
        stream = await admit(request)
        make = stream._delta

        def delta(*args):
            clock[0] += 0.25
            return make(*args)

        stream._delta = delta
        return stream

    engine.generate, engine.chunk, before = generate, 4, gaps()
    engine.say(list(range(100, 111)))
    await client.post(CHAT, json=SIMPLE[CHAT] | {"max_tokens": 20, "logprobs": logprobs})
    assert log.last("ms", "ttft_ms", "decode_ms") == (1250, 750, 500)
    grown = {key: value - before[key] for key, value in gaps().items()}
    assert (grown["0.05"], grown["0.075"], grown["_count"]) == (0, 8, 8)
    assert grown["_sum"] == pytest.approx(0.5)


def test_the_cache_break_is_logged_as_one_field(smol, engine, caplog):
    caplog.set_level(logging.INFO, "render_serve")
    caplog.handler.setFormatter(LineFormatter(as_json=False))
    engine.headers = {"x-render-cache-break": "messages[0]; lost=32; cause=client"}
    with serving(make_service(smol, engine, access_log=True)) as url:
        httpx.post(url + CHAT, json=SIMPLE[CHAT])
    assert ' cache_break="messages[0]; lost=32; cause=client" ' in caplog.text


@pytest.mark.parametrize("value", ['"open', "a=b", "a status=200", "a\xa0b"])
def test_a_callers_value_cannot_pass_for_other_fields(value):
    record = logging.makeLogRecord({"name": "render_serve", "fields": {"path": value, "ms": 1}})
    line = LineFormatter(as_json=False).format(record)
    assert re.fullmatch(r'[^=]* path="([^"\\]|\\.)+" ms=1', line)


def test_a_tally_shows_what_the_librarys_histogram_would():
    rng, bounds = random.Random(0), (0.001, 0.25, 1, 60)
    tally, plain = metrics.Tally("h", "", bounds), Histogram("h", "", buckets=bounds, registry=None)
    REGISTRY.unregister(tally)
    for value in (*bounds, *(10 ** rng.uniform(-4, 3) for _ in range(200))):
        tally.observe(value * (count := rng.choice((1, 2, 4))), count)
        for _ in range(count):
            plain.observe(value)
    ours, theirs = (
        {(s.name, s.labels.get("le")): s.value for s in each.collect()[0].samples}
        for each in (tally, plain)
    )
    del theirs["h_created", None]
    assert ours == pytest.approx(theirs)


def test_a_request_keeps_only_so_many_stages():
    record = timeline.Timeline()
    for _ in range(3000):
        record.begin("queue")
        record.visit("try", "http://worker")
    assert len(record.stages) == 2048
