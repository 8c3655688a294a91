"""The TensorRT-LLM adapter against its stand-in."""

import dataclasses

import pytest

from render_serve import Renderer
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from tests.support.chat_templates import TEMPLATES
from tests.support.data import SMOL, model_folder
from tests.support.fake_trtllm import FakeTrtllm, stream_error
from tests.support.fake_workers import continuation
from tests.support.fleet import ids_request, tokens_of, until
from tests.support.habits import agent_outcomes, mode_of

TOKENS = continuation([5, 6, 7], 6)


async def vouched_for(fleet, count=1, **settings):
    workers = [await fleet.add(FakeTrtllm) for _ in range(count)]
    for worker in workers:
        vars(worker).update(settings)
    await fleet.route(*(f"{w.url},digest={fleet.renderer.fingerprint.digest}" for w in workers))
    return workers


@pytest.mark.parametrize("ignore_eos", [False, True])
async def test_a_reply_ends_with_its_stop_id(fleet, ignore_eos):
    await vouched_for(fleet)
    sampling = {"stop_token_ids": (TOKENS[2],), "ignore_eos": ignore_eos}
    deltas = [delta async for delta in await fleet.router.generate(ids_request(sampling=sampling))]
    assert [token for delta in deltas for token in delta.token_ids] == TOKENS[:3]
    last = deltas[-1]
    assert (last.finish_reason, last.stop_reason, last.cached_tokens) == ("stop", TOKENS[2], 3)


@pytest.mark.parametrize("shows_eos", [False, True])
async def test_a_reply_ends_with_one_eos(fleet, smol, monkeypatch, shows_eos):
    monkeypatch.setattr(smol.served_as().renderer, "eos_token_ids", (TOKENS[2],))
    await vouched_for(fleet, eos=TOKENS[2], shows_eos=shows_eos)
    assert await tokens_of(await fleet.router.generate(ids_request())) == TOKENS[:3]


@pytest.mark.parametrize(
    ("shape", "sent", "backends"),
    [
        ({"json_object": True}, {"type": "json", "schema": {"type": "object"}}, 2),
        ({"choice": ("a.", "b")}, {"type": "regex", "regex": r"(a\.|b)"}, 2),
        ({"grammar": 'start: "a"'}, {"type": "ebnf", "ebnf": 'start: "a"'}, 1),
    ],
)
async def test_a_constraint_goes_only_where_it_is_enforced(fleet, shape, sent, backends):
    request = ids_request(sampling={"structured_outputs": StructuredOutputs(**shape)})
    for number, guided in enumerate(["llguidance", "xgrammar", None]):
        (worker,) = await vouched_for(fleet, guided=guided)
        if number < backends:
            await fleet.served_by(request)
            assert worker.token_requests[0]["response_format"] == sent
        else:
            with pytest.raises(RenderError, match="no worker supports"):
                await fleet.router.generate(request)


async def test_a_constraint_can_start_after_the_reasoning(fleet):
    (worker,) = await vouched_for(fleet)
    shape = StructuredOutputs(regex="a", after_token_ids=(TOKENS[2],))
    request = ids_request(sampling={"structured_outputs": shape})
    assert await tokens_of(await fleet.router.generate(request)) == TOKENS
    sent = [(body["ids"], "response_format" in body) for body in worker.token_requests]
    assert sent == [([5, 6, 7], False), ([5, 6, 7, *TOKENS[:3]], True)]


async def test_a_prompt_past_its_context_is_the_callers_error(fleet):
    workers = await vouched_for(fleet, 2, max_model_len=5)
    with pytest.raises(RenderError, match="max_seq_len"):
        await fleet.served_by(ids_request(range(5)))
    assert sum(len(worker.headers) for worker in workers) == 1
    assert await tokens_of(await fleet.router.generate(ids_request(max_tokens=None))) == TOKENS[:2]


@pytest.mark.parametrize(
    ("message", "is_callers"),
    [
        ("Guided decoding error: Regex parsing error at position 1", True),
        ("Guided decoding error: internal error in build: boom", False),
        ("CUDA out of memory", False),
    ],
)
async def test_only_the_workers_own_errors_are_retried(fleet, message, is_callers):
    first, second = await vouched_for(fleet, 2)
    first.faults.append((0, stream_error(message)))
    if is_callers:
        with pytest.raises(RenderError, match="Regex parsing"):
            await fleet.served_by(ids_request())
    else:
        assert await tokens_of(await fleet.router.generate(ids_request())) == TOKENS
    assert len(second.token_requests) == (not is_callers)


async def test_a_restart_with_another_template_is_noticed_between_two_checks(fleet, odd):
    worker = await fleet.add(FakeTrtllm)
    await fleet.route(worker)
    assert fleet.row(worker)["features"]["chat"]
    worker.renderer, worker.fingerprint = odd, "other"
    await until(lambda: not fleet.row(worker)["features"]["chat"])


async def test_without_render_routes_it_gets_the_ids_of_completions(fleet):
    worker = await fleet.add(FakeTrtllm)
    worker.renders, worker.tokenizes = False, True
    await fleet.route(worker)
    assert await tokens_of(await fleet.router.generate(ids_request())) == TOKENS
    assert await mode_of(fleet, fleet.chat()) == "text"
    assert "TRTLLM_ENABLE_RENDER_ENDPOINTS=1" in fleet.row(worker)["explanation"]
    with pytest.raises(RenderError, match="cache_salt"):
        await fleet.router.generate(dataclasses.replace(ids_request(), cache_salt="tenant"))


@pytest.mark.parametrize("name", ["able", "nine"])
async def test_its_habits_are_predicted_for_agent_traffic(fleet, name):
    fleet.renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=TEMPLATES[name])
    worker = await fleet.add(FakeTrtllm)
    await fleet.route(worker)
    row = fleet.row(worker)
    assert row["grade"] == "compatible"
    assert all(row["features"].values()), row["explanation"]
    assert await agent_outcomes(worker.url, fleet.renderer, 40) == {"agreed"}
