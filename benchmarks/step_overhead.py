"""The host's time for a step, with a model that does nothing.

    python benchmarks/step_overhead.py

The engine runs as it does on a GPU, overlapped and with graphs, at Llama 3's vocabulary. Left out
are the calls into CUDA: the graph's launch, the output layer, the draws, and the copies' pinning.
Times are the CPU time of the thread that steps.
"""

import time

import numpy as np
import torch

from render_serve.api.tuning import tune_process
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import StepGraphs
from render_serve.engine_worker.core.sizing import block_bytes
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.engine import SamplingParams, TokenRequest

VOCABULARY = 128_256
BATCHES = (1, 64, 256)
CONTEXT = 8192
STEPS = 256
# An agent's turn: this many tokens come out, and a tool's result of that many joins them.
REPLY, RESULT = 128, 128
TOP_P = {"temperature": 0.7, "top_p": 0.9}
CASES = {
    "Greedy": ({"temperature": 0}, False),
    "Top-p": (TOP_P, False),
    "Top-p and a penalty": (TOP_P | {"repetition_penalty": 1.1}, False),
    "Top-p, agents' turns": (TOP_P, True),
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 2,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 131_072,
}


class IdleKernels(TorchKernels):
    def edit_logits(self, logits, edits):
        pass

    def draw(self, logits, settings):
        return torch.zeros((3, len(logits)), dtype=torch.int32)


def idle_model():
    """Every token that it draws is 0."""
    model = random_model(CONFIG, IdleKernels(torch.device("cpu"), torch.float32))
    hidden, logits = torch.zeros((8192, 2)), torch.empty((max(BATCHES), VOCABULARY))
    model.forward = lambda token_ids, batch, caches: hidden[: len(token_ids)]
    model.logits = lambda rows: logits[: len(rows)]
    return model


def idle_engine(seqs=256, tokens=8192, blocks=200_000):
    model = idle_model()
    size = blocks * block_bytes(model, 16)
    options = EngineOptions(
        max_num_seqs=seqs, max_num_batched_tokens=tokens, kv_cache_memory_bytes=size
    )
    engine = Engine(model, options)
    engine.graphs = StepGraphs(
        model, engine.caches, seqs, tokens, engine.max_model_len, lambda step: step
    )
    engine.overlap, engine.scheduler.timer = True, None
    return engine


def cost(batch, settings, turns):
    """The mean, in seconds. With `turns`, it includes admitting each next turn."""
    engine, random = idle_engine(), np.random.default_rng(0)

    def add(history, length, max_tokens):
        fresh = random.integers(0, VOCABULARY, length, np.uint32)
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)
        ids = np.concatenate([np.array(history, np.uint32), fresh])
        return engine.add(TokenRequest(request_id="", token_ids=ids, sampling=sampling))

    jobs = [add([], CONTEXT, None) for _ in range(batch)]
    while jobs[-1].computed < CONTEXT:
        engine.step()
    for index, job in enumerate(jobs if turns else ()):  # So that turns end evenly.
        job.max_len = len(job.table.tokens) + 2 + index * REPLY // batch
    began = time.thread_time()
    for _ in range(STEPS):
        for job, delta in engine.step():
            if delta.finish_reason:
                add(job.table.tokens, RESULT, REPLY)
    seconds = time.thread_time() - began
    assert len(engine.scheduler.running) + len(engine.scheduler.waiting) == batch
    assert engine.scheduler.preemptions == 0
    return seconds / STEPS


def main():
    torch.set_num_threads(1)
    tune_process()
    print(f"| Traffic | {' | '.join(f'Batch {batch}' for batch in BATCHES)} |")
    print("|---" * (1 + len(BATCHES)) + "|")
    for name, case in CASES.items():
        cells = (f"{cost(batch, *case) * 1e3:.2f} ms" for batch in BATCHES)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
