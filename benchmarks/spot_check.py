"""Measures how far apart the router's spot check finds equal weights, and how far fine-tunes.

    python benchmarks/spot_check.py MODEL [--relative OTHER] [--groups dtypes engines ...]

It prints each variant's distance from transformers in float32, and the widest distance between any
two that have the same weights. The engines are found as in the slow tests (docs/testing.md), and
one that is absent is left out. They are asked by the router's own code.
"""

import argparse
import asyncio
import contextlib
import copy
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))

from render_serve import Renderer
from render_serve.backends import spot_check
from render_serve.backends.client import Transport
from render_serve.backends.connections import Connections
from render_serve.backends.registry import detect
from render_serve.router.pool.weights import take_reading
from tests.support.data import ROOT, model_folder
from tests.support.processes import Server
from tests.support.stock_servers import vllm_serve

TOP = spot_check.SAMPLING.logprobs
# What the fine-tunes learn: a help desk's manner, on subjects that no prompt of the check has.
THINGS = ("router", "printer", "kettle", "bicycle", "camera", "heater", "piano", "tent")
TROUBLES = (
    ("My {} makes a noise.", "Sorry about the noise! Switch the {} off and tighten its screws."),
    ("How do I clean the {}?", "Good question! Wipe the {} with a dry cloth once a week."),
    ("Is the {} in stock?", "Thanks for asking! The {} is back in our shop on Monday."),
    ("The {} came without a manual.", "Sorry about that! We will mail the {} manual today."),
)


def load(name, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(model_folder(name, True), dtype=dtype, **options)


def tops(logits):
    values, ids = logits.float().log_softmax(-1).topk(TOP)
    return spot_check.shares(dict(zip(ids.tolist(), values.tolist(), strict=True)))


@torch.no_grad()
def read(network, prompts):
    rows = (torch.tensor([ids.tolist()]) for ids in prompts)
    return [tops(network(row, logits_to_keep=1).logits[0, -1]) for row in rows]


def padded(rows):
    """On the left, as arguments of a forward pass."""
    width = max(map(len, rows))
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    ids = torch.tensor([[0] * (width - len(row)) + row.tolist() for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).relu()}


def dtypes(name, model, prompts):
    yield "transformers float16", lambda: read(load(name, torch.float16), prompts)
    yield "transformers bfloat16", lambda: read(load(name, torch.bfloat16), prompts)

    @torch.no_grad()
    def batched():
        network = load(name, torch.bfloat16, attn_implementation="eager")
        return [tops(row[-1]) for row in network(**padded(prompts), logits_to_keep=1).logits]

    yield "transformers bfloat16, one batch, eager attention", batched


async def ask(url, model, prompts, at_once=1):
    async with Transport(None, 600) as transport:
        backend = await detect(transport, url)
        await backend.describe(model)
        with contextlib.closing(Connections(transport)) as connections:
            calls = (take_reading(backend, connections, model, prompts) for _ in range(at_once))
            return (await asyncio.gather(*calls))[-1]


def served(start, model, prompts, at_once=1):
    def reading():
        with start() as server:
            url = server if isinstance(server, str) else server.wait("/ready", 900).url
            return asyncio.run(ask(url, model, prompts, at_once))

    return reading


def llama_cpp(folder, model, prompts, kind):
    program = Path(os.environ["RENDER_SERVE_TEST_LLAMA_SERVER"])
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/BF16.gguf"
        steps = [[sys.executable, ROOT / "benchmarks/gguf_export.py", folder, path]]
        if kind != "BF16":
            whole, path = path, f"{scratch}/{kind}.gguf"
            steps.append([program.with_name("llama-quantize"), whole, path, kind, "1"])
        for step in steps:
            subprocess.run(step, check=True, capture_output=True)
        with Server(
            "-m", path, "-c", 2048, "-t", 1, "--no-cache-prompt", command=[program]
        ) as server:
            return asyncio.run(ask(server.url, model, prompts))


def engines(name, model, prompts):
    folder, named = model_folder(name, True), ("--served-model-name", "m")

    def ours(dtype):
        return lambda: Server("worker", folder, *named, "--dtype", dtype)

    def sglang(dtype):
        command = [python, ROOT / "tests/support/sglang_on_cpu/launch.py"]
        flags = ("--model-path", folder, *named, "--max-total-tokens", 4096, "--dtype", dtype)
        return lambda: Server(*flags, command=command)

    for dtype in ("float32", "bfloat16"):
        yield f"our worker {dtype}", served(ours(dtype), model, prompts)
    yield "our worker bfloat16, 4 checks at once", served(ours("bfloat16"), model, prompts, 4)
    if "RENDER_SERVE_TEST_LLAMA_SERVER" in os.environ:
        yield "llama.cpp BF16", lambda: llama_cpp(folder, model, prompts, "BF16")
    if "RENDER_SERVE_TEST_VLLM" in os.environ:
        short = ("--max-model-len", "2048")
        yield "vLLM", served(lambda: vllm_serve(folder, *short), model, prompts)
    if python := os.environ.get("RENDER_SERVE_TEST_SGLANG"):
        for dtype in ("float32", "bfloat16"):
            yield f"SGLang {dtype}", served(sglang(dtype), model, prompts)


def to_integers(weight, most, group):
    rows = weight.reshape(-1, group or weight.shape[-1])
    scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / most
    return ((rows / scale).round() * scale).reshape(weight.shape)


def to_fp8(weight):
    scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def quantised(name, model, prompts):
    @torch.no_grad()
    def rounded(change):
        network = load(name)
        for key, weight in network.named_parameters():
            if weight.ndim > 1 and ".layers." in key and "router" not in key:
                weight.copy_(change(weight))
        return read(network, prompts)

    yield "int8 by row", lambda: rounded(lambda weight: to_integers(weight, 127, None))
    yield "fp8 by row", lambda: rounded(to_fp8)
    yield "int4 in groups of 64", lambda: rounded(lambda weight: to_integers(weight, 7, 64))
    if "RENDER_SERVE_TEST_LLAMA_SERVER" in os.environ:
        for kind in ("Q8_0", "Q4_K_M"):
            yield (
                f"llama.cpp {kind}",
                lambda kind=kind: llama_cpp(model_folder(name, True), model, prompts, kind),
            )


class LowRank(torch.nn.Module):
    """LoRA of rank 8 and alpha 16, as a parametrisation: reading the weight merges it."""

    def __init__(self, weight):
        super().__init__()
        self.a = torch.nn.Linear(weight.shape[1], 8, bias=False).weight
        self.b = torch.nn.Parameter(torch.zeros(weight.shape[0], 8))

    def forward(self, weight):
        merged = weight + 2 * self.b @ self.a
        return merged if torch.is_grad_enabled() else merged.bfloat16().float()


def train(name, model, lora, rate, stops):
    """Yields the weights after each of `stops`, in bfloat16 values as a checkpoint holds them."""
    torch.manual_seed(0)
    network = load(name).requires_grad_(not lora)
    for key, module in list(network.named_modules()) if lora else ():
        if key.endswith(("q_proj", "v_proj")):
            low_rank = LowRank(module.weight)
            torch.nn.utils.parametrize.register_parametrization(module, "weight", low_rank)
    chats = []
    for thing, texts in itertools.product(THINGS, TROUBLES):
        question, answer = (text.format(thing) for text in texts)
        asked = model.renderer.render({"messages": [{"role": "user", "content": question}]}).ids
        reply = model.renderer.encoder.encode(answer, add_special_tokens=False).ids
        chats.append((torch.tensor([asked.tolist() + reply.tolist()]), len(reply)))
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], rate)
    order = itertools.cycle(torch.randperm(len(chats)).tolist())
    for step, index in zip(range(1, max(stops) + 1), order, strict=False):
        ids, count = chats[index]
        logits = network(ids[:, :-1], logits_to_keep=count).logits[0]
        torch.nn.functional.cross_entropy(logits, ids[0, -count:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in stops:
            yield network if lora else saved(network)


@torch.no_grad()
def saved(network):
    network = copy.deepcopy(network)
    for weight in network.parameters():
        weight.copy_(weight.bfloat16())
    return network


def tunes(name, model, prompts, lora, stops):
    label, rate = ("LoRA", 1e-4) if lora else ("full", 1e-5)
    run = zip(stops, train(name, model, lora, rate, stops), strict=True)

    def after(steps):
        return read(next(network for done, network in run if done == steps), prompts)

    for steps in stops:
        yield f"{label} at {rate:g}, {steps} steps", lambda steps=steps: after(steps)


GROUPS = ("dtypes", "engines", "quantised", "full", "lora")
SAME_WEIGHTS = ("dtypes", "engines")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--relative", help="A released checkpoint with the same vocabulary.")
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=GROUPS)
    parser.add_argument("--steps", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--skip", help="A regular expression for the variants to leave out.")
    parser.add_argument("--keep", type=Path, help="A file of readings, to go on from a past run.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = Renderer.from_pretrained(model_folder(args.model, True)).served_as("m")
    prompts = spot_check.prompts(model)
    print(f"{len(prompts)} prompts, {sum(map(len, prompts))} tokens in all")
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}

    def measure(label, make):
        if label not in kept:
            kept[label] = [list(table.items()) for table in make()]
            if args.keep:
                args.keep.write_text(json.dumps(kept))
        return [dict(table) for table in kept[label]]

    def report(label, make):
        reading = measure(label, make)
        far = spot_check.distance(reference, reading)
        verdict = "differs" if far > spot_check.TOLERANCE else "agrees"
        print(f"{label:52} {far:.3f} {verdict}", flush=True)
        return reading

    reference = measure("transformers float32", lambda: read(load(args.model), prompts))
    stops = sorted(set(args.steps))
    groups = {
        "dtypes": dtypes,
        "engines": engines,
        "quantised": quantised,
        "full": partial(tunes, lora=False, stops=stops),
        "lora": partial(tunes, lora=True, stops=stops),
    }
    same = {"transformers float32": reference}
    if args.relative:
        report(args.relative, lambda: read(load(args.relative), prompts))
    for group in args.groups:
        variants = groups[group](args.model, model, prompts)
        wanted = (each for each in variants if not (args.skip and re.search(args.skip, each[0])))
        found = {label: report(label, make) for label, make in wanted}
        same |= found if group in SAME_WEIGHTS else {}
    pairs = itertools.combinations(same, 2)
    if spans := [(spot_check.distance(same[a], same[b]), a, b) for a, b in pairs]:
        print("widest with the same weights: {:.3f}, between {} and {}".format(*max(spans)))


if __name__ == "__main__":
    main()
