"""Our bodies, read by vLLM's own types, and our dialects' IDs beside its server's."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from starlette.testclient import TestClient

from render_serve import Renderer
from render_serve.api.app import create_app
from render_serve.backends.ours import write_generate
from tests.support.data import GRANITE, model_folder
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SCHEMA,
    SIMPLE,
    TOOL,
    sse,
)
from tests.support.scripted_engine import make_service
from tests.support.stock_servers import vllm_program, vllm_render_server

CHECK = """
import json, sys
import msgspec
from vllm.entrypoints.scale_out.token_in_token_out import protocol

bodies = json.load(sys.stdin)
for reply in bodies["replies"]:
    protocol.GenerateTokensResponse.model_validate(reply)
for chunk in bodies["chunks"]:
    protocol.GenerateTokensStreamResponse.model_validate(chunk)
read = []
for body in bodies["requests"]:
    request = protocol.GenerateRequest.model_validate(body)
    params = msgspec.structs.asdict(request.sampling_params)
    read.append({"token_ids": request.token_ids, **{k: params[k] for k in body["sampling_params"]}})
print("\\n" + json.dumps(read, default=vars))
"""


@pytest.mark.slow
def test_vllm_reads_our_requests_and_replies(client, post, engine):
    program = vllm_program()
    rich = SIMPLE[CHAT] | {
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
        "temperature": 0.2,
        "top_k": 5,
        "seed": 1,
        "n": 2,
        "stop": "x",
        "max_tokens": 16,
        "logit_bias": {"3": 1},
        "logprobs": True,
        "top_logprobs": 2,
        "prompt_logprobs": 1,
        "logprobs_mode": "processed_logprobs",
        "cache_salt": "s",
        "return_token_ids": True,
    }
    streamed = rich | {"stream": True, "stream_options": {"include_usage": True}}
    schema = {"structured_outputs": {"json": SCHEMA}, "bad_words": ["x"]}
    requests = [post(f"{CHAT}/render", body) for body in (rich, streamed, SIMPLE[CHAT] | schema)]
    for path, body in SIMPLE.items():
        reply = post(f"{path}/render", body)
        requests += reply if path == COMPLETIONS else [reply]
    sampled = requests[-1]["token_ids"] + engine.encode("Hello<|im_end|>")
    talk = {"messages": [*HI, {"role": "assistant", "content": "Hello"}, *HI]}
    training = {"prefix_token_ids": sampled, "return_assistant_tokens_mask": True}
    requests.append(post(f"{CHAT}/render", talk | training))
    bodies = {
        "replies": [post(GENERATE, requests[0])],
        "chunks": sse(client.post(GENERATE, json=requests[1]).text)[:-1],
        "requests": requests,
    }
    requests.append(json.loads(write_generate(engine.requests[0], packed=False)))
    result = subprocess.run(
        [Path(program).with_name("python"), "-c", CHECK],
        input=json.dumps(bodies),
        capture_output=True,
        text=True,
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"},
    )
    assert result.returncode == 0, result.stderr[-3000:]
    for sent, read in zip(requests, json.loads(result.stdout.splitlines()[-1]), strict=True):
        assert read.pop("token_ids") == sent["token_ids"]
        wanted = dict(sent["sampling_params"])
        assert (
            wanted.pop("structured_outputs", {}).items()
            <= read.pop("structured_outputs", {}).items()
        )
        assert read == wanted


def block(text, kind="text"):
    return {"type": kind, "text": text}


USE = {"type": "tool_use", "id": "c", "name": "count", "input": {"item": "é"}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [block("4"), block("1")]}
CALL = {"type": "function_call", "call_id": "c", "name": "count", "arguments": '{"item": "a"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "41"}
SAME_IDS = [
    (MESSAGES, {"system": [block("x-anthropic-billing-header: a"), block("Be"), block("brief")]}),
    (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "Well"}]}),
    (MESSAGES, {"messages": [*HI, {"role": "system", "content": "Late."}], "system": "First."}),
    (MESSAGES, {"messages": [{"role": "user", "content": [block("a"), block("b")]}]}),
    (MESSAGES, {"tools": [ANTHROPIC_TOOL]}),
    (
        MESSAGES,
        {
            "messages": [
                *HI,
                {"role": "assistant", "content": [block("Looking."), USE]},
                {"role": "user", "content": [RESULT, block("And?")]},
            ],
            "tools": [ANTHROPIC_TOOL],
        },
    ),
    (RESPONSES, {"instructions": "Be brief."}),
    (RESPONSES, {"instructions": "One.", "input": [{"role": "developer", "content": "Two."}, *HI]}),
    (RESPONSES, {"input": [{"role": "user", "content": [block(t, "input_text") for t in "ab"]}]}),
    (RESPONSES, {"tools": [RESPONSES_TOOL]}),
    (RESPONSES, {"input": [*HI, CALL, OUTPUT], "tools": [RESPONSES_TOOL]}),
    (
        RESPONSES,
        {
            "tools": [
                {"type": "namespace", "name": "n", "description": "d", "tools": [RESPONSES_TOOL]}
            ]
        },
    ),
]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_match_vllm_holds_for_responses_and_messages():
    renderer = Renderer.from_pretrained(model_folder(GRANITE), match="vllm")
    ours = TestClient(create_app(make_service(renderer)))
    texts = {"ours": [], "theirs": []}
    with vllm_render_server("vllm", model_folder(GRANITE)) as url:
        model = httpx.get(f"{url}/v1/models", timeout=60).json()["data"][0]["id"]
        for path, fields in SAME_IDS:
            body = SIMPLE[path] | fields | {"model": model}
            replies = {
                "ours": ours.post(f"{path}/render", json=body),
                "theirs": httpx.post(f"{url}{path}/render", json=body, timeout=60),
            }
            for side, reply in replies.items():
                assert reply.status_code == 200, (side, body, reply.text)
                ids = reply.json()["token_ids"]
                texts[side].append((renderer.tokenizer.decode(ids), ids))
    assert [pair for pair in zip(*texts.values(), strict=True) if pair[0] != pair[1]] == []
