"""Prefill and decode on separate workers, and each way in which that can fail."""

import asyncio
import json

import pytest

from render_serve.backends.client import WorkerFault
from render_serve.backends.kv_transfer import read_transfer
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import NotFound, Overloaded, Quarantined, RenderError, Unavailable
from render_serve.router.pool.worker import State
from render_serve.router.scheduling.dispatch import Dispatcher
from tests.support.fake_vllm import FakeNixlVllm, FakeVllm
from tests.support.fake_workers import COMPLETIONS, continuation, event
from tests.support.fleet import ids_request, metric, tokens_of, until

PROMPT = list(range(100, 300))
OUTPUT = continuation(PROMPT, 6)
OUTCOMES = ("transferred", "prefill_failed", "pull_failed", "abandoned")
PULL_FAILS = (0, event({"error": {"message": "Internal server error", "code": 500}}))
IS_FULL = (0, event({"error": {"message": "The engine is currently busy", "code": 503}}))


class Split:
    def __init__(self, fleet):
        self.fleet, self._before = fleet, self._counts()

    async def start(self, decodes=1, kind=FakeNixlVllm, route=None, scale_out=True, **options):
        self.prefill = await self.fleet.add(FakeNixlVllm)
        self.decodes = [await self.fleet.add(kind) for _ in range(decodes)]
        self.decode = self.decodes[0]
        for worker in (self.prefill, *self.decodes):
            worker.scale_out = scale_out
        roles = [(self.prefill, "prefill"), *((worker, "decode") for worker in self.decodes)]
        digest = self.fleet.renderer.digest  # Probes would take most of these tests' time.
        targets = [f"{worker.url},role={role},digest={digest}" for worker, role in roles]
        return await (route or self.fleet.route)(*targets, split_min_tokens=64, **options)

    async def generate(self, prompt=PROMPT, **fields):
        return await self.fleet.router.generate(ids_request(prompt, **fields))

    async def tokens(self, prompt=PROMPT, **fields):
        return await tokens_of(await self.generate(prompt, **fields))

    def pulls(self, worker=None):
        return [sent.get("kv_transfer_params") for sent in (worker or self.decode).token_requests]

    def failures(self):
        return [worker.failures for worker in self.fleet.router.workers]

    def outcomes(self):
        counts = zip(OUTCOMES, self._counts(), self._before, strict=True)
        return {name: now - before for name, now, before in counts if now != before}

    def _counts(self):
        return [metric("splits_total", outcome=outcome) for outcome in OUTCOMES]


@pytest.fixture
async def split(fleet):
    yield Split(fleet)
    assert fleet.is_idle()


@pytest.mark.parametrize("scale_out", [True, False])
async def test_both_legs_have_one_prompt_and_decode_gets_all_that_prefill_said(split, scale_out):
    await split.start(scale_out=scale_out)
    sampling = {"min_tokens": 4, "logprobs": 1, "structured_outputs": StructuredOutputs(regex="a")}
    stream = await split.generate(
        sampling=sampling, cache_salt="salt", trace_headers={"x-request-id": "one"}
    )
    assert await tokens_of(stream) == OUTPUT
    assert stream.headers["x-render-worker"] == split.decode.url
    assert stream.headers["x-render-prefill-worker"] == split.prefill.url
    (first,), (second,) = split.prefill.token_requests, split.decode.token_requests
    for worker, leg in ((split.prefill, first), (split.decode, second)):
        assert (leg["ids"], leg["cache_salt"], leg["model"]) == (PROMPT, "salt", "m")
        assert worker.headers[-1]["x-request-id"] == "one"
    params = first["sampling_params"] if scale_out else first
    assert (params["max_tokens"], params["min_tokens"]) == (1, 0)
    assert not {"stream", "stream_options", "structured_outputs", "logprobs"} & {*first, *params}
    assert split.pulls() == split.prefill.held
    assert split.outcomes() == {"transferred": 1}


async def test_the_hit_is_the_prefill_workers(split):
    router = await split.start()
    stream = await split.generate()
    hits = [delta.cached_tokens async for delta in stream if delta.cached_tokens is not None]
    assert hits == [split.prefill.prefill_cached]
    assert [(w.hits.reported, w.hits.cached) for w in router.workers] == [(200, 32), (0, 0)]


async def test_what_gains_nothing_is_not_split(split):
    await split.start()
    await split.tokens()
    for prompt, sampling in [
        (PROMPT[:40][::-1], {}),
        (PROMPT + OUTPUT, {}),
        (PROMPT[::-1], {"prompt_logprobs": 1}),
    ]:
        stream = await split.generate(prompt, sampling=sampling)
        assert await tokens_of(stream) == continuation(prompt, 6)
        assert "x-render-prefill-worker" not in stream.headers
    assert len(split.prefill.token_requests) == 1


async def test_a_vllm_without_the_connector_is_not_asked_to_pull(split):
    await split.start(kind=FakeVllm)
    assert await split.tokens() == OUTPUT
    assert (split.prefill.token_requests, split.pulls()) == ([], [None])


async def test_each_of_several_sequences_pulls_for_itself(split, front):
    client = await split.start(route=front)
    split.decode.faults.append((0, "hang"))  # Until its pull ends, the worker has none of it.
    body = {"prompt": PROMPT, "max_tokens": 6, "n": 3}
    reply = asyncio.create_task(client.post(COMPLETIONS, json=body))
    await until(lambda: len(split.pulls()) == 3)
    split.decode.resume.set()
    assert (await reply).headers["x-render-prefill-worker"] == split.prefill.url
    assert sorted(split.pulls(), key=str) == split.prefill.held


async def test_only_the_first_of_several_legs_pulls(split):
    await split.start()
    shape = StructuredOutputs(regex="a", after_token_ids=(OUTPUT[2],))
    assert await split.tokens(sampling={"structured_outputs": shape}) == OUTPUT
    assert split.pulls() == [*split.prefill.held, None]


@pytest.mark.parametrize(
    ("fault", "failures"),
    [(500, 1), (429, 0), (400, 0), ("die", 1), (b'{"choices": []}', 1), (b"<html>", 1)],
)
async def test_if_prefill_fails_decode_does_it_all(split, fault, failures):
    router = await split.start(health_interval=60)
    split.prefill.faults.append(fault)
    split.decode.faults.append((0, "hang"))
    stream = await split.generate()
    assert [worker.prefill_tokens for worker in router.workers] == [0, len(PROMPT)]
    split.decode.resume.set()
    assert await tokens_of(stream) == OUTPUT
    assert "x-render-prefill-worker" not in stream.headers
    assert split.pulls() == [None]
    assert (split.outcomes(), split.failures()) == ({"prefill_failed": 1}, [failures, 0])


async def test_a_silent_prefill_leg_is_given_up(split):
    router = await split.start()
    split.prefill.faults.append("hang")
    tokens = asyncio.create_task(split.tokens())
    await until(lambda: split.prefill.open_streams)
    assert [worker.prefill_tokens for worker in router.workers] == [len(PROMPT), 0]
    for exchange in router.workers[0].exchanges:
        exchange.waiting_since = float("-inf")
    assert await tokens == OUTPUT
    assert split.outcomes() == {"prefill_failed": 1}


async def test_a_leg_that_hangs_on_a_healthy_worker_is_not_waited_for(split, monkeypatch, caplog):
    await split.start()
    split.prefill.faults.append("hang")
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "patience_s", lambda *_: 0.05)
        async with asyncio.timeout(60):
            assert await split.tokens() == OUTPUT
    assert "in vain for a prefill leg" in caplog.text
    await split.tokens(PROMPT[1:])
    assert split.pulls() == [None, None]
    assert (split.outcomes(), split.failures()) == ({"prefill_failed": 1}, [0, 0])
    await until(lambda: not split.prefill.open_streams)


async def test_a_decode_worker_that_went_down_during_the_prefill_leg_is_sent_nothing(split):
    await split.start(decodes=2, policy="round-robin", max_retries=0)
    split.prefill.faults.append("hang")
    tokens = asyncio.create_task(split.tokens())
    await until(lambda: split.prefill.open_streams)
    split.decode.healthy = False
    await split.fleet.state(split.decode, "down")
    split.prefill.resume.set()
    assert await tokens == OUTPUT
    assert [*map(split.pulls, split.decodes)] == [[], split.prefill.held[1:]]
    assert split.outcomes() == {"abandoned": 1, "transferred": 1}


async def test_ids_for_one_model_do_not_reach_the_next_at_that_address(split):
    await split.start()
    split.prefill.faults.append("hang")
    tokens = asyncio.create_task(split.tokens())
    await until(lambda: split.prefill.open_streams)
    split.decode.model, split.decode.boot_id = "another", "1"
    await until(lambda: split.fleet.row(split.decode)["grade"] == "other_model")
    split.prefill.resume.set()
    with pytest.raises(Unavailable, match="serves another model"):
        await tokens
    assert split.pulls() == []


async def test_a_check_spares_a_running_leg_and_is_not_waited_for(split):
    router = await split.start(health_interval=60)
    prefill, decode = router.workers
    split.prefill.faults.append("hang")
    tokens = asyncio.create_task(split.tokens())
    await until(lambda: split.prefill.open_streams)
    prefill.state = decode.state = State.CHECKING
    split.prefill.resume.set()
    assert await tokens == OUTPUT
    decode.state = State.UP
    await split.tokens(PROMPT[1:])
    assert split.pulls() == [*split.prefill.held, None]


@pytest.mark.parametrize("was_up", [True, False])
async def test_a_prefill_worker_that_is_down_changes_no_refusal(fleet, was_up):
    prefill, decode = [await fleet.add(FakeNixlVllm) for _ in range(2)]
    prefill.healthy, stated = was_up, f"digest={fleet.renderer.digest}"
    targets = f"{prefill.url},role=prefill,{stated}", f"{decode.url},role=decode,{stated}"
    router = await fleet.route(*targets)
    prefill.healthy = False
    await fleet.state(prefill, "down")
    with pytest.raises(RenderError, match="the workers' context is 8192"):
        await router.generate(ids_request([5] * 9000))
    with pytest.raises(NotFound, match="no worker has the adapter"):
        await router.generate(ids_request(adapter="gone"))


async def test_prefill_workers_alone_are_an_outage(fleet):
    prefill = await fleet.add(FakeNixlVllm)
    stated = f"digest={fleet.renderer.digest}"
    router = await fleet.route(f"{prefill.url},role=prefill,{stated}")
    with pytest.raises(Unavailable, match="has role=prefill"):
        await router.generate(ids_request(PROMPT))
    assert prefill.token_requests == []


async def test_a_client_that_leaves_aborts_the_prefill_leg(split):
    await split.start()
    split.prefill.faults.append("hang")
    task = asyncio.create_task(split.generate())
    await until(lambda: split.prefill.open_streams)
    task.cancel()
    await until(lambda: not split.prefill.open_streams)
    assert (split.prefill.held, split.pulls()) == ([], [])
    assert (split.outcomes(), split.failures()) == ({"abandoned": 1}, [0, 0])
    # The decode worker never got the prompt, and is not thought to have it.
    await split.tokens()
    assert split.pulls() == split.prefill.held


@pytest.mark.parametrize("fault", [PULL_FAILS, 500])
async def test_a_failed_pull_blames_no_one_and_pauses_the_pair(split, fault):
    await split.start(max_retries=0)
    split.decode.faults.append(fault)
    stream = await split.generate()
    deltas = [delta async for delta in stream]
    assert [token for delta in deltas for token in delta.token_ids] == OUTPUT
    assert deltas[-1].cached_tokens == 3  # The decode worker's own.
    assert split.pulls() == [*split.prefill.held, None]
    assert (split.outcomes(), split.failures()) == ({"pull_failed": 1}, [0, 0])
    await split.tokens(PROMPT[1:])
    assert len(split.prefill.held) == 1


async def test_a_request_that_fails_without_a_pull_too_pauses_no_pair(split):
    await split.start(max_retries=0)
    split.decode.faults.extend([PULL_FAILS, PULL_FAILS])
    with pytest.raises(Unavailable):
        await split.tokens()
    await split.fleet.state(split.decode, "up")
    await split.tokens(PROMPT[1:])
    assert split.outcomes() == {"abandoned": 1, "transferred": 1}


async def test_a_pause_ends(split, monkeypatch):
    monkeypatch.setattr("render_serve.router.forwarding.prefill._PAUSE_S", 0)
    await split.start()
    split.decode.faults.append(PULL_FAILS)
    await split.tokens()
    await split.tokens(PROMPT[1:])
    assert split.outcomes() == {"pull_failed": 1, "transferred": 1}


async def test_a_decode_worker_that_also_fails_without_a_pull_is_blamed(split):
    await split.start(decodes=2, policy="round-robin")
    split.decode.faults.extend([PULL_FAILS, PULL_FAILS])
    assert await split.tokens() == OUTPUT
    first, second = split.prefill.held
    assert [split.pulls(worker) for worker in split.decodes] == [[first, None], [second]]
    assert split.failures() == [0, 1, 0]


@pytest.mark.parametrize(
    ("fault", "error"), [(400, RenderError), (429, Overloaded), (IS_FULL, Overloaded)]
)
async def test_blocks_that_decode_refuses_are_freed(split, fault, error):
    await split.start()
    split.decode.faults.append(fault)
    with pytest.raises(error):
        await split.tokens()
    assert split.decode.declined == split.prefill.held == split.pulls()
    assert (split.outcomes(), split.failures()) == ({"abandoned": 1}, [0, 0])


async def test_freed_blocks_are_not_offered_with_the_second_form_of_a_grammar(split):
    await split.start()
    split.decode.refused_constraints = ("regex",)
    assert await split.tokens(sampling={"own_syntax": StructuredOutputs(regex="a")}) == OUTPUT
    assert (split.decode.declined, split.pulls()) == (split.prefill.held, [None])


async def test_a_stream_that_fails_over_is_split_again(split):
    await split.start(decodes=2, policy="round-robin")
    split.decode.faults.append((2, "cut"))
    assert await split.tokens() == OUTPUT
    assert [sent["ids"] for sent in split.prefill.token_requests] == [PROMPT, PROMPT + OUTPUT[:2]]
    assert [*map(split.pulls, split.decodes)] == [[held] for held in split.prefill.held]
    assert split.decode.declined == []


async def test_a_request_that_kills_prefill_and_then_decode_gets_no_third_worker(split):
    await split.start(decodes=2, policy="round-robin")
    split.prefill.faults.append("die")
    split.decode.faults.append((0, "die"))
    with pytest.raises(Quarantined):
        await split.tokens()
    assert split.decodes[1].token_requests == []


async def test_a_death_is_not_taken_for_a_failed_pull(split):
    await split.start(decodes=3, policy="round-robin")
    for worker in split.decodes:
        worker.faults.append((0, "fail"))
        worker.faults.append(503)
    with pytest.raises(Quarantined):
        await split.tokens()
    assert split.decodes[2].token_requests == []


@pytest.mark.parametrize(
    "params",
    [
        None,
        [],
        {"do_remote_prefill": False, "remote_block_ids": [[1]]},
        {"do_remote_prefill": True, "remote_block_ids": []},
        {"do_remote_prefill": True, "remote_block_ids": [[1]], "more": "x" * (1 << 23)},
    ],
    ids=["null", "array", "no pull", "no blocks", "too large"],
)
def test_parameters_that_are_of_no_use_are_not_relayed(params):
    with pytest.raises(WorkerFault):
        read_transfer(json.dumps({"kv_transfer_params": params}).encode())


async def test_a_callers_parameters_reach_no_worker_as_ids(split, front):
    client = await split.start(route=front)
    own = {"kv_transfer_params": {"do_remote_prefill": True, "remote_host": "callers"}}
    for path, body in [
        (COMPLETIONS, {"prompt": PROMPT, "max_tokens": 2, "vllm_xargs": own}),
        (COMPLETIONS, {"prompt": [5], "max_tokens": 2, "vllm_xargs": own}),
        (
            "/inference/v1/generate",
            {"token_ids": PROMPT[1:], "sampling_params": {"max_tokens": 2, "extra_args": own}},
        ),
    ]:
        assert (await client.post(path, json=body | own)).status_code == 200
    sent = [*split.prefill.token_requests, *split.decode.token_requests]
    assert len(sent) == 5
    assert "callers" not in json.dumps(sent)


async def test_a_callers_parameters_are_refused_in_text_mode(fleet):
    worker = await fleet.add(FakeVllm)
    router = await fleet.route(f"{worker.url},digest=another")
    for param, body in {
        "kv_transfer_params": {"kv_transfer_params": {"remote_host": "callers"}},
        "ec_transfer_params": {"ec_transfer_params": {"a": 1}},
        "vllm_xargs.kv_transfer_params": {"vllm_xargs": {"kv_transfer_params": ""}},
        "extra_args.kv_transfer_params": {"extra_args": {"kv_transfer_params": {"a": 1}}},
        "bootstrap_host": {"bootstrap_host": "callers"},
        "bootstrap_room": {"bootstrap_room": 0},
        "disaggregated_params": {"disaggregated_params": {"request_type": "context_only"}},
    }.items():
        with pytest.raises(RenderError, match="never taken from a caller") as refusal:
            await router.generate(fleet.chat(**body))
        assert refusal.value.param == param
    assert worker.text_requests == []
    reply = await router.generate(fleet.chat(kv_transfer_params=None, vllm_xargs={"a": 1}))
    assert reply.status == 200


@pytest.mark.parametrize(("role", "warnings"), [("", 1), (",role=decode", 0)])
async def test_a_forgotten_decode_role_is_warned_of_once(fleet, caplog, role, warnings):
    prefill, other = await fleet.add(FakeNixlVllm), await fleet.add(FakeNixlVllm)
    digest = f",digest={fleet.renderer.digest}"
    await fleet.route(f"{prefill.url}{digest},role=prefill", other.url + digest + role)
    await other.kill()
    await fleet.state(other, "down")
    assert caplog.text.count("no worker has role=decode") == warnings
