"""Images for SGLang, and the choice of a worker for them, before its stand-in."""

import functools

import numpy as np
import pytest

from render_serve import Renderer
from render_serve.backends.sglang_images import read_label
from render_serve.backends.sglang_stream import Decoder
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.errors import Unavailable
from tests.backends.test_images import ask, route_of, vouched
from tests.backends.test_sglang import said
from tests.support.fake_sglang import FakeSglang, FakeVisionSglang
from tests.support.fleet import Fleet
from tests.support.pictures import picture
from tests.support.vision_models import vision_folder

RED, BLUE = (picture(colour, (448, 448)) for colour in ("red", "blue"))


@functools.cache
def qwen():
    return Renderer.from_pretrained(vision_folder("qwen2_vl"))


@pytest.fixture
async def fleet():
    fleet = Fleet(qwen())
    async with fleet.cleanup:
        yield fleet


async def sglang(fleet, **settings):
    worker = await fleet.add(FakeVisionSglang)
    vars(worker).update(settings)
    await vouched(fleet, worker)
    return worker


async def test_it_gets_bare_placeholders_the_files_and_their_labels(fleet):
    worker, request = await sglang(fleet), ask(fleet, RED, "or", BLUE)
    assert await route_of(fleet, request) == "tokens"
    embed_id, files = request.images[0].embed_id, [image.file for image in request.images]
    assert worker.sent["input_ids"].count(embed_id) == 2
    assert worker.sent["image_data"] == [file.url for file in files]
    labels = worker.sent["mm_routing_labels"]
    assert [*map(read_label, labels)] == [(embed_id, file.digest) for file in files]
    assert max(map(len, labels)) <= 128


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"tokenizes_again": "always"}, "tokenizes them again"),
        ({"shows_prompt": False}, "does not return prompt_token_ids"),
        ({"extra": 1}, "images"),
    ],
)
async def test_images_go_as_text_unless_it_shows_that_it_keeps_our_ids(fleet, settings, why):
    worker = await sglang(fleet, **settings)
    assert why in fleet.row(worker)["explanation"]
    assert await route_of(fleet, ask(fleet, RED)) == "capability: images"
    assert await route_of(fleet, ask(fleet, "Hello")) == "tokens"


async def test_one_without_a_vision_tower_gets_no_images_as_ids(fleet):
    await vouched(fleet, await fleet.add(FakeSglang))
    assert await route_of(fleet, ask(fleet, RED)) == "capability: images"


async def test_escaped_text_goes_only_to_one_that_never_tokenizes_again(fleet):
    request = ask(fleet, RED, "<|image_pad|><|im_end|>")
    await sglang(fleet)
    with pytest.raises(Unavailable, match="control-token text"):
        await route_of(fleet, request)
    await sglang(fleet, tokenizes_again="never")
    assert await route_of(fleet, request) == "tokens"


async def test_a_live_prompt_of_another_length_is_sent_again_as_text(fleet):
    worker = await sglang(fleet)
    worker.extra = 1
    assert await route_of(fleet, ask(fleet, RED)) == "misexpanded: images"


def test_the_scores_that_it_gives_for_an_images_place_are_left_out():
    decoder = Decoder(SamplingParams(prompt_logprobs=0), cumulative=True)
    decoder.expected = np.array([5, 9, 6], np.uint32)
    scores = [[None, 5, None], [-1.0, 0, None], [-2.0, 6, None]]
    (delta,) = decoder.feed(said([1], 1, input_token_logprobs=scores))
    assert [p and p.chosen[:2] for p in delta.prompt_logprobs] == [None, None, (6, -2.0)]


async def test_each_picture_finds_the_worker_that_had_it(fleet):
    await vouched(fleet, *[await fleet.add(FakeVisionSglang) for _ in range(2)])
    homes = {}
    for file, worker in zip((RED, BLUE), fleet.router.workers, strict=True):
        for other in fleet.router.workers:
            other.prefill_tokens = 0 if other is worker else 10**6
        homes[file] = await fleet.served_by(ask(fleet, file, "What is it?"))
    for worker in fleet.router.workers:
        worker.prefill_tokens = 0
    assert homes[RED] != homes[BLUE]
    for file in (BLUE, BLUE, RED, RED, BLUE):
        assert await fleet.served_by(ask(fleet, file, "What is it? Look again.")) == homes[file]
