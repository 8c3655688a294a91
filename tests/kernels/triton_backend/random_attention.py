"""Attention on random batches, in the interpreter. Takes the number of seeds."""

import random
import sys
from collections import Counter

import torch

from render_serve.bench.gpu_check.attention_checks import attend
from render_serve.bench.gpu_check.comparing import compare
from render_serve.bench.gpu_check.inputs import AttentionShape
from render_serve.kernels.triton_backend import attention, spans

CPU = torch.device("cpu")
seen = Counter()


def checked_plan(batch, cut):
    """The interpreter would not notice a write past the end of a list, or of the scratch memory."""
    made = spans.plan(batch, cut)
    assert all(entries[0, 0] < len(entries) for entries in made)
    items, merges = (entries[1 : 1 + entries[0, 0]] for entries in made)
    assert (items[cut.target :, 6] == 1).all()
    assert len(items[:, :7].unique(dim=0)) == len(items)
    seen["decoding" if cut.most == 1 else "prompts"] += len(merges)
    return made


def check(seed):
    rng = random.Random(seed)
    group, kv_heads = rng.choice([1, 3, 4, 20]), rng.choice([1, 2])
    window = rng.choice([None, None, 1, 17, 64, 600])
    shape = AttentionShape(group * kv_heads, kv_heads, 16, window, rng.random() < 0.5)
    pasts = [rng.choice([0, 63, 64, rng.randrange(1500)]) for _ in range(rng.choice([1, 2, 5]))]
    batch = [(past, past + rng.choice([1, 1, 2, rng.randint(1, 160 // group)])) for past in pasts]
    tokens = sum(end - start for start, end in batch)
    padded_to = rng.choice([None, (tokens + rng.randrange(9), len(batch) + rng.randrange(3))])
    page, causal = rng.choice([1, 16, 48]), bool(window) or rng.random() < 0.7

    def run(ours, plain):
        ours.processors = rng.choice([1, 4, 132])
        return attend(ours, plain, shape, batch, page, 0, causal, padded_to)

    print(seed, compare(run, CPU, rng.choice([torch.float32, torch.float16])))


if __name__ == "__main__":
    attention.plan = checked_plan
    for seed in range(int(sys.argv[1])):
        check(seed)
    assert min(seen["decoding"], seen["prompts"]) > 0, "no tile was cut"
