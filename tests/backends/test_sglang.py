"""The SGLang adapter against its stand-in, and its decoder against single events."""

import dataclasses
import json

import pytest

from render_serve.backends import sglang_stream
from render_serve.backends.backend import Unaskable
from render_serve.backends.client import Transport, WorkerFault
from render_serve.backends.prediction import Imitation
from render_serve.backends.registry import detect
from render_serve.backends.sglang_chat import chat_ids
from render_serve.backends.sglang_stream import Decoder
from render_serve.protocol.engine import IMPOSSIBLE, SamplingParams, StructuredOutputs
from render_serve.protocol.errors import RenderError
from render_serve.render.renderer import utc_today
from tests.support.chats import say, tool
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_workers import continuation, event
from tests.support.fleet import ids_request, tokens_of, until

EVENTS = json.dumps({"publisher": "zmq", "endpoint": "tcp://*:5557"})
OLD = {"absent": ("/ready", "/v1/loads", "/model_info")}


@pytest.fixture
async def routed(fleet):
    """A worker with these attributes, behind a router that has been told its digest."""

    async def start(**settings):
        worker = await fleet.add(FakeSglang)
        vars(worker).update(settings)
        await fleet.route(f"{worker.url},digest={fleet.renderer.fingerprint.digest}")
        return worker

    return start


async def described(fleet, **info):
    worker = await fleet.add(FakeSglang)
    worker.info = info
    async with Transport(None, 60) as transport:
        backend = await detect(transport, worker.url)
        return await backend.describe(fleet.renderer.served_as("m"))


def read(events, cumulative=True, **sampling):
    decoder = Decoder(SamplingParams(**sampling), cumulative)
    return [delta for data in events for delta in decoder.feed(data)]


def said(ids, count, finish=None, **meta):
    meta |= {"completion_tokens": count, "finish_reason": finish}
    return event({"text": "", "output_ids": ids, "meta_info": meta})


async def test_a_request_fits_the_kv_cache_where_that_is_smaller_than_the_context(fleet, routed):
    worker = await routed(max_model_len=20)
    assert fleet.row(worker)["max_model_len"] == 20
    for limit in (None, 30):
        request = ids_request(max_tokens=limit, sampling={"min_tokens": 25})
        assert len(await tokens_of(await fleet.router.generate(request))) == 17
        assert worker.token_requests[-1]["sampling_params"]["min_new_tokens"] == 17
    assert len(await tokens_of(await fleet.router.generate(ids_request(range(19))))) == 1
    with pytest.raises(RenderError, match="context is 20"):
        await fleet.router.generate(ids_request(range(20)))


@pytest.mark.parametrize("incremental", [False, True])
async def test_only_a_worker_that_repeats_its_stream_gets_advice(routed, caplog, incremental):
    await routed(incremental=incremental)
    assert ("--incremental-streaming-output" in caplog.text) is not incremental


async def test_a_check_does_not_wait_for_health(fleet, routed):
    worker = await routed()
    worker.stalled_path = "/health"
    for load in (2, 3):
        worker.other_load = load
        await until(lambda load=load: fleet.row(worker)["load"]["other_requests"] == load)
    assert fleet.router.workers[0].other_tokens == 30


@pytest.mark.parametrize("settings", [{}, OLD], ids=["new", "old"])
async def test_an_unhealthy_worker_is_seen(fleet, routed, settings):
    worker = await routed(**settings)
    assert await tokens_of(await fleet.router.generate(ids_request())) == continuation([5, 6, 7], 6)
    worker.healthy = False
    await fleet.state(worker, "down")


@pytest.mark.parametrize("settings", [{}, OLD], ids=["new", "old"])
async def test_a_restart_between_two_checks_is_seen(fleet, routed, settings):
    worker = await routed(**settings)
    worker.max_model_len, worker.boot_id = 100, "1"
    await until(lambda: fleet.row(worker)["max_model_len"] == 100)


async def test_several_http_processes_are_one_boot(fleet, routed):
    worker = await routed(info={"tokenizer_worker_num": 2, "random_seed": 1})
    backend = fleet.router.workers[0].known.backend
    first = await backend.poll()
    worker.boot_id = "1"  # Another process answers, with a start of its own.
    assert (await backend.poll()).boot_id == first.boot_id
    worker.info["random_seed"] = 2
    assert (await backend.poll()).boot_id != first.boot_id


@pytest.mark.parametrize("ranks", [{}, {"dp_size": 2}, {"attn_dp_size": 2}])
async def test_events_stand_for_a_worker_with_one_cache(fleet, ranks):
    profile = await described(fleet, kv_events_config=EVENTS, **ranks)
    assert (profile.events is None) is bool(ranks)


@pytest.mark.parametrize(
    ("info", "lacks"),
    [
        ({"grammar_backend": "llguidance"}, set()),
        ({}, {"grammar"}),
        ({"grammar_backend": "none"}, {"grammar", "regex", "structured_outputs"}),
        ({"version": "0.5.9"}, {"grammar", "cache_salt"}),
    ],
)
async def test_it_offers_only_what_its_flags_and_release_allow(fleet, info, lacks):
    optional = {"grammar", "regex", "structured_outputs", "cache_salt"}
    assert optional - (await described(fleet, **info)).capabilities == lacks


@pytest.mark.parametrize(
    ("enabled", "low_first", "sent"), [(False, False, None), (True, False, 4), (True, True, -4)]
)
async def test_a_low_priority_value_runs_first(fleet, routed, enabled, low_first, sent):
    info = {"enable_priority_scheduling": enabled, "schedule_low_priority_values_first": low_first}
    worker = await routed(info=info)
    await fleet.served_by(ids_request(priority=-4))
    assert worker.token_requests[0].get("priority") == sent


async def test_a_salt_and_a_grammar_go_with_the_ids(fleet, routed):
    worker = await routed(info={"grammar_backend": "llguidance"})
    request = ids_request(sampling={"structured_outputs": StructuredOutputs(grammar='start: "a"')})
    await fleet.served_by(dataclasses.replace(request, cache_salt="tenant"))
    (sent,) = worker.token_requests
    assert (sent["cache_salt"], sent["sampling_params"]["ebnf"]) == ("tenant", 'start: "a"')


@pytest.mark.parametrize("incremental", [False, True])
async def test_each_kind_of_logprobs_gets_its_own_count(fleet, routed, incremental):
    await routed(incremental=incremental)
    request = ids_request(sampling={"logprobs": 1, "prompt_logprobs": 3})
    deltas = [delta async for delta in await fleet.router.generate(request)]
    positions = [position for delta in deltas for position in delta.logprobs]
    assert positions == [((t, -2.0, 2), [(0, -1.0, 1)]) for t in continuation([5, 6, 7], 6)]
    first, *rest = deltas[0].prompt_logprobs
    assert (first, [(p.chosen.token_id, len(p.top)) for p in rest]) == (None, [(6, 3), (7, 3)])
    assert not any(delta.prompt_logprobs for delta in deltas[1:])


def test_ids_that_run_ahead_of_their_event_wait_for_their_own():
    # SGLang writes the list as it is when the event is sent, and the count as it was before.
    events = [
        said([], 0),
        said([5, 6], 1),
        said([5, 6, 7], 2),
        said([5, 6, 7], 3, {"type": "stop"}),
    ]
    assert [(d.token_ids, d.finish_reason) for d in read(events)] == [
        ([5], None),
        ([6], None),
        ([7], "stop"),
    ]


def test_a_cumulative_stream_has_each_id_parsed_once(monkeypatch):
    parsed, real = [], sglang_stream._IDS

    class Counting:
        def decode(self, data):
            parsed.extend(ids := real.decode(data))
            return ids

    monkeypatch.setattr(sglang_stream, "_IDS", Counting())
    deltas = read(said(list(range(count)), count) for count in range(1, 51))
    assert parsed == [token for delta in deltas for token in delta.token_ids] == list(range(50))


def test_a_release_that_does_not_say_how_it_streams_is_read_either_way():
    for second in ([5, 6, 7], [6, 7]):
        deltas = read([said([5], 1), said(second, 3)], cumulative=False)
        assert [delta.token_ids for delta in deltas] == [[5], [6, 7]]


@pytest.mark.parametrize(
    "second", [said([678], 2), said([56], 2), said([5], 2), said([5, "a"], 2), said([5], 0)]
)
def test_a_stream_that_does_not_go_on_from_itself_is_a_fault(second):
    with pytest.raises(WorkerFault):
        read([said([5], 1), second])


def test_a_stop_id_ends_the_reply_even_where_sglang_would_go_on():
    entries = [[-1.0, 5, None], [None, 6, None], [-1.0, 7, None]]
    events = [said([5, 6, 7], 3, output_token_logprobs=entries)]
    (delta,) = read(events, stop_token_ids=(6,), ignore_eos=True, logprobs=0)
    assert delta[:3] == ([5, 6], "stop", 6)
    assert [position.chosen.logprob for position in delta.logprobs] == [-1.0, IMPOSSIBLE]


@pytest.mark.parametrize(("status", "error"), [(400, RenderError), (None, WorkerFault)])
def test_an_abort_is_blamed_by_its_status(status, error):
    with pytest.raises(error, match="no good"):
        read([said([256], 1, {"type": "abort", "message": "no good", "status_code": status})])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [tool(count={"type": "int"})]},
        {"tools": [tool(item={"type": "object", "$defs": {"a": {}}})]},
        {"reasoning": {"effort": "low"}},
        {"messages": [say("system", "a", tools=[tool()])]},
    ],
)
def test_what_sglang_rewrites_further_is_not_predicted(smol, fields):
    files = Imitation(smol.served_as("m"), "file")
    body = {"messages": [say("user", "Hi")], "tools": [tool(type={"type": "string"})]}
    assert chat_ids(body, utc_today(), files)
    with pytest.raises(Unaskable):
        chat_ids(body | fields, utc_today(), files)
