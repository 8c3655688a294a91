"""Our requests, and the stand-in's replies, read by vLLM's own classes. And its publisher."""

import asyncio
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
import zmq.asyncio

from render_serve.backends.profile import EventSource
from render_serve.protocol.engine import StructuredOutputs
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.kv.subscriber import EventSubscriber
from tests.support.fake_vllm import FakeVllm
from tests.support.fleet import ids_request, until
from tests.support.stock_servers import vllm_program

pytestmark = pytest.mark.slow

READ_REQUESTS = """
import json, sys
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

generate, completion = json.load(sys.stdin)
first, second = GenerateRequest(**generate), CompletionRequest(**completion)
assert not second.model_extra, second.model_extra
assert generate.keys() <= GenerateRequest.model_fields.keys() and first.reasoning_ended
assert all(hasattr(first.sampling_params, name) for name in generate["sampling_params"])
print(json.dumps([
    [ids, salt, p.max_tokens, p.min_tokens, p.seed, p.top_k, p.stop_token_ids, p.logit_bias,
     p.structured_outputs.json]
    for ids, salt, p in [
        (first.token_ids, first.cache_salt, first.sampling_params),
        (second.prompt, second.cache_salt, second.to_sampling_params(second.max_tokens, {})),
    ]
]))
"""
READ_REPLIES = """
import json, sys
from vllm.entrypoints.openai.completion.protocol import CompletionResponse, CompletionStreamResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import (
    GenerateTokensResponse, GenerateTokensStreamResponse
)

kinds = GenerateTokensStreamResponse, GenerateTokensResponse
kinds += CompletionStreamResponse, CompletionResponse
print(json.dumps([
    [kind(**reply).model_dump(mode="json", exclude_unset=True) for reply in replies]
    for kind, replies in zip(kinds, json.load(sys.stdin), strict=True)
]))
"""
PUBLISH = """
import sys
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, ZmqEventPublisher

def stored(name, parent, start, **more):
    tokens = list(range(start, start + 16))
    return BlockStored([name], parent, tokens, 16, None, "GPU", None, **more)

publisher = ZmqEventPublisher(0, sys.argv[1], sys.argv[2], topic="kv@pod@m")
events = stored(2**64 - 1, None, 0, extra_keys=[("salt",)]), stored(b"two", 2**64 - 1, 16)
for event in events:
    publisher.publish(KVEventBatch(0.0, [event]))
print("published", flush=True)
sys.stdin.readline()
publisher.publish(KVEventBatch(0.0, [BlockRemoved([b"two"], "GPU")]))
sys.stdin.readline()
"""


@pytest.fixture
def python(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    return Path(vllm_program()).with_name("python")


def in_vllm(python, script, value):
    done = subprocess.run(
        [python, "-c", script], input=json.dumps(value), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


async def test_vllm_reads_both_kinds_of_request_as_they_were_meant(python, fleet):
    shape, bodies = StructuredOutputs(json={"type": "integer"}), []
    sampling = {"min_tokens": 2, "seed": 3, "top_k": 4, "stop_token_ids": (9,)}
    sampling |= {"logit_bias": {8: 1.5}, "structured_outputs": shape}
    for scale_out in (True, False):
        worker = await fleet.add(FakeVllm)
        worker.scale_out = scale_out
        await fleet.route(f"{worker.url},digest={fleet.renderer.fingerprint.digest}")
        await fleet.served_by(ids_request(max_tokens=16, sampling=sampling, cache_salt="s"))
        bodies += [{k: v for k, v in worker.token_requests[0].items() if k != "ids"}]
    meant = [[5, 6, 7], "s", 16, 2, 3, 4, [9], {"8": 1.5}, {"type": "integer"}]
    assert in_vllm(python, READ_REQUESTS, bodies) == [meant, meant]


async def test_the_stand_in_replies_with_vllms_fields(python, fleet):
    replies = []
    for scale_out in (True, False):
        worker = await fleet.add(FakeVllm)
        worker.scale_out = scale_out
        router = await fleet.route(f"{worker.url},digest={fleet.renderer.fingerprint.digest}")
        for sampling in ({"logprobs": 1}, {"logprobs": 1, "prompt_logprobs": 0}):
            request = ids_request(max_tokens=1, sampling=sampling)
            call = router.workers[0].known.backend.call(request, True)
            async with httpx.AsyncClient() as client:
                text = (await client.post(worker.url + call.path, content=call.body)).text
            replies.append([json.loads(line) for line in re.findall(r"\{.*", text)])
    assert all(replies)
    assert in_vllm(python, READ_REPLIES, replies) == replies


async def test_vllms_own_publisher_is_replayed_and_followed(python):
    index, context = KvIndex(100, 600, time.monotonic), zmq.asyncio.Context()
    cache, keys = index.add(), PromptKeys(np.arange(40, dtype=np.uint32), "salt")
    with tempfile.TemporaryDirectory() as folder:
        source = EventSource(f"ipc://{folder}/live", f"ipc://{folder}/replay")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, "-c", PUBLISH, *source[:2]], **pipes) as process:
            assert "published\n" in iter(process.stdout.readline, "")
            following = asyncio.create_task(
                EventSubscriber(context, source, index, cache, None).run()
            )
            try:
                await until(lambda: index.overlaps(keys, [cache]) == [32])
                print(file=process.stdin, flush=True)
                await until(lambda: index.overlaps(keys, [cache]) == [16])
            finally:
                process.kill()
                following.cancel()
                await asyncio.wait([following])
                context.destroy(linger=0)
