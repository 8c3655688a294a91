"""What `--record` costs in bytes and time, and what reading costs, as conversations grow.

python -m benchmarks.record_cost
"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

from render_serve import read_samples
from render_serve.router.rollouts.recorder import Recorder
from tests.support.records import files_in, rollout

SYSTEM, RESULT, REPLY, VOCABULARY = 4000, 300, 100, 150_000
CONVERSATIONS = 8


def conversation(rng, shape, turns):
    def ids(count):
        return rng.integers(VOCABULARY, size=count, dtype=np.uint32)

    history = ids(SYSTEM)
    for turn in range(turns):
        prompt = np.concatenate([history, ids(RESULT)])
        for choice in range(8 if shape == "n = 8" else 1):
            reply = ids(REPLY)
            yield rollout(prompt, reply.tolist(), f"{history[0]}-{turn}", choice=choice)
        history = np.concatenate([prompt, ids(REPLY) if shape == "rewrites" else reply])


def measure(shape, turns, folder):
    rng, recorder = np.random.default_rng(0), Recorder(folder)
    recorder.start()
    lines = on_loop = 0
    began = time.process_time() - time.thread_time()
    for _ in range(CONVERSATIONS):
        for each in conversation(rng, shape, turns):
            before = time.thread_time()
            recorder.record(each)
            on_loop += time.thread_time() - before
            lines += 1
            while recorder.describe()["queued"]:  # One at a time is the dearest way.
                time.sleep(0.0001)
    outside = time.process_time() - time.thread_time() - began
    asyncio.run(recorder.stop())
    size, before = sum(path.stat().st_size for path in files_in(folder)), time.thread_time()
    tokens = sum(len(sample["token_ids"]) for sample in read_samples(folder))
    read_s = time.thread_time() - before
    print(
        f"| {shape} | {turns} | {size / CONVERSATIONS / 1e3:,.0f} kB | {size / lines:,.0f} "
        f"| {on_loop / lines * 1e6:.0f} us | {outside / lines * 1e6:.0f} us "
        f"| {tokens / 1e6:.2f} M | {read_s:.2f} s |"
    )


if __name__ == "__main__":
    print("| Client | Turns | Stored | Bytes a line | On the loop | In the thread | Out | Read |")
    for shape in ("appends", "rewrites", "n = 8"):
        for turns in (25, 100, 400) if shape != "n = 8" else (25, 100):
            with tempfile.TemporaryDirectory() as folder:
                measure(shape, turns, Path(folder))
