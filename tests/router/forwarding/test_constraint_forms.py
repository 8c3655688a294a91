"""Each worker gets the best form of a constraint that it can take, and none is passed over."""

import json

import pytest

from render_serve.protocol.engine import NOT_STRICT, StructuredOutputs
from render_serve.protocol.errors import RenderError
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs, continuation, event
from tests.support.fleet import ids_request, tokens_of

LARK, TAG, SCHEMA = 'start: "own"', '{"type": "structural_tag"}', {"title": "portable"}
OWN = StructuredOutputs(grammar=LARK, structural_tag=TAG)
PROMPT = [5, 6, 7]
OUTPUT = continuation(PROMPT, 6)
REFUSAL = event({"error": {"message": "bad grammar", "code": 400}})


async def served(fleet, kind, portable=True, own=OWN, faults=(), **settings):
    """The form of each call that reached the worker, and the reply's warnings."""
    worker = await fleet.add(kind)
    vars(worker).update(settings)
    vouch = "" if kind is FakeOurs else f",digest={fleet.renderer.fingerprint.digest}"
    router = await fleet.route(worker.url + vouch)
    worker.faults.extend(faults)
    shape = StructuredOutputs(json=SCHEMA, after_token_ids=own.after_token_ids)
    sampling = {"own_syntax": own, "structured_outputs": shape if portable else None}
    stream = await router.generate(ids_request(PROMPT, sampling=sampling))
    assert await tokens_of(stream) == OUTPUT
    assert fleet.is_idle()
    words = {"lark": "start:", "tag": "structural_tag", "portable": "portable"}
    bodies = map(json.dumps, worker.token_requests)
    forms = ["+".join(form for form, word in words.items() if word in body) for body in bodies]
    return forms, list(stream.warnings)


@pytest.mark.parametrize(
    ("kind", "settings", "form"),
    [
        (FakeOurs, {"capabilities": ["structured_outputs", "grammar"]}, "lark"),
        (FakeVllm, {}, "lark"),
        (FakeVllm, {"version": "0.34.0"}, None),
        (FakeVllm, {"refused_constraints": ["grammar"]}, None),
        (FakeSglang, {}, "tag"),
        (FakeSglang, {"info": {"grammar_backend": "llguidance"}}, "lark"),
        (FakeSglang, {"info": {"version": "0.5.3"}}, None),
        (FakeLlamaCpp, {}, None),
    ],
)
@pytest.mark.parametrize("portable", [True, False])
async def test_a_worker_gets_the_form_that_it_takes(fleet, kind, settings, form, portable):
    forms, warnings = await served(fleet, kind, portable, **settings)
    assert forms == [form or "portable" * portable]
    assert warnings == ([] if form or portable else [NOT_STRICT])


async def test_a_reasoning_parser_must_not_delay_the_grammar(fleet):
    settings = {"reasoning_parser": True, "scale_out": False}
    assert await served(fleet, FakeVllm, False, **settings) == ([""], [NOT_STRICT])


@pytest.mark.parametrize(
    ("kind", "fault", "form"), [(FakeVllm, 400, "lark"), (FakeSglang, (0, REFUSAL), "tag")]
)
@pytest.mark.parametrize("portable", [True, False])
async def test_a_refused_grammar_gives_way_to_the_portable_form(fleet, kind, fault, form, portable):
    forms, warnings = await served(fleet, kind, portable, faults=[fault])
    assert forms == [form, "portable" * portable]
    assert warnings == ([] if portable else [NOT_STRICT])


async def test_a_refusal_of_both_forms_reaches_the_caller(fleet):
    with pytest.raises(RenderError, match="bad grammar"):
        await served(fleet, FakeSglang, faults=[(0, REFUSAL)] * 2)


async def test_a_reply_that_has_begun_keeps_its_form(fleet):
    worker = await fleet.add(FakeSglang)
    router = await fleet.route(f"{worker.url},digest={fleet.renderer.fingerprint.digest}")
    worker.faults.append((1, "hang"))
    stream = await router.generate(ids_request(PROMPT, sampling={"own_syntax": OWN}))
    deltas = aiter(stream)
    await anext(deltas)
    worker.say(REFUSAL)
    with pytest.raises(RenderError, match="bad grammar"):
        await anext(deltas)
    await stream.aclose()


@pytest.mark.parametrize("portable", [True, False])
async def test_a_grammar_may_be_refused_after_the_reasoning(fleet, portable):
    own = StructuredOutputs(grammar=LARK, after_token_ids=(OUTPUT[1],))
    forms, _ = await served(fleet, FakeVllm, portable, own, faults=[(None, None), 400])
    assert forms == ["", "lark", "portable" * portable]


async def test_strict_tools_do_not_stand_in_the_way_of_a_failover(fleet):
    forms, warnings = await served(fleet, FakeVllm, False, faults=[(2, "cut")])
    assert (forms, warnings) == (["lark", ""], [NOT_STRICT])
