"""The real `vllm serve` expands bare placeholders to our IDs, for made-up vision models."""

import json

import httpx
import pytest

from tests.backends.test_vllm_server import metric, routed
from tests.support.dialects import CHAT
from tests.support.pictures import picture, user
from tests.support.stock_servers import vllm_serve_without_weights
from tests.support.vision_models import FAMILIES, vision_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FLAGS = ("--enable-scale-out", "--max-model-len", 32768)
PATIENT = ["--health-timeout=300"]
# vLLM picks its class by the first, and reads some sizes from config.json alone.
CONFIGS = {
    "gemma3": {"architectures": ["Gemma3ForConditionalGeneration"]},
    "internvl": {"architectures": ["InternVLForConditionalGeneration"]},
    "qwen2_vl": {"architectures": ["Qwen2VLForConditionalGeneration"]},
    "mistral3": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "vision_config": {"model_type": "pixtral", "patch_size": 14, "image_size": 1540},
    },
}
WIDE, TURNED = picture(size=(300, 200)), picture("blue", (90, 500), "JPEG", orientation=6)


def folder_of(name):
    folder = vision_folder(name, config=CONFIGS[name])
    if name == "gemma3":  # vLLM looks its newlines up as they stand.
        text = json.dumps(json.loads((folder / "tokenizer.json").read_text()), ensure_ascii=False)
        tokenizer = json.loads(text.replace("Ċ", "\\n").replace("Ġ", " "))
        tokenizer |= {"pre_tokenizer": None, "decoder": {"type": "Fuse"}}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def ask(front, *parts):
    return front.http.post(CHAT, json={"model": "m", "messages": [user(*parts)], "max_tokens": 1})


def check_prompts(front, name):
    """The router compares each of vLLM's prompts with its own, and `front` sees that it went on."""
    assert (front.rows()[0]["features"]["images"], front.rows()[0]["explanation"]) == (True, "")
    shown = FAMILIES[name].shown.strip()
    for parts in [(WIDE, TURNED), ("a\n", WIDE, "\n\nb"), ("a\n\n", WIDE), (shown, WIDE, shown)]:
        assert ask(front, *parts).status_code == 200
    assert not metric(front.url, "render_serve_router_mismatches_total")


@pytest.mark.parametrize("name", ["mistral3", "internvl"])
def test_the_python_server(name):
    folder = folder_of(name)
    with vllm_serve_without_weights(folder, *FLAGS) as url, routed(folder, url, flags=PATIENT) as f:
        check_prompts(f, name)


def test_gemmas_newlines():
    folder = folder_of("gemma3")
    with vllm_serve_without_weights(folder, *FLAGS) as url, routed(folder, url, flags=PATIENT) as f:
        check_prompts(f, "gemma3")
        # vLLM joins up to four newlines, and the tokenizer more.
        f.mode = "text"
        assert ask(f, "a\n\n\n\n", WIDE).headers["x-render-reason"] == "misexpanded: images"
        # It fails at this one however it is sent, which must not count against it.
        body = {"model": "m", "messages": [user(WIDE, "\nb")]}
        assert httpx.post(url + CHAT, json=body).status_code == 500
        assert ask(f, WIDE, "\nb").status_code == 400
        assert not metric(f.url, "render_serve_router_retries_total")


def test_the_rust_server_and_another_pixel_limit():
    folder = folder_of("qwen2_vl")
    with vllm_serve_without_weights(folder, *FLAGS, rust=True) as url:
        with routed(folder, url, flags=PATIENT) as front:
            check_prompts(front, "qwen2_vl")
        for limit in (12_000_000, 16_000_000):
            flags = [*PATIENT, f'--mm-processor-kwargs={{"max_pixels": {limit}}}']
            with routed(folder, url, flags=flags) as front:
                assert front.rows()[0]["explanation"].startswith("images (probe large-image)")
