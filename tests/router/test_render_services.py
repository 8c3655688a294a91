import asyncio
import dataclasses
import json

import pytest

from render_serve import Renderer
from render_serve.backends.client import Transport
from render_serve.protocol.errors import RenderError
from render_serve.router.render_services import RenderServices
from tests.support.data import SMOL, model_folder
from tests.support.dialects import MESSAGES
from tests.support.fake_workers import CHAT, COMPLETIONS, FakeOurs
from tests.support.fleet import metric
from tests.support.scripted_engine import make_service, request_with, serving


def job(*texts, path=CHAT, **body):
    roles = ("user", "assistant")
    if texts:
        body["messages"] = [{"role": roles[n % 2], "content": t} for n, t in enumerate(texts)]
    return path, json.dumps(body).encode()


class Front:
    """A router's first steps, with render services or without."""

    def __init__(self, renderer, *pool):
        pool = RenderServices(*pool) if pool else None
        self.service = dataclasses.replace(make_service(renderer), render_pool=pool)

    async def render(self, job):
        return (await self.service.prepare(request_with(job[1]), job[0], "render")).rendered


class Recording(Transport):
    def __init__(self):
        super().__init__("key", 60)
        self.urls = []

    async def fetch(self, url, *rest):
        self.urls.append(url)
        return await super().fetch(url, *rest)


@pytest.fixture
async def transport():
    async with Recording() as transport:
        yield transport


@pytest.fixture(scope="module")
def services(smol):
    service = make_service(smol, api_key="key")
    with serving(service) as first, serving(service) as second:
        yield [first, second]


def counts():
    results = ("ok", "refused", "failed", "mismatch", "unavailable")
    return {result: metric("remote_renders_total", result=result) for result in results}


def since(before):
    return {result: n - before[result] for result, n in counts().items() if n != before[result]}


async def test_remote_prompts_equal_local_ones(smol, services, transport):
    local, before = Front(smol), counts()
    remote = Front(smol, services, transport)
    moved = job("Hi", "Yes?", "<|im_end|>", path=MESSAGES, system="A message of its own.")
    for work in (job("Hi <|im_end|>"), job(path=COMPLETIONS, prompt=["a", "b c"]), moved):
        for ours, theirs in zip(await local.render(work), await remote.render(work), strict=True):
            for name in ("token_ids", "fingerprint", "features", "escaped", "date", "warnings"):
                assert getattr(theirs, name) == getattr(ours, name)
            assert [w.param for w in theirs.warnings] == [w.param for w in ours.warnings]
    with pytest.raises(RenderError, match="8192"):
        await remote.render(job("word " * 9000))
    assert since(before) == {"ok": 3, "refused": 1}


async def test_prefixes_and_masks_are_rendered_by_the_router(smol, services, transport):
    remote = Front(smol, services, transport)
    prefix = (await remote.render(job("Hi")))[0].token_ids + smol.render_request(
        COMPLETIONS, {"prompt": "Yes?<|im_end|>"}
    )[0].token_ids
    (kept,) = await remote.render(job("Hi", "Yes?", "Bye", prefix_token_ids=prefix))
    (masked,) = await remote.render(job("Hi", "Yes?", return_assistant_tokens_mask=True))
    assert (kept.kept_tokens, sum(masked.assistant_tokens_mask)) == (len(prefix), 3)
    assert len(transport.urls) == 1


async def test_a_services_context_length_does_not_show(smol, transport):
    short = Renderer.from_pretrained(model_folder(SMOL), max_model_len=100)
    long = "word " * 200
    for ours, theirs, work in (
        (smol, short, job(long, truncate_prompt_tokens=-1)),
        (smol, short, job("Hi", max_tokens=99)),
        (short, smol, job(long, truncate_prompt_tokens=-1)),
    ):
        with serving(make_service(theirs)) as url:
            local = Front(ours)
            (expected,) = await local.render(work)
            (got,) = await Front(ours, [url], transport).render(work)
        assert (got.token_ids, got.warnings) == (expected.token_ids, expected.warnings)


async def test_only_one_request_waits_on_a_service_that_had_failed(smol, fleet, transport):
    now, before, frozen = [0], counts(), await fleet.add(FakeOurs)
    frozen.thawed.clear()
    transport.timeout_s = 0.05
    remote = Front(smol, [frozen.url], transport, lambda: now[0])
    for now[0] in (0, 60):
        await asyncio.gather(*(remote.render(job("Hi")) for _ in range(3)))
    assert since(before) == {"failed": 4, "unavailable": 2}


async def test_a_conversation_stays_on_one_service(smol, services, transport):
    remote = Front(smol, services, transport)
    for n in range(30):
        await remote.render(job(f"Question {n}"))
        await remote.render(job(f"Question {n}", "Answer", "More"))
    assert transport.urls[::2] == transport.urls[1::2]
    assert len(set(transport.urls)) == 2


async def test_another_digest_is_rendered_locally_and_asked_again_later(smol, odd, transport):
    now, before = [0], counts()
    with serving(make_service(odd)) as url:
        remote = Front(smol, [url], transport, lambda: now[0])
        for now[0] in (0, 1, 60):
            (rendered,) = await remote.render(job("Hi"))
            assert rendered.fingerprint == smol.fingerprint.digest
    assert since(before) == {"mismatch": 2, "unavailable": 1}


async def test_a_service_that_is_odd_or_gone_is_rendered_around(smol, fleet, transport):
    before, other = counts(), await fleet.add(FakeOurs)
    for _ in range(2):
        remote = Front(smol, [other.url], transport)
        assert "Hi" in (await remote.render(job("Hi")))[0].text
        await other.kill()
    assert since(before) == {"failed": 2}
