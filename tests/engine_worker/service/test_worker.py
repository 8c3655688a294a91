import asyncio
import datetime
import socket
import threading
from dataclasses import replace

import pytest
import torch
from prometheus_client import REGISTRY

from render_serve.engine_worker.service import host, step_loop
from render_serve.protocol.engine import Origin, StructuredOutputs
from render_serve.protocol.errors import FingerprintMismatch, Overloaded, RenderError, Unavailable
from tests.support.engines import as_on_a_gpu, generate, request, run, tiny_engine
from tests.support.fleet import tokens_of
from tests.support.processes import wait_until

ENDLESS = request([5, 6], max_tokens=None, ignore_eos=True)


class Brake:
    """Holds the engine's thread inside its next step."""

    def __init__(self, engine):
        self.reached, self.released, self.error = threading.Event(), threading.Event(), None
        self._step, engine.step = engine.step, self

    def __call__(self):
        self.reached.set()
        assert self.released.wait(60)
        if self.error:
            raise self.error
        return self._step()


async def test_concurrent_streams_equal_the_cores_output(start):
    requests = [request(range(10, 12 + n), logprobs=1, ignore_eos=True) for n in range(5)]
    worker = await start(tiny_engine())
    results = await asyncio.gather(*(generate(worker, one) for one in requests))
    assert [r.tokens for r in results] == [r.tokens for r in run(tiny_engine(), *requests)]
    assert all([item.chosen.token_id for item in r.logprobs] == r.tokens for r in results)


async def test_a_slow_reader_delays_nobody_and_then_gets_everything_at_once(start):
    worker, one = await start(tiny_engine()), request([5, 6], logprobs=0, prompt_logprobs=0)
    unread = await worker.generate(one)
    other = await generate(worker, one)
    (delta,) = [delta async for delta in unread]
    assert (delta.token_ids, delta.finish_reason) == (other.tokens, "length")
    assert (len(delta.logprobs), len(delta.prompt_logprobs), delta.cached_tokens) == (8, 2, 0)


async def test_closing_a_stream_frees_its_blocks(start):
    engine = tiny_engine(500)
    worker = await start(engine, name="closing")
    stream = await worker.generate(ENDLESS)
    await anext(aiter(stream))
    await stream.aclose()
    await stream.aclose()
    await worker.snapshot()  # It takes its turn after the abort.
    assert not engine.busy
    assert (worker.load()["running"], worker.load()["kv_usage"]) == (0, 0)
    labels = {"model_name": "closing", "engine": "0", "finished_reason": "abort"}
    assert REGISTRY.get_sample_value("vllm:request_success_total", labels) == 1


async def test_only_known_digests_pass(start):
    lenient, strict = (
        await start(tiny_engine()),
        await start(tiny_engine(), require_fingerprint=True),
    )
    for worker, digest in ((lenient, "ours"), (lenient, None), (strict, "ours")):
        assert (await generate(worker, request([5], fingerprint=digest))).tokens
    for worker, digest in ((lenient, "theirs"), (lenient, ""), (strict, None)):
        with pytest.raises(FingerprintMismatch):
            await worker.generate(request([5], fingerprint=digest))
    origin = Origin(path="/", body=b"", date=datetime.date(2025, 1, 1), features=frozenset())
    assert (await generate(strict, replace(request([5]), origin=origin))).tokens


async def test_a_bad_request_disturbs_no_other(start):
    worker = await start(tiny_engine())
    running = asyncio.create_task(generate(worker, request([5, 6], ignore_eos=True)))
    await asyncio.sleep(0)
    with pytest.raises(RenderError, match="outside the vocabulary"):
        await worker.generate(request([999]))
    assert len((await running).tokens) == 8


async def test_load_overload_and_health_answer_during_a_step(start):
    engine, now = tiny_engine(max_num_seqs=1), [0.0]
    brake = Brake(engine)
    worker = await start(engine, "busy", lambda: now[0], max_num_queued_seqs=1, step_timeout=5)
    streams = [await worker.generate(request([5, 6, 7])) for _ in range(2)]
    await asyncio.to_thread(brake.reached.wait)
    with pytest.raises(Overloaded, match="--max-num-queued-seqs"):
        await worker.generate(request([5]))
    assert (worker.load()["waiting"], worker.load()["waiting_tokens"]) == (2, 6)
    labels = {"model_name": "busy", "engine": "0"}
    assert REGISTRY.get_sample_value("vllm:num_requests_waiting", labels) == 2
    assert worker.health().alive
    now[0] = 6.0
    assert not worker.health().alive
    brake.released.set()
    tokens = [token for stream in streams async for delta in stream for token in delta.token_ids]
    assert worker.health().alive
    assert REGISTRY.get_sample_value("vllm:generation_tokens_total", labels) == len(tokens)
    assert REGISTRY.get_sample_value("vllm:prompt_tokens_total", labels) == 6


async def test_a_step_that_runs_out_of_memory_names_the_flag(start, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError

    engine = tiny_engine()
    monkeypatch.setattr(engine.model, "forward", full)
    worker = await start(engine)
    with pytest.raises(Unavailable, match="out of memory on cpu: lower --kv-cache-memory-bytes"):
        await generate(worker, ENDLESS)
    assert "--max-num-batched-tokens" in worker.health().detail


async def test_a_dead_engine_fails_health_and_everything_that_waits_for_it(start):
    engine = tiny_engine()
    brake = Brake(engine)
    worker = await start(engine)
    running = asyncio.create_task(generate(worker, ENDLESS))
    await asyncio.to_thread(brake.reached.wait)
    snapshot = asyncio.create_task(worker.snapshot())
    await asyncio.sleep(0)
    brake.error = MemoryError()
    brake.released.set()
    for work in (running, snapshot, worker.generate(ENDLESS), worker.snapshot()):
        with pytest.raises(Unavailable, match="the engine has failed: MemoryError"):
            await work
    assert worker.health()[:2] == (False, False)


async def test_steps_that_overlap_serve_and_abort_as_others_do(start, threads):
    requests = [request(range(10, 12 + n), max_tokens=1 + n, ignore_eos=True) for n in range(5)]
    as_on_a_gpu(engine := tiny_engine(500))
    worker = await start(engine)
    endless = await worker.generate(ENDLESS)
    results = await asyncio.gather(*(generate(worker, one) for one in requests))
    assert [r.tokens for r in results] == [r.tokens for r in run(tiny_engine(), *requests)]
    await endless.aclose()
    await worker.snapshot()
    assert (worker.load()["kv_usage"], worker.health().alive) == (0, True)
    side = threads[worker].host
    assert not any([side._parts, side._jobs, side._preparing, side._steps._numbers])


async def test_a_caller_that_leaves_before_its_verdict_leaves_nothing(start, threads):
    worker = await start(engine := tiny_engine(500))
    leaving = asyncio.create_task(worker.generate(ENDLESS))
    await asyncio.sleep(0)
    leaving.cancel()
    await generate(worker, request([5]))
    await worker.snapshot()
    assert (engine.busy, worker.load()["waiting"], threads[worker].host._parts) == (False, 0, {})


async def test_the_engine_stops_for_a_reader_that_is_far_behind(start, threads, monkeypatch):
    monkeypatch.setattr(step_loop, "_MOST_UNREAD_BYTES", 1000)
    one = request([5, 6], max_tokens=100, ignore_eos=True, logprobs=20)
    brake = Brake(engine := tiny_engine())
    worker = await start(engine, step_timeout=0.1)
    far_end = threads[worker].far_end
    far_end._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    stream = await worker.generate(one)
    brake.released.set()
    wait_until(lambda: far_end.backlog > 1000)  # It holds this loop, which then reads nothing.
    assert (far_end.backlog < 2000, engine.busy) == (True, True)
    assert await tokens_of(stream) == run(tiny_engine(), one)[0].tokens


async def test_a_snapshot_in_pieces_is_of_one_moment(start, monkeypatch):
    worker = await start(tiny_engine(14))
    await generate(worker, request(range(10, 50), max_tokens=1))
    whole = await worker.snapshot()
    monkeypatch.setattr(host, "_SNAPSHOT_BLOCKS", 1)
    pieces, _ = await asyncio.gather(worker.snapshot(), generate(worker, request(range(60, 100))))
    assert pieces == whole != await worker.snapshot()


async def test_snapshots_are_sent_one_after_another(start, monkeypatch):
    worker, held = await start(tiny_engine(14)), []
    await generate(worker, request(range(10, 50), max_tokens=1))
    monkeypatch.setattr(host, "_SNAPSHOT_BLOCKS", 1)

    def note(future, error):
        held.append(sum(len(question.blocks) for question in worker._questions.values()))
        future.set_result(error)

    monkeypatch.setattr("render_serve.engine_worker.service.worker._resolve", note)
    first, *others = await asyncio.gather(*(worker.snapshot() for _ in range(3)))
    assert (held, others) == ([0, 0, 0], [first, first])


async def test_a_schema_too_deep_to_send_is_a_400(start):
    worker, schema = await start(tiny_engine()), {}
    for _ in range(20_000):
        schema = {"items": schema}
    with pytest.raises(RenderError, match="nested too deeply"):
        await worker.generate(request([5], structured_outputs=StructuredOutputs(json=schema)))
    assert (await generate(worker, request([5]))).tokens
