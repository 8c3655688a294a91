import pytest

from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import LimitError, RenderError
from tests.support.costly_constraints import gbnf
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_sglang import FakeSglang


async def test_a_stock_engines_own_constraint_is_bounded_in_text_mode(fleet):
    router = await fleet.route(await fleet.add(FakeSglang))
    as_text = {"structured_outputs": StructuredOutputs(grammar='start: "a"')}
    with pytest.raises(LimitError, match=r"^ebnf is too deep"):
        await router.generate(fleet.chat(sampling=as_text, ebnf=gbnf(600)))
    reply = await router.generate(fleet.chat(sampling=as_text, ebnf=gbnf(6)))
    assert reply.status == 200
    await reply.body.aclose()


async def test_a_grammar_that_aborts_llama_cpp_is_not_relayed(fleet):
    router = await fleet.route(worker := await fleet.add(FakeLlamaCpp))
    request = fleet.chat(sampling={"logprobs": 1}, grammar='%llguidance {}\nstart: "a"')
    with pytest.raises(RenderError, match=r"^grammar is Lark"):
        await router.generate(request)
    assert worker.text_requests == []


@pytest.mark.parametrize("kind", [FakeSglang, FakeLlamaCpp])
async def test_a_constraint_that_text_mode_would_lose_is_refused(fleet, kind):
    router = await fleet.route(worker := await fleet.add(kind))
    lark = {"grammar": 'start: "a"'}
    sampling = {"structured_outputs": StructuredOutputs(**lark)}
    with pytest.raises(RenderError, match=r"^structured_outputs .* ignores it"):
        await router.generate(fleet.chat(sampling=sampling, structured_outputs=lark))
    assert worker.text_requests == []
