"""What can be checked of the vLLM adapter without a GPU: its request types and its publisher."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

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

pytestmark = pytest.mark.slow

READ_REQUESTS = """
import json, sys
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

generate, completion = json.load(sys.stdin)
first, second = GenerateRequest(**generate), CompletionRequest(**completion)
assert not second.model_extra, second.model_extra
print(json.dumps([
    [ids, salt, p.max_tokens, p.min_tokens, p.seed, p.top_k, p.stop_token_ids, p.logit_bias,
     p.structured_outputs.json]
    for ids, salt, p in [
        (first.token_ids, first.cache_salt, first.sampling_params),
        (second.prompt, second.cache_salt, second.to_sampling_params(second.max_tokens, {})),
    ]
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
    program = os.environ.get("RENDER_SERVE_TEST_VLLM") or shutil.which("vllm")
    if program is None:
        pytest.skip("needs vllm, on PATH or in RENDER_SERVE_TEST_VLLM")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    return Path(program).with_name("python")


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
    done = subprocess.run(
        [python, "-c", READ_REQUESTS], input=json.dumps(bodies), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    meant = [[5, 6, 7], "s", 16, 2, 3, 4, [9], {"8": 1.5}, {"type": "integer"}]
    assert json.loads(done.stdout.splitlines()[-1]) == [meant, meant]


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
