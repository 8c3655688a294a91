"""Images beside token IDs: the probes, the gate and each live request's check, before stand-ins."""

import asyncio
import dataclasses
import functools
import gc
import json
import logging
import re
import weakref

import pytest

from render_serve import Renderer
from render_serve.backends.image_probes import ImageProbes
from render_serve.backends.profile import Grade, Profile
from render_serve.backends.streams import ChunkDecoder, Misexpanded
from render_serve.backends.vllm import Vllm
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.errors import Quarantined, RenderError, Unavailable
from render_serve.protocol.rendered import Feature
from render_serve.router.pool import monitor
from render_serve.router.scheduling.gate import decide, needs_of
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_vllm import FakeVisionVllm
from tests.support.fake_workers import POISON, FakeOurs, continuation, event
from tests.support.fleet import Fleet, ids_request, metric, tokens_of, until
from tests.support.pictures import picture, user
from tests.support.vision_models import vision_folder

RED, BLUE, ODD = picture("red"), picture("blue"), picture(size=(333, 48))
REMOTE = {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}


@functools.cache
def pixtral(longest_edge=280, **options):
    """Its rows end in a token of their own, so a rotation shows."""
    folder = vision_folder("mistral3", image={"size": {"longest_edge": longest_edge}})
    return Renderer.from_pretrained(folder, **options)


@pytest.fixture
async def fleet():
    fleet = Fleet(pixtral())
    async with fleet.cleanup:
        yield fleet
        assert not hasattr(fleet, "router") or fleet.is_idle()


async def vllm(fleet, renderer=None, **settings):
    worker = await fleet.add(FakeVisionVllm, renderer)
    vars(worker).update(settings)
    return worker


async def vouched(fleet, *workers, **options):
    """With only the one probe of images, since those of text would take most of the time."""
    urls = (getattr(worker, "url", worker) for worker in workers)
    await fleet.route(*(f"{url},digest={fleet.renderer.digest}" for url in urls), **options)
    for worker in workers:
        getattr(worker, "token_requests", []).clear()


def ask(fleet, *parts, sampling=None):
    message = user(*parts)
    images = fleet.renderer.render({"messages": [message]}).images
    return dataclasses.replace(fleet.chat(message["content"], sampling), images=images)


def as_ids(request):
    return dataclasses.replace(request, origin=None)


async def route_of(fleet, request):
    reply = await fleet.router.generate(request)
    if hasattr(reply, "body"):
        await reply.body.aclose()
    else:
        assert await tokens_of(reply) == continuation(request.token_ids, 6)
    return reply.headers.get("x-render-reason", "tokens")


async def test_vllm_gets_bare_placeholders_and_each_file_under_its_digest(fleet):
    worker = await vllm(fleet)
    await fleet.route(worker, recheck_rate=1)
    assert (fleet.row(worker)["features"]["images"], fleet.row(worker)["explanation"]) == (True, "")
    request, agreed = ask(fleet, RED, "or [IMG]", BLUE), metric("rechecks_total", result="agreed")
    worker.sizes.clear()
    assert await route_of(fleet, request) == "tokens"
    sent = worker.token_requests[-1]
    assert sent["token_ids"].count(fleet.renderer.tokenizer.token_to_id("[IMG]")) == 2
    assert sent["content_parts"] == [
        {"type": "image_url", "url": file.url, "uuid": f"render-serve:{file.digest}"}
        for file, *_ in request.images
    ]
    await until(lambda: metric("rechecks_total", result="agreed") > agreed)
    assert len(worker.sizes) == 2  # The re-check has left them out.

    # The same process is spared the large pictures when it is inspected again.
    (known,) = (each.known for each in fleet.router.workers)
    fleet.router.workers[0].doubt("a test", stale=True)
    await until(lambda: fleet.router.workers[0].known is not known)
    assert fleet.row(worker)["features"]["images"]
    assert max(worker.sizes) < (1000,)


@pytest.mark.parametrize(
    ("edge", "settings", "said"),
    [
        (280, {"most_images": 1}, "At most 1 image"),
        (280, {"rotates": False}, "two-images"),
        (308, {}, "two-images.*same --mm-processor-kwargs"),
    ],
)
async def test_an_engine_that_fails_at_images_gets_them_as_text_and_the_rest_as_ids(
    fleet, edge, settings, said
):
    worker = await vllm(fleet, pixtral(edge), **settings)
    await fleet.route(worker)
    assert re.fullmatch(f"images .*{said}.*", fleet.row(worker)["explanation"], re.DOTALL)
    assert await route_of(fleet, ask(fleet, "Hello")) == "tokens"
    assert await route_of(fleet, ask(fleet, RED)) == "probe_failed: images"
    with pytest.raises(Unavailable, match="control tokens"):
        await route_of(fleet, ask(fleet, "[IMG]", RED))
    with pytest.raises(Unavailable, match="renders 'images' differently"):
        await route_of(fleet, as_ids(ask(fleet, RED)))


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("qwen2_vl", {"max_pixels": 12_000_000}),
        ("qwen2_vl", {"max_pixels": 16_777_216}),
        ("qwen2_vl", {"min_pixels": 200_704}),
        ("qwen3_vl", {"max_pixels": 20_000_000}),
        ("idefics3", {"do_image_splitting": False}),
    ],
)
def test_some_probe_has_other_tokens_under_another_setting(family, setting):
    ours, probes = _probed(family)
    theirs = Renderer.from_pretrained(vision_folder(family, image=setting)).image_processor
    sizes = [image.file[1:3] for probe in probes.expansions for image in probe.request.images]
    assert any(ours.expand(*size) != theirs.expand(*size) for size in sizes)
    assert max(len(json.dumps(probe.body)) for probe in probes.chats) < 20_000


@functools.cache
def _probed(family):
    renderer = Renderer.from_pretrained(vision_folder(family))
    return renderer.image_processor, ImageProbes(renderer.served_as())


def test_probes_keep_to_our_own_limits(smol):
    assert ImageProbes(smol.served_as()).chats == []
    limited = pixtral(limit_mm_per_prompt=1, max_image_pixels=50_000).served_as()
    assert [len(probe.request.images) for probe in ImageProbes(limited).expansions] == [1, 1]


async def test_without_a_way_to_send_them_they_go_as_text_even_where_mismatches_are_refused(fleet):
    worker = await vllm(fleet, scale_out=False)
    await fleet.route(worker, on_mismatch="reject")
    assert "--enable-scale-out" in fleet.row(worker)["explanation"]
    assert await route_of(fleet, ask(fleet, RED)) == "capability: images"
    assert not worker.sizes
    with pytest.raises(RenderError, match=r"no worker supports images.*--enable-scale-out"):
        await route_of(fleet, as_ids(ask(fleet, RED)))
    with pytest.raises(Unavailable, match=r"control tokens \(vLLM needs --enable-scale-out"):
        await route_of(fleet, ask(fleet, "[IMG]", RED))


@pytest.mark.parametrize("kind", [FakeLlamaCpp, FakeVisionVllm])
async def test_a_stated_digest_does_not_vouch_for_images(fleet, kind):
    worker = await fleet.add(kind)
    worker.most_images = 0
    await vouched(fleet, worker)
    assert fleet.row(worker)["explanation"].startswith("images")
    assert await route_of(fleet, ask(fleet, RED)) == "capability: images"


async def test_an_engine_too_busy_to_run_a_probe_is_of_use_all_the_same(fleet):
    worker = await vllm(fleet)
    worker.faults.append(
        (0, event({"error": {"message": "The engine is currently busy", "code": 503}}))
    )
    await fleet.route(worker)
    assert not worker.faults
    assert await route_of(fleet, ask(fleet, RED)) == "tokens"


async def test_an_engine_that_was_too_busy_for_every_probe_is_asked_again(fleet, monkeypatch):
    monkeypatch.setattr(monitor, "_REPROBE_INTERVALS", 2)
    worker = await vllm(fleet)
    worker.faults.extend([429, 429])
    await vouched(fleet, worker)
    await until(lambda: not fleet.row(worker)["explanation"])
    assert not worker.faults
    assert await route_of(fleet, ask(fleet, RED)) == "tokens"


async def test_the_rust_server_gets_a_bias_beside_images_as_text(fleet):
    await vouched(fleet, await vllm(fleet, rust=True))
    biased = {"logit_bias": {5: 1.0}}
    assert await route_of(fleet, ask(fleet, RED, sampling=biased)) == "capability: logit_bias"
    assert await route_of(fleet, ask(fleet, "Hello", sampling=biased)) == "tokens"


def test_the_gate(fleet):
    digest = fleet.renderer.digest
    stock = Profile(grade=Grade.STATED, digests=(digest,), capabilities=frozenset({"images"}))
    ours = dataclasses.replace(stock, ours=True, grade=Grade.MATCHED, escapes=True)
    blind = dataclasses.replace(ours, capabilities=frozenset())
    plain, escaped = ask(fleet, RED), ask(fleet, "[IMG]", RED)
    origin = dataclasses.replace(plain.origin, features=plain.origin.features | {Feature.MEDIA})
    remote = dataclasses.replace(plain, origin=origin)
    for request, profile, expected in [
        (escaped, ours, ("tokens", "matched", "")),
        (plain, blind, (None, "capability", "images")),
        (as_ids(plain), blind, (None, "capability", "images")),
        (dataclasses.replace(plain, images=()), blind, ("tokens", "matched", "")),
        (plain, stock, ("tokens", "stated", "")),
        (escaped, stock, (None, "control_text", "")),
        (as_ids(plain), stock, (None, "capability", "escaped_images")),
        (as_ids(plain), ours, ("tokens", "matched", "")),
        (remote, stock, ("text", "media", "")),
        (remote, ours, (None, "capability", "media")),
    ]:
        assert decide(needs_of(request, digest), profile, True) == expected


async def test_a_difference_that_no_probe_saw_sends_that_request_as_text(fleet, caplog):
    worker = await vllm(fleet, odd_width=333)
    await vouched(fleet, worker)
    before = metric("mismatches_total", found_by="images")
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert await route_of(fleet, ask(fleet, ODD)) == "misexpanded: images"
    assert metric("mismatches_total", found_by="images") == before + 2
    assert caplog.text.count("expands an image another way") == 1
    assert "its prompt has" in fleet.row(worker)["explanation"]
    assert await route_of(fleet, ask(fleet, RED)) == "tokens"
    assert fleet.router.workers[0].failures == 0


async def test_what_cannot_go_as_text_is_tried_on_other_workers_and_then_refused(fleet):
    odd, sound = await vllm(fleet, odd_width=333), await vllm(fleet)
    await vouched(fleet, odd, sound)
    request = ask(fleet, "[IMG]", ODD)
    while not odd.token_requests:
        request = dataclasses.replace(request, cache_salt=f"{request.cache_salt}!")
        assert await fleet.served_by(request) == sound.url
    sound.odd_width, before = 333, len(odd.token_requests + sound.token_requests)
    with pytest.raises(Unavailable, match="other tokens of its images"):
        await route_of(fleet, as_ids(request))
    assert len(odd.token_requests + sound.token_requests) == before + 3


@pytest.mark.parametrize(
    ("told", "said"),
    [
        ({"prompt_token_ids": [5, 9, 7]}, "at token 1"),
        ({"usage": {"prompt_tokens": 4}}, "has 4 tokens, and ours 3"),
    ],
)
def test_both_other_ids_and_another_length_are_a_difference(told, said):
    decoder = ChunkDecoder(SamplingParams())
    assert decoder.feed(event(told)) == []
    decoder.expected = ids_request().token_ids
    with pytest.raises(Misexpanded, match=said):
        decoder.feed(event(told))


@pytest.mark.parametrize(("status", "most_images"), [(400, 2), (500, 2), (500, 1)])
async def test_a_damaged_file_is_the_callers_fault(fleet, monkeypatch, status, most_images):
    """An engine that takes only one image gets it as text."""
    monkeypatch.setattr(Vllm, "bad_image", re.compile("as scripted"))
    workers = [await vllm(fleet, most_images=most_images) for _ in range(2)]
    await vouched(fleet, *workers)
    for worker in workers:
        worker.faults.append(status)
    with pytest.raises(RenderError, match="as scripted"):
        await route_of(fleet, ask(fleet, RED))
    assert sum(len(worker.faults) for worker in workers) == 1
    assert [(w.failures, w.state) for w in fleet.router.workers] == [(0, "up")] * 2


async def test_a_refusal_names_the_image_where_the_caller_wrote_it(fleet):
    worker = await vllm(fleet)
    await vouched(fleet, worker)
    said = {"message": "content_parts[1] is damaged", "param": "content_parts[1]", "code": 400}
    worker.faults.append((0, event({"error": said})))
    request = ask(fleet, RED, "or", BLUE)
    with pytest.raises(RenderError) as refusal:
        await route_of(fleet, request)
    param = request.images[1].param
    assert param.startswith("messages[0].content[2]")
    assert (refusal.value.message, refusal.value.param) == (f"{param} is damaged", param)


async def test_a_stream_moves_with_its_images(fleet):
    workers = [await vllm(fleet) for _ in range(2)]
    await vouched(fleet, *workers)
    workers[0].faults = workers[1].faults
    workers[0].faults.append((3, "cut"))
    assert await route_of(fleet, ask(fleet, RED, "Hello")) == "tokens"
    assert [len(sent["content_parts"]) for w in workers for sent in w.token_requests] == [1, 1]


async def test_a_picture_that_kills_workers_does_not_bar_another_of_its_size(fleet):
    workers = [await vllm(fleet) for _ in range(3)]
    await vouched(fleet, *workers)
    red, blue = (as_ids(ask(fleet, file, sampling={"temperature": POISON})) for file in (RED, BLUE))
    for worker in workers:
        worker.poison = (0, "die")
    with pytest.raises(Quarantined):
        await route_of(fleet, red)
    for worker in workers:
        worker.poison = None
    assert await route_of(fleet, blue) == "tokens"


@pytest.mark.parametrize(
    ("settings", "pulls"), [({}, True), ({"odd_width": 333}, False), ({"most_images": 0}, False)]
)
async def test_only_a_prefill_of_the_same_tokens_is_pulled(fleet, settings, pulls):
    prefill, decode = await vllm(fleet, **settings), await vllm(fleet)
    roles = f"{prefill.url},role=prefill", f"{decode.url},role=decode"
    await vouched(fleet, *roles, split_min_tokens=16)
    assert await route_of(fleet, ask(fleet, ODD)) == "tokens"
    assert ("kv_transfer_params" in decode.token_requests[-1]) == pulls
    assert len(decode.token_requests[-1]["content_parts"]) == 1


async def test_a_caller_cannot_file_a_picture_under_one_of_our_names(fleet):
    await vouched(fleet, await vllm(fleet))
    digest = ask(fleet, RED).images[0].file.digest

    def named(uuid):
        body = json.dumps({"model": "m", "messages": [{"content": [REMOTE | {"uuid": uuid}]}]})
        request = ask(fleet, "Hello")
        body, features = body.replace("-", "\\u002d").encode(), frozenset({Feature.MEDIA})
        origin = dataclasses.replace(request.origin, body=body, features=features)
        return dataclasses.replace(request, origin=origin)

    assert await route_of(fleet, named(digest)) == "media"
    with pytest.raises(RenderError, match="uuid must not start"):
        await route_of(fleet, named(f"render-serve:{digest}"))


@pytest.mark.parametrize("read", [0, 1])
async def test_a_closed_stream_keeps_no_files_until_a_collection(fleet, read):
    await vouched(fleet, await vllm(fleet))
    stream = await fleet.router.generate(ask(fleet, RED))
    gc.disable()
    try:
        deltas, left = aiter(stream), weakref.ref(stream)
        for _ in range(read):
            await anext(deltas)
        await stream.aclose()
        del stream, deltas
        await until(lambda: left() is None)  # The loop finalizes an abandoned generator.
    finally:
        gc.enable()


async def test_a_reply_from_our_worker_opens_before_the_pictures_are_encoded(fleet):
    worker = await fleet.add(FakeOurs, capabilities=["images"])
    await fleet.route(worker)
    worker.faults.append((0, "hang"))
    request = ask(fleet, RED)
    stream = await asyncio.wait_for(fleet.router.generate(request), 60)
    worker.resume.set()
    assert await tokens_of(stream) == continuation(request.token_ids, 6)
