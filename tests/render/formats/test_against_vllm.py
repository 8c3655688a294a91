"""The formats defined in code give the prompts of vLLM's Python renderer."""

import contextlib
import json
import os
import random
from pathlib import Path
from unittest import mock

import httpx
import pytest

from tests.support import code_formats
from tests.support.chats import answer, call, calling, say
from tests.support.code_formats import DATE, INKLING_TYPES, MODEL_TYPES, random_request, stand_in
from tests.support.replies import write_model
from tests.support.stock_servers import vllm_render_server

# Requests, and the IDs that vLLM 0.33.0 and 0.36.0 rendered for them, as text.
RECORDED = json.loads(Path(__file__).with_name("vllm_prompts.json").read_text())


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_recorded_prompts(name):
    assert len(RECORDED[name]) >= 4
    for case in RECORDED[name]:
        assert stand_in(name).renderer.render(case["request"]).text == case["prompt"]


@contextlib.contextmanager
def vllm_renderer(name, folder):
    if name in INKLING_TYPES:
        write_model(folder, None, code_formats.INKLING_SPECIAL)
    else:
        write_model(folder, None, code_formats.DEEPSEEK_SPECIAL, code_formats.DEEPSEEK_ADDED)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    flags = ["--tokenizer-mode", name]
    if name == "harmony":
        config = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
        flags = ["--tool-call-parser", "openai"]
    if name == "inkling2":
        config = {"model_type": name, "architectures": ["Inkling2ForConditionalGeneration"]}
        flags = ["--language-model-only"]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))

    def render(request):
        reply = client.post("/v1/chat/completions/render", json=request)
        has_developer = any(message["role"] == "developer" for message in request["messages"])
        if name == "deepseek_v32" and has_developer and "out of range" in reply.text:
            return None  # It fails on an earlier developer message in thinking mode.
        assert reply.is_success, reply.text
        return reply.json()["token_ids"]

    with (
        mock.patch.dict(os.environ, VLLM_SYSTEM_START_DATE=DATE),
        vllm_render_server("vllm", folder, *flags) as url,
        # After an error of its own, vLLM drops the connection without saying so.
        httpx.Client(base_url=url, timeout=60, headers={"connection": "close"}) as client,
    ):
        yield render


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


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["inkling", "inkling2", "deepseek_v32", "deepseek_v4"])
def test_matching_the_real_server_where_we_depart_from_it(name, tmp_path):
    renderer, rng = stand_in(name, match="vllm").renderer, random.Random(name)
    odd = calling(call('{"z": {"b": 1e-5, "a": 1e22}, "a": "<|end_message|>"}'))
    endings = [[], [say("assistant", "A", reasoning="R")], [say("system", "S")], [odd, answer("")]]
    if name in INKLING_TYPES:
        endings.append([say("assistant", ""), say("user", "")])
    compared = 0
    with vllm_renderer(name, tmp_path) as render:
        for ending in endings * 40:
            request = random_request(rng, name)
            request["messages"] += ending
            if ids := render(request):
                assert renderer.render(request).text == renderer.tokenizer.decode(ids), request
                assert renderer.render(request).token_ids == ids, request
                compared += 1
    assert compared > 120
