"""The llama.cpp adapter against its stand-in, and the constraints that are written for it."""

import re

import pytest

from render_serve import Renderer
from render_serve.backends import gbnf
from render_serve.backends.backend import Unaskable
from render_serve.backends.llamacpp import LlamaCpp
from render_serve.backends.prediction import Imitation
from render_serve.pipeline.probes import PROBE_DATE, Probe
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from tests.support.chats import say
from tests.support.data import SMOL, model_folder
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_workers import CHAT, continuation
from tests.support.fleet import ids_request, until

TOKENS = continuation([5, 6, 7], 6)


async def test_the_eos_comes_with_the_finish_and_the_cached_tokens(fleet, smol, monkeypatch):
    monkeypatch.setattr(smol.served_as().renderer, "eos_token_ids", (TOKENS[2],))
    worker = await fleet.add(FakeLlamaCpp)
    worker.eos = TOKENS[2]
    router = await fleet.route(f"{worker.url},digest={smol.fingerprint.digest}")
    worker.faults.append((3, "hang"))  # Before the event that says why it stopped.
    *_, last = [delta async for delta in await router.generate(ids_request())]
    assert last.token_ids[-1] == TOKENS[2]
    assert (last.finish_reason, last.stop_reason, last.cached_tokens) == ("stop", None, 3)


async def test_a_restart_between_two_checks_is_noticed(fleet, odd):
    worker = await fleet.add(FakeLlamaCpp)
    await fleet.route(worker)
    assert fleet.row(worker)["grade"] == "compatible"
    worker.renderer, worker.boot_id = odd, "restart"
    await until(lambda: not fleet.row(worker)["features"]["chat"])


async def test_a_fixed_marker_is_not_taken_for_one_long_run(fleet, smol):
    worker = await fleet.add(FakeLlamaCpp)
    worker.draws_marker = False
    router = await fleet.route(f"{worker.url},digest={smol.fingerprint.digest}")
    assert (await router.workers[0].known.backend.poll()).boot_id is None


@pytest.mark.parametrize(
    "shape",
    [
        *({"regex": r} for r in (r"\p{L}", "[[:alpha:]]", "[a-z&&q]", "(?i)a", "(?i:a)", r"\ba")),
        *({"regex": r} for r in ("a{2000}", "a{2000,}", "(a*)*", "(?=a)a", r"(a)\1", "(" * 999)),
        {"regex": "".join(rf"[\w{chr(0x2190 + n)}]" for n in range(99))},
        {"json": {"type": "string", "minLength": 2000}},
        {"json": {"type": "string", "pattern": r"^\p{L}$"}},
    ],
    ids=lambda shape: str(shape)[:40],
)
async def test_a_constraint_that_it_would_drop_or_misread_is_refused(fleet, smol, shape):
    worker = await fleet.add(FakeLlamaCpp)
    router = await fleet.route(f"{worker.url},digest={smol.fingerprint.digest}")
    with pytest.raises(RenderError, match=r"llama\.cpp cannot enforce"):
        await router.generate(
            ids_request(sampling={"structured_outputs": StructuredOutputs(**shape)})
        )
    assert worker.token_requests == []
    assert fleet.is_idle()


@pytest.mark.parametrize("pattern", [r"[\w\.\-]+@\d\/\s?", r"\D\W\S\\\[[^\]\d]"])
def test_a_schemas_pattern_keeps_its_meaning(pattern):
    plain = gbnf.readable_schema({"pattern": pattern})["pattern"]
    assert set(re.findall(r"\\(.)", plain)) <= set("Ux\\")
    texts = ["a.-_@7/ ", "a@7/", "a!@7/", "a@x/", "a-b\\[x", "1-b\\[x", "a-b\\[]", "aab\\[x"]
    matches = [bool(re.fullmatch(pattern, text)) for text in texts]
    assert [bool(re.fullmatch(plain, text)) for text in texts] == matches
    assert any(matches)


def test_only_keywords_of_a_schema_are_rewritten():
    data = {"pattern": r"\d", "maxLength": 9999}
    properties = {"pattern": {"const": data}, "maxItems": {"maxLength": 1999}}
    schema = {"properties": properties, "maxItems": 501, "maximum": 9999}
    assert gbnf.readable_schema(schema) == {"properties": properties, "maximum": 9999}


@pytest.mark.parametrize("parameters", [{}, {"properties": {"n": {"default": 1234567.0}}}])
def test_a_live_request_that_its_jinja_writes_another_way_is_not_predicted(parameters):
    template = "{% for t in tools %}{{ t.function.parameters.properties.items() }}{% endfor %}"
    renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=template)
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    probe = Probe("live", None, CHAT, {"messages": [say("user", "Hi")], "tools": [tool]})
    files = Imitation(renderer.served_as(), "file")
    with pytest.raises(Unaskable):
        LlamaCpp(None, "", {}, []).predict(probe, PROBE_DATE, files)


def test_a_part_that_is_a_bare_string_is_not_predicted(smol):
    probe = Probe("live", None, CHAT, {"messages": [{"role": "user", "content": ["Hi"]}]})
    with pytest.raises(Unaskable):
        LlamaCpp(None, "", {}, []).predict(probe, PROBE_DATE, Imitation(smol.served_as(), "file"))
