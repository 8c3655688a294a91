"""Attention on random batches, in the interpreter. Takes the number of seeds."""

import random
import sys
from collections import Counter

import torch

from render_serve.bench.gpu_check.attention_checks import attend
from render_serve.bench.gpu_check.comparing import compare
from render_serve.bench.gpu_check.inputs import AttentionShape, scattered_batch
from render_serve.kernels.triton_backend import attention, spans

CPU = torch.device("cpu")
seen = Counter()


def checked_plan(batch, cut):
    """The interpreter would not notice a write past the end of a list, or of the scratch memory."""
    made = spans.plan(batch, cut)
    assert all(entries[0, 0] < len(entries) for entries in made)
    items, merges = (entries[1 : 1 + entries[0, 0]] for entries in made)
    assert (items[cut.target :, 6] == 1).all()
    cuts = dict(items[:, [0, 6]].tolist())
    assert sorted(items[:, [0, 4, 5]].tolist()) == [
        [sequence, top, span]
        for sequence, count in enumerate(batch.query_starts.diff().tolist())
        if cut.fewest <= count <= cut.most
        for top in range(0, count * cut.group, cut.tile.rows)
        for span in range(cuts[sequence])
    ]
    assert torch.equal(items[merges[:, 5], :5], merges[:, :5])
    assert len(merges) == ((items[:, 5] == 0) & (items[:, 6] > 1)).sum()
    seen["decoding" if cut.most == 1 else "prompts"] += len(merges)
    return made


def check(seed):
    rng = random.Random(seed)
    group, kv_heads = rng.choice([1, 3, 4, 20]), rng.choice([1, 2])
    window = rng.choice([None, None, None, 1, 17, 64, 600, 900])
    shape = AttentionShape(group * kv_heads, kv_heads, 16, window, rng.random() < 0.5)
    choices = [0, 63, 64, *rng.sample(range(1500), 5)]
    pasts = [rng.choice(choices) for _ in range(rng.choice([1, 2, 5]))]
    batch = [(past, past + rng.choice([1, 1, 2, rng.randint(1, 160 // group)])) for past in pasts]
    tokens = sum(end - start for start, end in batch)
    padded_to = rng.choice([None, (tokens + rng.randrange(9), len(batch) + rng.randrange(3))])
    page, causal = rng.choice([1, 16, 48]), bool(window) or rng.random() < 0.7

    def run(ours, plain):
        ours.processors = rng.choice([1, 8, 132, 132])
        return attend(ours, plain, shape, batch, page, 0, causal, padded_to)

    print(seed, compare(run, CPU, rng.choice([torch.float32, torch.float16])))


def check_a_crowd():
    """More sequences, and more items in one of them, than the planner takes at once."""
    crowd = [*[(9, 10)] * 270, (100_000, 100_001), (200_000, 200_040), (0, 3000)]
    batch, _ = scattered_batch(crowd, CPU)
    for cut in attention.cuts(torch.empty((1, 4, 16)), 1, batch, None, 132):
        assert checked_plan(batch, cut).items[0, 0] > 512


if __name__ == "__main__":
    check_a_crowd()
    seen.clear()
    attention.plan = checked_plan
    for seed in range(int(sys.argv[1])):
        check(seed)
    assert min(seen["decoding"], seen["prompts"]) >= 10, f"few tiles were cut: {seen}"
