"""Our engine beside llama.cpp and transformers on the CPU: greedy, on real text, in turns.

    python benchmarks/engine_compare.py --llama-python ENV/bin/python

ENV holds `pip install llama-cpp-python gguf`, which compiles llama.cpp for this CPU. All three run
in bfloat16, ours also in FP8 and llama.cpp also in Q8_0. llama.cpp runs with and without flash
attention, and the faster counts. The machine must be idle, except with `--threads 1`, which counts
CPU time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

HERE = Path(__file__).resolve().parent
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
# Sequences, prompt tokens in each, and steps. The first step is the prefill.
WORKLOADS = {
    "512-token prefill": (1, 512, 1),
    "decode, batch 1": (1, 32, 17),
    "decode, batch 16": (16, 32, 17),
}
RATIOS = [
    ("ours", "llama.cpp"),
    ("ours", "transformers"),
    ("ours FP8", "ours"),
    ("ours FP8", "llama.cpp Q8_0"),
]


class Contestant:
    def __init__(self, stack, python, name, path, threads, *options):
        self.name = name
        self.variants = [{"flash_attention": on} for on in (1, 0)] if name == "llama_cpp" else [{}]
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, HERE / "engine_contestants.py", name, path, str(threads), *options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        env = os.environ | {"PYTHONPATH": str(HERE.parent)}
        self.process = stack.enter_context(subprocess.Popen(command, text=True, env=env, **pipes))

    def run(self, prompts, steps, **settings):
        """Tokens a second (for decode, from the median step), and each sequence's first token."""
        time.sleep(0.05)  # The previous contestant's threads stop spinning.
        request = {"prompts": prompts, "steps": steps, **settings}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self.log.read()[-2000:]}")
        reply = json.loads(line)
        if [len(tokens) for tokens in reply["tokens"]] != [len(prompts)] * steps:
            raise SystemExit(f"{self.name} did not give one token for each sequence in each step")
        if steps == 1:
            return len(prompts[0]) / reply["times"][0], reply["tokens"][0]
        step = statistics.median(b - a for a, b in pairwise(reply["times"]))
        return len(prompts) / step, reply["tokens"][0]


def start(folder, args, stack):
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    bf16, q8_0 = scratch / "bf16.gguf", scratch / "q8_0.gguf"
    command = [args.llama_python, HERE / "gguf_export.py", folder, bf16, "--q8-0", q8_0]
    if (export := subprocess.run(command, capture_output=True, errors="replace")).returncode:
        raise SystemExit(f"the export to GGUF failed:\n{export.stderr[-2000:]}")
    entries = {
        "ours": (sys.executable, "render_serve", folder, args.threads),
        "ours FP8": (sys.executable, "render_serve", folder, args.threads, "fp8"),
        "llama.cpp": (args.llama_python, "llama_cpp", bf16, args.threads),
        "llama.cpp Q8_0": (args.llama_python, "llama_cpp", q8_0, args.threads),
    }
    if not args.no_transformers:
        entries["transformers"] = (sys.executable, "transformers", folder, args.threads)
    return {name: Contestant(stack, *entry) for name, entry in entries.items()}


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(model, args, stack):
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
    )
    entries = start(folder, args, stack)
    pairs = [pair for pair in RATIOS if pair[1] in entries]
    print_row("", *entries, *map(" / ".join, pairs))
    print("|---" * (1 + len(entries) + len(pairs)) + "|")
    # Python's own manual. Real text matters, since it decides which experts are read.
    prose = " ".join(" ".join(topics.values()).split())
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prose).ids
    agreed, compared = dict.fromkeys(entries, 0), 0
    for label, (sequences, length, steps) in WORKLOADS.items():
        rates = {name: [[] for _ in entry.variants] for name, entry in entries.items()}
        for round_ in range(args.rounds + 1):  # Round 0 warms up.
            starts = [
                (round_ * sequences + i) * 997 % (len(text) - length) for i in range(sequences)
            ]
            prompts, firsts = [text[at : at + length] for at in starts], {}
            for name, entry in entries.items():
                for settings, found in zip(entry.variants, rates[name], strict=True):
                    rate, firsts[name] = entry.run(
                        prompts, steps if round_ else min(steps, 2), **settings
                    )
                    found += [rate] if round_ else []
                agreed[name] += sum(map(int.__eq__, firsts[name], firsts["ours"]))
            compared += sequences
        best = {name: max(variants, key=statistics.median) for name, variants in rates.items()}
        cells = [f"{statistics.median(found):.1f}" for found in best.values()]
        for ours, theirs in pairs:
            ratios = [a / b for a, b in zip(best[ours], best[theirs], strict=True)]
            cells.append(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
        print_row(label, *cells)
    counts = ", ".join(f"{name} {count}" for name, count in agreed.items() if name != "ours")
    print(f"\nOf {compared} first tokens, these agreed with ours: {counts}.")
    print(f"Load average: {os.getloadavg()[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument(
        "--llama-python", required=True, help="a Python that has llama_cpp and gguf"
    )
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest peer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if (load := os.getloadavg()[0]) > 1 and args.threads > 1:
        print(f"The load average is {load:.1f}. That hurts the peers most, and flatters us.")
    for model in args.models:
        print(f"\n{model}, {args.threads} threads, tokens/s, median of {args.rounds} rounds\n")
        with ExitStack() as stack:
            compare(model, args, stack)


if __name__ == "__main__":
    main()
