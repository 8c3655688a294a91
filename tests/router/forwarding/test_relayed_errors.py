"""What in a stream in text mode counts against its worker. The words are each engine's own."""

import logging

import pytest

from render_serve.protocol.errors import Overloaded
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_trtllm import FakeTrtllm, stream_error
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs, continuation, event
from tests.support.fleet import ids_request, tokens_of


def chat(code, message):
    return event({"error": {"message": message, "code": code}})


def messages(kind, message):
    return event({"type": "error", "error": {"type": kind, "message": message}})


def responses(message):
    error = {"code": "server_error", "message": message}
    return event({"type": "response.failed", "response": {"error": error}})


async def failures_after(fleet, worker, said):
    router = await fleet.route(f"{worker.url},digest=another")
    worker.faults.append((1, said))
    reply = await router.generate(fleet.chat(stream=True))
    assert said in b"".join([data async for data in reply.body])
    return router.workers[0].failures


@pytest.mark.parametrize(
    ("kind", "said", "failures"),
    [
        (FakeVllm, chat(503, "The engine is currently busy and cannot accept new requests."), 0),
        (FakeVllm, chat(503, "The engine has reached its prefill token backlog limit."), 0),
        (FakeVllm, chat(503, "Request failed; please retry"), 1),
        (FakeSglang, chat(503, "The request queue is full."), 0),
        (FakeSglang, chat(503, "Request waiting timeout reached."), 0),
        (FakeSglang, chat(503, "The request is aborted by a higher priority request."), 0),
        (FakeSglang, messages("overloaded_error", "The request queue is full."), 0),
        (FakeSglang, chat(500, "Malformed Qwen4 tool call: no name"), 0),
        (FakeSglang, messages("api_error", "Incomplete Qwen4 tool call: the output ended"), 0),
        (FakeSglang, responses("Failed to compile json grammar: no such type"), 0),
        (FakeSglang, responses("Grammar preprocessing timed out: req.grammar_key=()"), 0),
        (FakeSglang, responses("Grammar-based generation (json_schema) is not supported"), 0),
        (FakeSglang, responses("Model returned an invalid bash(command:string) call"), 0),
        (FakeSglang, responses("Generation aborted"), 1),
        (FakeLlamaCpp, chat(500, "Context size has been exceeded."), 0),
        (FakeLlamaCpp, chat(500, "Failed to parse input at pos 12: <tool_call>"), 0),
        (FakeLlamaCpp, chat(500, "Invalid diff: now finding less tool calls!"), 0),
        (FakeLlamaCpp, chat(500, "Compute error."), 1),
        (FakeTrtllm, stream_error("Guided decoding error: the schema is invalid"), 0),
        (FakeTrtllm, stream_error("The prompt length (90) exceeds maximum input length (64)"), 0),
        (FakeTrtllm, stream_error("Guided decoding error: internal"), 1),
    ],
)
async def test_a_5xx_for_load_or_for_one_request_does_not_count(fleet, kind, said, failures):
    assert await failures_after(fleet, await fleet.add(kind), said) == failures


@pytest.mark.parametrize("then", [b"", chat(500, "dead")])
@pytest.mark.parametrize(
    "said", [b"data:\n\n", event({"logprob": float("-inf")}), event({"text": "\ud83d"})]
)
async def test_an_event_that_the_router_cannot_read_is_no_error(fleet, said, then):
    assert await failures_after(fleet, await fleet.add(FakeVllm), said + then) == bool(then)


async def test_an_error_event_is_logged_without_its_words(fleet, odd, caplog):
    caplog.set_level(logging.INFO)
    worker = await fleet.add(FakeOurs, odd)
    await failures_after(fleet, worker, chat(500, "a prompt"))
    assert caplog.text.count(f"worker {worker.url} failed a request: HTTP 500") == 1
    assert "a prompt" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "said"),
    [(FakeVllm, "The engine is currently busy."), (FakeSglang, "The request queue is full.")],
)
async def test_a_full_queue_is_no_failure_in_token_mode_either(fleet, kind, said):
    workers = [await fleet.add(kind), await fleet.add(kind)]
    targets = [f"{worker.url},digest={fleet.renderer.digest}" for worker in workers]
    router = await fleet.route(*targets, policy="round-robin")
    workers[0].faults.append((0, chat(503, said)))
    assert await tokens_of(await router.generate(ids_request())) == continuation([5, 6, 7], 6)
    assert [len(worker.token_requests) for worker in workers] == [1, 1]
    for worker in workers:
        worker.faults.append((0, chat(503, said)))
    with pytest.raises(Overloaded):
        await tokens_of(await router.generate(ids_request()))
    assert [(w.failures, w.state) for w in router.workers] == [(0, "up")] * 2
