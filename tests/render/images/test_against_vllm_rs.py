"""IDs and ranges against the real `vllm-rs render`, for the families that it knows."""

import json

import httpx
import pytest

from render_serve import Renderer
from tests.support.pictures import picture, user
from tests.support.stock_servers import vllm_render_server
from tests.support.vision_models import MOONSHOT, sizes, vision_folder

pytestmark = pytest.mark.slow

CASES = [
    ("qwen2_vl", {}, {}),
    ("qwen2_vl", {}, {"max_pixels": 100_000}),
    ("qwen3_vl", {}, {}),
    ("qwen3_vl", {"config": {"model_type": "qwen3_5"}, "nested": True}, {}),
    ("kimi_k25", {}, {}),
    ("kimi_k25", MOONSHOT, {}),
    ("gemma4", {}, {}),
    ("gemma4_unified", {}, {"max_soft_tokens": 70}),
    ("llama4", {}, {}),  # vllm-rs reads no `max_patches`, so only the default compares.
    ("llava", {}, {}),
]


@pytest.mark.parametrize("case", range(len(CASES)), ids=[case[0] for case in CASES])
def test_ids_and_ranges_are_equal(case):
    name, files, overrides = CASES[case]
    folder = vision_folder(name, **files)
    renderer = Renderer.from_pretrained(folder, mm_processor_kwargs=overrides)
    flags = ["--max-model-len", 100_000]
    flags += ["--mm-processor-kwargs", json.dumps(overrides)] if overrides else []
    tried = [(1920, 1080), *(s for s in sizes(case, 40, 3000) if max(s) <= 200 * min(s))]
    different = []
    with vllm_render_server("vllm-rs", folder, *flags) as url:
        for at, size in enumerate(tried):
            turned = picture(size=(90, 400), format="JPEG", orientation=at % 8 + 1)
            body = {"model": "m", "messages": [user("a\n", picture(size=size), turned, "b")]}
            asked = body | {"mm_payload": "none"}
            reply = httpx.post(f"{url}/v1/chat/completions/render", json=asked, timeout=120)
            assert reply.status_code == 200, (size, reply.text)
            theirs, rendered = reply.json(), renderer.render(body)
            (ranges,) = theirs["features"]["mm_placeholders"].values()
            expected = theirs["token_ids"], [(r["offset"], r["length"]) for r in ranges]
            spans = [(span.start, span.end - span.start) for span in rendered.images]
            if (list(rendered.token_ids), spans) != expected:
                different.append((size, spans, expected[1]))
    assert different == []
