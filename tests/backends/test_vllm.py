"""The vLLM adapter, and sequences that take several calls, before a stand-in."""

import dataclasses

import numpy as np
import pytest

from render_serve.backends.client import WorkerFault
from render_serve.backends.streams import ChunkDecoder
from render_serve.protocol.engine import SamplingParams, StructuredOutputs, TokenDelta
from render_serve.protocol.errors import RenderError, Unavailable
from tests.support.dialects import agent_renderer
from tests.support.fake_vllm import BEST, FakeVllm
from tests.support.fake_workers import COMPLETIONS, GENERATE, FakeOurs, continuation, event
from tests.support.fleet import ids_request, until

PROMPT = [5, 6, 7]
OUTPUT = continuation(PROMPT, 6)
INTEGER = StructuredOutputs(json={"type": "integer"})
AFTER_REASONING = dataclasses.replace(INTEGER, after_token_ids=(OUTPUT[2],))
LARK = StructuredOutputs(grammar='start: "a"')

both_routes = pytest.mark.parametrize("scale_out", [True, False])


@pytest.fixture
def vllm(fleet):
    """Puts the router before this many workers, and returns the first."""

    async def route(count=1, **settings):
        workers = [await fleet.add(FakeVllm) for _ in range(count)]
        for worker in workers:
            vars(worker).update(settings)
        await fleet.route(*(f"{w.url},digest={fleet.renderer.fingerprint.digest}" for w in workers))
        return workers[0]

    return route


async def whole(fleet, request):
    deltas = [delta async for delta in await fleet.router.generate(request)]
    assert [delta.finish_reason for delta in deltas[:-1]] == [None] * (len(deltas) - 1)
    assert fleet.is_idle()
    return TokenDelta.join(deltas)


def calls(worker):
    return [sent | sent.get("sampling_params", {}) for sent in worker.token_requests]


def shaped(shape, max_tokens=6, **sampling):
    return ids_request(max_tokens=max_tokens, sampling={"structured_outputs": shape, **sampling})


async def route_of(fleet, request):
    reply = await fleet.router.generate(request)
    await getattr(reply, "body", reply).aclose()
    return reply.headers.get("x-render-reason", "tokens")


@both_routes
async def test_logprobs_come_by_token_id(fleet, vllm, scale_out):
    await vllm(scale_out=scale_out)
    reply = await whole(fleet, ids_request(sampling={"logprobs": 1}))
    assert [position.chosen[:2] for position in reply.logprobs] == [(t, -2) for t in OUTPUT]
    assert [position.top for position in reply.logprobs] == [[(BEST, -1, 1)]] * 6


@pytest.mark.parametrize(
    ("count", "table", "chosen_rank", "top"),
    [
        (0, {4: -1}, 0, []),
        (2, {4: -2, 8: -1}, 2, [8, 4]),
        (2, {4: -2, 8: -1, 9: -2}, 0, [8, 9]),
    ],
)
def test_a_completions_logprobs_are_ranked_as_far_as_they_tell(count, table, chosen_rank, top):
    logprobs = {"top_logprobs": [{f"token_id:{token}": value for token, value in table.items()}]}
    chunk = event({"choices": [{"token_ids": [4], "logprobs": logprobs}]})
    ((position,),) = [d.logprobs for d in ChunkDecoder(SamplingParams(logprobs=count)).feed(chunk)]
    assert position.chosen == (4, table[4], chosen_rank)
    assert position.top == [(token, table[token], rank) for rank, token in enumerate(top, 1)]


@pytest.mark.parametrize(
    "tables", [[], [None], [{"4": -1}], [{"token_id:5": -1}], [{"token_id:4": None}]]
)
def test_logprobs_that_make_no_sense_are_the_workers_fault(tables):
    chunk = event({"choices": [{"token_ids": [4], "logprobs": {"top_logprobs": tables}}]})
    with pytest.raises(WorkerFault, match="makes no sense"):
        ChunkDecoder(SamplingParams(logprobs=1)).feed(chunk)


@both_routes
@pytest.mark.parametrize(("max_tokens", "streams"), [(1, [None]), (6, [None, True])])
async def test_a_prompt_is_scored_in_a_call_that_does_not_stream(
    fleet, vllm, scale_out, max_tokens, streams
):
    worker = await vllm(scale_out=scale_out)
    reply = await whole(fleet, ids_request(max_tokens=max_tokens, sampling={"prompt_logprobs": 1}))
    assert reply.prompt_logprobs[1].top == [(BEST, -1, 1)]
    assert [p and p.chosen.token_id for p in reply.prompt_logprobs] == [None, 6, 7]
    assert (reply.token_ids, reply.finish_reason) == (OUTPUT[:max_tokens], "length")
    assert [call.get("stream") for call in calls(worker)] == streams


async def test_a_prompt_is_scored_once_although_its_worker_fails(fleet, vllm):
    (await vllm(2)).faults.append(500)
    stream = await fleet.router.generate(ids_request(sampling={"prompt_logprobs": 0}))
    deltas = [delta async for delta in stream]
    assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1
    assert TokenDelta.join(deltas).token_ids == OUTPUT


@both_routes
async def test_a_constraint_after_reasoning_takes_two_legs(fleet, vllm, scale_out):
    worker = await vllm(scale_out=scale_out, reasoning_parser=True)
    reply = await whole(fleet, shaped(AFTER_REASONING, stop_token_ids=(2,)))
    assert reply[:3] == (OUTPUT, "length", None)
    keys = ("ids", "max_tokens", "stop_token_ids", "structured_outputs")
    assert [[call.get(key) for key in keys] for call in calls(worker)] == [
        [PROMPT, 6, [2, OUTPUT[2]], None],
        [PROMPT + OUTPUT[:3], 3, [2], {"json": INTEGER.json}],
    ]
    assert fleet.row(worker)["forwards"]["tokens"] == 1
    assert fleet.router.workers[0].hits.reported == len(PROMPT)


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"max_tokens": 2}, (OUTPUT[:2], "length", None)),
        ({"max_tokens": 3}, (OUTPUT[:3], "length", None)),
        ({"stop_token_ids": (OUTPUT[1],)}, (OUTPUT[:2], "stop", OUTPUT[1])),
        ({"stop_token_ids": (OUTPUT[2],)}, (OUTPUT[:3], "stop", OUTPUT[2])),
    ],
)
async def test_a_sequence_that_ends_with_its_reasoning_has_one_leg(fleet, vllm, settings, ending):
    worker = await vllm()
    assert (await whole(fleet, shaped(AFTER_REASONING, **settings)))[:3] == ending
    assert len(calls(worker)) == 1


@pytest.mark.parametrize("sampling", [{"presence_penalty": 1}, {"min_tokens": 4}])
async def test_what_two_legs_would_change_goes_as_text(fleet, vllm, sampling):
    await vllm()
    request = fleet.chat(sampling={"structured_outputs": AFTER_REASONING, **sampling})
    assert await route_of(fleet, request) == "capability: delayed_grammar"


async def test_an_engine_that_delays_constraints_itself_gets_one_call(fleet):
    capabilities = ["structured_outputs", "delayed_grammar"]
    worker = await fleet.add(FakeOurs, capabilities=capabilities)
    await fleet.route(worker)
    assert (await whole(fleet, shaped(AFTER_REASONING, 3))).token_ids == OUTPUT[:3]
    (call,) = calls(worker)
    assert call["extra_args"] == {"constrain_after_token_ids": [OUTPUT[2]]}


@pytest.mark.parametrize(("status", "error"), [(400, RenderError), (500, Unavailable)])
async def test_a_second_leg_that_fails_ends_the_stream(fleet, vllm, status, error):
    (await vllm()).faults.extend([(None, None), status])
    stream = await fleet.router.generate(shaped(AFTER_REASONING))
    with pytest.raises(error, match="as scripted"):
        [delta async for delta in stream]
    await stream.aclose()
    assert fleet.is_idle()


async def test_leaving_during_the_second_leg_aborts_it(fleet, vllm):
    worker = await vllm()
    worker.faults.extend([(None, None), (1, "hang")])
    stream, seen = await fleet.router.generate(shaped(AFTER_REASONING)), 0
    async for delta in stream:
        if (seen := seen + len(delta.token_ids)) == 4:
            break
    await stream.aclose()
    await until(lambda: not worker.open_streams)
    assert fleet.is_idle()


@pytest.mark.parametrize(
    ("settings", "closed", "route"),
    [
        ({"scale_out": False}, False, "tokens"),
        ({"reasoning_parser": True}, False, "tokens"),
        ({"reasoning_parser": True, "scale_out": False}, False, "capability: early_grammar"),
        ({"reasoning_parser": True, "scale_out": False}, True, "tokens"),
    ],
)
async def test_no_reasoning_parser_may_delay_a_constraint(fleet, vllm, settings, closed, route):
    fleet.renderer = agent_renderer()
    await vllm(**settings)
    request = fleet.chat(sampling={"structured_outputs": INTEGER})
    more = fleet.renderer.tokenizer.backend.encode("<think></think>" * closed).ids
    request = dataclasses.replace(request, token_ids=np.uint32([*request.token_ids, *more]))
    assert await route_of(fleet, request) == route


async def test_gbnf_that_must_wait_for_reasoning_goes_as_text(fleet, vllm):
    sampling = {"structured_outputs": StructuredOutputs(grammar='root ::= "a"')}
    await vllm()
    assert await route_of(fleet, fleet.chat(sampling=sampling)) == "tokens"
    fleet.renderer = agent_renderer()
    await vllm()
    assert await route_of(fleet, fleet.chat(sampling=sampling)) == "capability: delayed_grammar"


@pytest.mark.parametrize(
    ("settings", "routes"),
    [
        ({}, ["tokens", "tokens"]),
        ({"version": "0.34.2"}, ["tokens", "capability: grammar"]),
        ({"refused_constraints": ["grammar"]}, ["tokens", "capability: grammar"]),
        (
            {"refused_constraints": ["grammar", "regex"]},
            ["capability: structured_outputs", "capability: grammar"],
        ),
    ],
)
async def test_only_constraints_that_it_takes_go_as_ids(fleet, vllm, settings, routes):
    await vllm(**settings)
    requests = [fleet.chat(sampling={"structured_outputs": shape}) for shape in (INTEGER, LARK)]
    assert [await route_of(fleet, request) for request in requests] == routes


async def test_a_worker_too_busy_for_the_trial_is_still_used(fleet):
    class Busy(FakeVllm):
        scale_out = False

        async def post(self, request, body):
            if "structured_outputs" in body and not body.get("stream"):
                request.transport.close()
            return await super().post(request, body)

    for renderer, route in (
        (fleet.renderer, "tokens"),
        (agent_renderer(), "capability: early_grammar"),
    ):
        fleet.renderer = renderer
        await fleet.route(f"{(await fleet.add(Busy)).url},digest={renderer.fingerprint.digest}")
        assert await route_of(fleet, fleet.chat(sampling={"structured_outputs": INTEGER})) == route


@pytest.mark.parametrize(
    ("version", "path"), [("0.33.0", GENERATE), ("1.0.0rc1", GENERATE), ("0.12.0", COMPLETIONS)]
)
async def test_an_old_generate_route_is_not_used(fleet, vllm, version, path):
    await vllm(version=version)
    assert fleet.router.workers[0].known.backend.call(ids_request(), True).path == path


@pytest.mark.parametrize(
    "asked",
    [
        ids_request(max_tokens=None),
        ids_request(sampling={"min_tokens": 6}),
        shaped(AFTER_REASONING),
    ],
)
async def test_the_operators_limit_holds_on_the_generate_route(fleet, vllm, asked):
    worker = await vllm(output_limit=4)
    assert (await whole(fleet, asked))[:2] == (OUTPUT[:4], "length")
    assert all(call["min_tokens"] <= call["max_tokens"] for call in calls(worker))


@both_routes
async def test_cached_tokens_come_with_the_token_that_ends_a_stop_string(fleet, vllm, scale_out):
    worker = await vllm(scale_out=scale_out)
    stop = fleet.renderer.tokenizer.decode(OUTPUT[1:3])
    seen = []
    async for delta in await fleet.router.generate(ids_request(stop_hints=(stop,))):
        seen += delta.token_ids
        if len(seen) == 3:
            assert (delta.finish_reason, delta.cached_tokens, len(calls(worker))) == (None, 3, 1)
    # The routes read on, so they saw no stop string there.
    assert seen == OUTPUT
    assert [call.get("stop") for call in calls(worker)] == [[stop], None]


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({}, {"frequency_penalty": 1}),
        ({}, {"structured_outputs": INTEGER}),
        ({"refused_constraints": ["grammar", "regex"]}, {}),  # As with --tokens-only.
    ],
)
async def test_stop_strings_are_kept_back_where_they_could_do_harm(fleet, vllm, settings, sampling):
    worker = await vllm(**settings)
    await whole(fleet, ids_request(sampling=sampling, stop_hints=("a",)))
    assert "stop" not in calls(worker)[0]


async def test_the_rust_server_gets_a_bias_by_the_route_that_can_read_it(fleet, vllm):
    worker = await vllm(rust=True)
    for sampling in ({}, {"logit_bias": {8: 1.5}}):
        await whole(fleet, ids_request(sampling=sampling))
    assert ["prompt" in call for call in calls(worker)] == [False, True]


async def test_its_own_figure_for_the_cache_is_preferred(fleet, vllm):
    await vllm(cache_config='block_size="16",kv_cache_size_tokens="900",num_gpu_blocks="1000"')
    assert fleet.router.workers[0].cache.capacity == 900


async def test_an_error_event_that_blames_the_caller_is_not_retried(fleet, vllm):
    worker = await vllm(2)
    blame = {"error": {"message": "too long", "type": "BadRequestError", "code": None}}
    worker.faults.append((0, event(blame)))
    stream = await fleet.router.generate(ids_request())
    with pytest.raises(RenderError, match="too long"):
        [delta async for delta in stream]
    await stream.aclose()
    assert [record.failures for record in fleet.router.workers] == [0, 0]


@pytest.mark.parametrize(
    ("said", "suspected"),
    [
        ({"error": {"message": "dead", "code": 500}}, True),
        ({"type": "error", "message": "dead"}, True),
        ({"type": "response.failed", "response": {"error": {"message": "dead"}}}, True),
        ({"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}, False),
        ({"type": "response.failed", "response": {"error": {"code": "server_error"}}}, True),
        ({"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}, False),
        ({"type": "error", "code": "context_length_exceeded", "message": "no"}, False),
        ({"type": "error", "error": {"type": "rate_limit_error", "message": "full"}}, False),
        ({"type": "error", "error": {"type": "request_too_large", "message": "no"}}, False),
        ({"error": {"message": "full", "code": 429}}, False),
        ({"type": "response.created", "response": {"metadata": {"error": "a word"}}}, False),
    ],
)
async def test_only_a_workers_own_error_in_a_relayed_stream_makes_it_suspect(
    fleet, vllm, monkeypatch, said, suspected
):
    worker, lost = await vllm(refused_constraints=["grammar"]), []
    monkeypatch.setattr(
        "render_serve.router.forwarding.quarantine.SequenceGroup.lost",
        lambda _, worker, had_output: lost.append(worker),
    )
    worker.faults.append((1, event(said)))
    reply = await fleet.router.generate(
        fleet.chat(sampling={"structured_outputs": LARK}, stream=True)
    )
    assert event(said) in b"".join([data async for data in reply.body])
    assert bool(lost) == suspected
    assert fleet.router.workers[0].failures == suspected
