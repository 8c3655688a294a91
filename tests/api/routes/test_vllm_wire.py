"""Our bodies, read by vLLM's own types in vLLM's own environment."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from render_serve.render.dialects.generate import write_generate
from tests.support.dialects import CHAT, COMPLETIONS, GENERATE, SCHEMA, SIMPLE, TOOL, sse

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
    program = os.environ.get("RENDER_SERVE_TEST_VLLM") or shutil.which("vllm")
    if program is None:
        pytest.skip("vllm is not on PATH (or set RENDER_SERVE_TEST_VLLM)")
    rich = SIMPLE[CHAT] | {
        **{"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "count"}}},
        **{"temperature": 0.2, "top_k": 5, "seed": 1, "n": 2, "stop": "x", "max_tokens": 16},
        **{"logit_bias": {"3": 1}, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1},
        **{"logprobs_mode": "processed_logprobs", "cache_salt": "s", "return_token_ids": True},
    }
    streamed = rich | {"stream": True, "stream_options": {"include_usage": True}}
    schema = {"structured_outputs": {"json": SCHEMA}, "bad_words": ["x"]}
    requests = [post(f"{CHAT}/render", body) for body in (rich, streamed, SIMPLE[CHAT] | schema)]
    for path, body in SIMPLE.items():
        reply = post(f"{path}/render", body)
        requests += reply if path == COMPLETIONS else [reply]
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
        assert wanted.pop("structured_outputs", {}).items() <= read.pop("structured_outputs", {}).items()
        assert read == wanted
