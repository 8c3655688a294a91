"""What `test_on_triton` runs in processes of their own, as Triton picks its mode on import."""

import random
import sys

import torch

from render_serve.bench.gpu_check.sampling_checks import sampling_state
from render_serve.engine_worker.sampling.sampler import draw, warm_up
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.triton_backend.backend import TritonKernels
from tests.kernels.triton_backend.compile_for_h100 import META, compile_only, describe

CHOICES = {
    "masked": [False, False, True],
    "temperature": [0, 1e-5, 0.6, 1.0, 1.0, 1.7, 1e6],
    "top_p": [1.0, 1.0, 0.999, 0.9, 0.3, 0.0],
    "top_k": [0, 0, -1, 1, 7, 300, 5000, 10**12],
    "min_p": [0.0, 0.0, 0.0, 1e-4, 0.1, 1.0],
    "repetition_penalty": [1.0, 1.5],
    "presence_penalty": [0.0, 1.0],
    "frequency_penalty": [0.0, -0.5],
    "min_tokens": [0, 1000],
    "logit_bias": [{}, {2: 9.0, 5: -3.0}, dict.fromkeys(range(310), 0.25)],
}


def random_states(rng, rows, size, **more):
    return [
        sampling_state(
            rng.getrandbits(63), size, **{k: rng.choice(v) for k, v in CHOICES.items()}, **more
        )
        for _ in range(rows)
    ]


def random_row(rng, size):
    row = torch.randn(size) * rng.choice([0, 0.3, 2, 5, 40])
    if rng.random() < 0.3:  # As in a real vocabulary, the likely tokens come first.
        row -= torch.arange(1, size + 1).log()
    return row.bfloat16().float() if rng.random() < 0.5 else row


def interpret(size, rows):
    rng = random.Random(size)
    torch.manual_seed(size)
    states = random_states(rng, rows, size, logprobs=0, logprobs_mode="processed_logprobs")
    logits = torch.stack([random_row(rng, size) for _ in states])
    ours, theirs = logits.clone(), logits.clone()
    got = draw(ours, states, TritonKernels(logits.device, logits.dtype)).result()
    wanted = draw(theirs, states, TorchKernels(logits.device, logits.dtype)).result()
    assert torch.equal(ours, theirs)
    assert got.tokens == wanted.tokens, (got.tokens, wanted.tokens)
    for row, report in wanted.logprobs.items():
        assert abs(got.logprobs[row].chosen.logprob - report.chosen.logprob) < 1e-4, row


def build(size, capability):
    compiled = compile_only(capability)
    kernels = TritonKernels(META, torch.bfloat16)
    compiled.clear()
    warm_up(kernels, size)
    ready, rng = list(compiled), random.Random(0)
    for rows in (1, 1, 1, 2, 16, 65, 256):
        draw(torch.empty((rows, size), device=META), random_states(rng, rows, size), kernels)
    assert list(compiled) == ready
    facts = [describe(kernel) for kernel in ready]
    assert [(one["name"], one["stack"]) for one in facts] == [
        ("_edit", 0),
        ("_survey", 0),
        ("_draw", 0),
    ], facts
    assert all(one["shared"] <= 99 << 10 for one in facts), facts


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]](*map(int, sys.argv[2:]))
