"""What a decode step costs beyond the model: scheduling, batch building and sampling.

    python benchmarks/step_overhead.py [MODEL]

It uses real weights, because the model pushes the engine's code out of the CPU's caches, and
because the cost of top-p depends on how peaked the logits are. Times are the CPU time of
the thread that steps.
"""

import statistics
import sys
import time

import numpy as np

from render_serve import Renderer
from render_serve.cli.worker import fetch_weights
from render_serve.engine_worker.core.loading import load_engine
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.engine import SamplingParams, TokenRequest

STEPS = 40
SETTINGS = {
    "Greedy": {"temperature": 0},
    "Top-p 0.9": {"top_p": 0.9},
    "Top-k, top-p and a penalty": {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    folder = fetch_weights(model, None)
    engine = load_engine(folder, EngineOptions(device="cpu"))
    chat = {"messages": [{"role": "user", "content": "Tell me a long story."}]}
    prompt = np.array(Renderer.from_pretrained(folder).render(chat).token_ids, np.uint32)
    inside = []

    def timed(function):
        def call(*args):
            began = time.thread_time()
            result = function(*args)
            inside.append(time.thread_time() - began)
            return result

        return call

    engine.model.forward, engine.model.logits = map(
        timed, (engine.model.forward, engine.model.logits)
    )

    def cost(batch, settings):
        params = [SamplingParams(seed=n, ignore_eos=True, **settings) for n in range(batch)]
        requests = [TokenRequest(request_id="", token_ids=prompt, sampling=p) for p in params]
        jobs, times = [engine.add(request) for request in requests], []
        for _ in range(STEPS):
            inside.clear()
            began = time.thread_time()
            engine.step()
            times.append(time.thread_time() - began - sum(inside))
        for job in jobs:
            engine.abort(job)
        return f"{statistics.median(times) * 1e3:.2f} ms"

    print("| Sampling | Batch 1 | Batch 16 |\n|---|---|---|")
    for name, settings in SETTINGS.items():
        print(f"| {name} | {cost(1, settings)} | {cost(16, settings)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
