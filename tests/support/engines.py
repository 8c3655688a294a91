"""Small engines, and ways to run requests through them."""

import functools
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import StepGraphs
from render_serve.engine_worker.core.sizing import block_bytes
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.protocol.errors import ServeError
from tests.support.checkpoints import tiny_config
from tests.support.invariants import pool_faults


@functools.cache
def tiny_model(model_type="llama", **overrides):
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    return random_model(tiny_config(model_type, **overrides), kernels)


def tiny_engine(
    blocks=64, model=None, vocabulary=None, block_size=4, clock=time.monotonic, **options
):
    model = model or tiny_model()
    size = blocks * block_bytes(model, block_size)
    settings = EngineOptions(kv_cache_memory_bytes=size, block_size=block_size, **options)
    return Engine(model, settings, vocabulary, clock)


def as_on_a_gpu(engine):
    """Overlaps its steps, and pads them as for graphs. Returns the sizes of the replays."""
    replays, results = [], {}

    def capture(step):
        def replay():
            for stale in results.values():  # Graphs share their memory.
                stale.fill_(torch.nan)
            results[0] = step()
            replays.append(len(results[0]))
            return results[0]

        return replay

    limits = (engine.scheduler.max_num_seqs, engine.scheduler.token_budget, engine.max_model_len)
    with torch.inference_mode():
        engine.graphs = StepGraphs(engine.model, engine.caches, *limits, capture)
    engine.overlap = True
    return replays


def request(tokens, *, cache_salt=None, priority=0, fingerprint=None, adapter=None, **sampling):
    """Greedy for 8 tokens, unless `sampling` says otherwise."""
    return TokenRequest(
        request_id="test",
        token_ids=np.array(tokens, np.uint32),
        sampling=SamplingParams(**{"temperature": 0, "max_tokens": 8} | sampling),
        cache_salt=cache_salt,
        priority=priority,
        fingerprint=fingerprint,
        adapter=adapter,
    )


@dataclass
class Result:
    deltas: list = field(default_factory=list)
    error: ServeError | None = None

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.token_ids]

    @property
    def logprobs(self):
        return [item for delta in self.deltas for item in delta.logprobs]


def drain(engine, jobs):
    """Steps until the engine is idle, checking the pool at each step. One result for each job."""
    results = {job: Result() for job in jobs}
    while engine.busy:
        for job, result in engine.step():
            if isinstance(result, ServeError):
                results[job].error = result
            else:
                results[job].deltas.append(result)
        assert not list(pool_faults(engine.pool, (job.table for job in engine.scheduler.running)))
    assert engine.pool.usage == 0
    return list(results.values())


def run(engine, *requests):
    return drain(engine, [engine.add(one) for one in requests])


async def generate(worker, one):
    """Runs a request through a `TokenEngine`."""
    stream = await worker.generate(one)
    try:
        return Result([delta async for delta in stream])
    finally:
        await stream.aclose()
