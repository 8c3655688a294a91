"""The formats defined in code give the prompts of vLLM's Python renderer."""

import contextlib
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support import code_formats
from tests.support.code_formats import DATE, MODEL_TYPES, random_request, stand_in
from tests.support.processes import free_port, wait_until
from tests.support.replies import write_model

# Requests, and the IDs that vLLM 0.33.0 rendered for them, as text.
RECORDED = json.loads(Path(__file__).with_name("vllm_prompts.json").read_text())


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_recorded_prompts(name):
    assert len(RECORDED[name]) >= 4
    for case in RECORDED[name]:
        assert stand_in(name).renderer.render(case["request"]).text == case["prompt"]


@contextlib.contextmanager
def vllm_renderer(name, folder):
    program = os.environ.get("RENDER_SERVE_TEST_VLLM") or shutil.which("vllm")
    if not program:
        pytest.skip("vllm is not on PATH (or set RENDER_SERVE_TEST_VLLM)")
    write_model(folder, None, code_formats.DEEPSEEK_SPECIAL, code_formats.DEEPSEEK_ADDED)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    flags = ["--tokenizer-mode", name, "--tool-call-parser", "hermes"]
    if name == "harmony":
        config = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
        flags = ["--tool-call-parser", "openai"]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program, "launch", "render", folder, "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_SYSTEM_START_DATE": DATE}
    env |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    server = subprocess.Popen([*command, "--enable-auto-tool-choice", *flags], env=env)

    def ready():
        assert server.poll() is None, "vLLM exited"
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    def render(request):
        reply = client.post("/v1/chat/completions/render", json=request)
        if name == "deepseek_v32" and "out of range for messages list" in reply.text:
            return None  # It fails on an earlier developer message in thinking mode.
        assert reply.is_success, reply.text
        return reply.json()["token_ids"]

    try:
        with httpx.Client(base_url=url, timeout=60) as client:
            wait_until(ready, timeout=500)
            yield render
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODEL_TYPES)
def test_the_real_server(name, tmp_path):
    renderer, rng = stand_in(name).renderer, random.Random(name)
    with vllm_renderer(name, tmp_path) as render:
        for case in RECORDED[name]:
            assert renderer.tokenizer.decode(render(case["request"])) == case["prompt"]
        requests = [random_request(rng, name) for _ in range(300)]
        answered = [(request, ids) for request in requests if (ids := render(request))]
    assert len(answered) > 250
    for request, ids in answered:
        assert renderer.render(request).token_ids == ids, request
