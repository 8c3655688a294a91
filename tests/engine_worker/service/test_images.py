"""Images in the worker, and through the router."""

import asyncio
import base64
import io
import json
import re
from dataclasses import replace

import httpx
import pytest
from PIL import Image, ImageDraw
from prometheus_client import REGISTRY

from render_serve.engine_worker.service.routes import _spans
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.protocol.errors import RenderError
from tests.support.engines import generate, tiny_engine
from tests.support.pictures import SMOLVLM, data_url, picture, user
from tests.support.processes import Server, wait_until
from tests.support.tiny_idefics3 import asking, renderer, seeing_engine, tiny_folder

RED, BLUE = picture("red", (60, 30)), picture("blue", (60, 30))
TILES = "render_serve_worker_image_tiles_total"


async def test_only_a_worker_that_can_see_offers_images(start):
    for engine, sees in ((seeing_engine(), True), (tiny_engine(), False)):
        assert ("images" in (await start(engine)).describe()["engine"]["capabilities"]) is sees


async def test_blocks_name_the_images_that_they_overlap(start):
    worker, one = await start(seeing_engine(block_size=16)), asking(RED, BLUE, max_tokens=1)
    await generate(worker, replace(one, cache_salt="salt"))
    (event,) = (await worker.snapshot())["events"]
    expected = [
        [
            [f"uuid:{IMAGE_UUID_PREFIX}{image.file.digest}", image.start - at]
            for image in one.images
            if image.start < at + 16 and at < image.end
        ]
        for at in range(0, len(event["token_ids"]), 16)
    ]
    assert max(map(len, expected)) == 2
    expected[0].append("salt")
    assert event["extra_keys"] == [keys or None for keys in expected]


async def test_truncation_finds_the_blocks_after_an_image(start):
    worker, one = await start(seeing_engine()), asking(RED, "Which one?")
    await generate(worker, one)
    (image,) = one.images
    places = _spans([[image.start, image.end, image.file.digest]], len(one.token_ids))
    await worker.truncate_cache(one.token_ids, image.end, None, images=places)
    assert (await generate(worker, one)).deltas[0].cached_tokens == image.end // 4 * 4


@pytest.mark.parametrize("item", [[0, 5, "a" * 64], [5, 99, "a" * 64], [5, 6, "a"], [5, 6], None])
def test_a_bad_place_of_an_image_is_refused(item):
    with pytest.raises(RenderError, match=r"images\[1\]"):
        _spans([[0, 5, "a" * 64], item], 10)


async def test_a_damaged_file_is_refused_at_admission(start):
    worker, one = await start(engine := seeing_engine()), asking(RED, BLUE[:-30])
    with pytest.raises(RenderError, match="damaged PNG") as caught:
        await worker.generate(one)
    assert (caught.value.param, engine.encoder.encoded) == (one.images[1].param, 0)
    assert len((await generate(worker, asking(RED))).tokens) == 8


async def test_a_picture_is_checked_and_encoded_once_and_the_metrics_say_so(start):
    worker, one = await start(engine := seeing_engine()), asking(RED)
    cutter, checked = engine.encoder.pictures.cutter, []
    cutter.check = checked.append

    def counts():
        return [REGISTRY.get_sample_value(TILES, {"outcome": x}) for x in ("encoded", "skipped")]

    encoded, skipped = counts()
    await asyncio.gather(*(generate(worker, one) for _ in range(3)))
    await generate(worker, asking(RED, "More."))
    assert len(checked) == 1
    assert counts() == [encoded + 7, skipped + 21]


@pytest.mark.slow
def test_a_worker_on_token_ids_alone_takes_images(tmp_path):
    folder, one = tiny_folder(), asking(RED, "?", split=False)
    manifest, (image,) = renderer(folder, False).fingerprint, one.images
    (path := tmp_path / "manifest.json").write_text(json.dumps(manifest.to_json()))
    place = {"offset": image.start, "length": image.end - image.start}
    body = {
        "token_ids": one.token_ids.tolist(),
        "features": {
            "mm_hashes": {"image": [image.file.digest]},
            "mm_placeholders": {"image": [place]},
        },
        "content_parts": [{"type": "image_url", "url": data_url(RED)}],
        "sampling_params": {"temperature": 0, "max_tokens": 8, "ignore_eos": True},
    }
    flags = ["--skip-tokenizer-init", "--fingerprint", path, "--dtype", "float32"]
    with Server("worker", folder, *flags) as server, httpx.Client(base_url=server.url) as client:
        reply = client.post("/inference/v1/generate", json=body, timeout=60).json()
        engine = seeing_engine(split=False)
        engine.add(one)
        expected = []
        while engine.busy:
            expected += [token for _, delta in engine.step() for token in delta.token_ids]
        assert reply["choices"][0]["token_ids"] == expected

        ids = base64.b64encode(one.token_ids.astype("<u4").tobytes()).decode()
        places = [[image.start, image.end, image.file.digest]]
        freeing = {"token_ids_b64": ids, "keep": 0, "images": places}
        assert client.post("/kv_cache/truncate", json=freeing).status_code == 200
        place["length"] -= 3
        refused = client.post("/inference/v1/generate", json=body, timeout=60)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "content_parts[0]")


def disc(colour):
    """Wide, so that it is only five tiles."""
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).ellipse((180, 5, 460, 155), colour)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_smolvlm_behind_the_router_tells_red_from_blue_and_reuses_a_picture():
    question = "What colour is the shape? Answer in one word."
    with Server("up", SMOLVLM) as up, httpx.Client(base_url=up.url, timeout=600) as client:
        wait_until(lambda: "Ready at" in up.log(), 600)
        (worker,) = client.get("/workers").json()["workers"]

        def encoded():
            metrics = client.get(f"{worker['url']}/metrics").text
            return float(re.search(rf'{TILES}{{outcome="encoded"}} (\S+)', metrics)[1])

        def ask(*messages):
            body = {"messages": messages, "temperature": 0, "max_tokens": 8}
            before, reply = encoded(), client.post("/v1/chat/completions", json=body)
            assert reply.status_code == 200, reply.text
            assert reply.headers["x-render-mode"] == "tokens"
            cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            answer = reply.json()["choices"][0]["message"]
            return answer, reply.json()["usage"]["prompt_tokens"], cached, encoded() - before

        red, length, _, tiles = ask(first := user(disc("red"), question))
        assert ("red" in red["content"].lower(), tiles) == (True, 5)

        _, _, cached, tiles = ask(first, red, user("Is it round?"))
        assert (cached >= length // 16 * 16, tiles) == (True, 0)

        blue, same_length, cached, tiles = ask(user(disc("blue"), question))
        assert "blue" in blue["content"].lower()
        assert (same_length, cached, tiles) == (length, 0, 5)

        for stream in (False, True):
            body = {"messages": [user("Look:", disc("green")[:-200])], "stream": stream}
            refused = client.post("/v1/chat/completions", json=body)
            assert refused.status_code == 400
            assert refused.json()["error"]["param"].startswith("messages[0].content[1]")
