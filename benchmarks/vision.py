"""SmolVLM on a CPU: the tower's time for a tile, and what a 1080p picture does to a stream.

python benchmarks/vision.py [--threads 1]

With one thread it counts CPU time, so other processes matter little.
"""

import argparse
import base64
import io
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from render_serve import Renderer
from render_serve.bench.gpu_check.models import request
from render_serve.cli.worker import fetch_weights
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import load_model
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.pixels import load_cutter
from render_serve.kernels.cpu.backend import CpuKernels

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def time_tiles(model: Model, folder: Path, clock: Callable[[], float], rounds: int) -> None:
    assert model.tower is not None
    contestants: dict[str, Callable[[], object]] = {"ours, bfloat16": model.tower.trial}
    pixels = torch.rand(1, 1, 3, 512, 512)
    for dtype in ("bfloat16", "float32"):
        theirs = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        contestants[f"transformers, {dtype}"] = partial(theirs.model.get_image_features, pixels)
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, encode in contestants.items():
            began = clock()
            encode()
            times[name].append(clock() - began)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"a tile, {name}: {seconds:.2f} s, {seconds / medians['ours, bfloat16']:.2f}x")


def time_stream(model: Model, folder: Path, clock: Callable[[], float]) -> None:
    renderer = Renderer.from_pretrained(MODEL)
    assert model.config.vision is not None
    cutter = load_cutter(folder, model.config.vision, [renderer.fingerprint], {})
    for seed, streaming in enumerate((False, True)):
        engine = Engine(model, EngineOptions(), clock=clock, cutter=cutter)
        noise = np.random.default_rng(seed).integers(0, 256, (54, 96, 3), np.uint8)
        Image.fromarray(noise).resize((1920, 1080)).save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        rendered = renderer.render({"messages": [{"role": "user", "content": content}]})
        if streaming:
            engine.add(request([100, 101]))
            for _ in range(10):
                engine.step()
        job = engine.add(replace(request(rendered.token_ids, max_tokens=1), images=rendered.images))
        marks, done = [clock()], False
        while not done:
            jobs = [output.job for output in engine.step()]
            done = job in jobs
            if jobs:
                marks.append(clock())
        print(f"1080p, {len(job.tiles)} tiles: first token in {marks[-1] - marks[0]:.1f} s", end="")
        gaps = np.diff(marks)
        beside = f", beside a stream with gaps of {np.median(gaps):.2f} s, at most {max(gaps):.2f}"
        print(beside if streaming else ", alone")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isa", help="an instruction set other than the CPU's fastest")
    arguments = parser.parse_args()
    kernels = CpuKernels(torch.device("cpu"), torch.bfloat16, arguments.threads, arguments.isa)
    clock = time.thread_time if kernels.threads == 1 else time.perf_counter
    folder = fetch_weights(MODEL, None)
    model = load_model(folder, kernels)
    print(f"{kernels.isa} on {kernels.threads} threads")
    torch.set_num_threads(1)  # As in a worker.
    time_stream(model, folder, clock)
    torch.set_num_threads(kernels.threads)
    time_tiles(model, folder, clock, arguments.rounds)


if __name__ == "__main__":
    main()
