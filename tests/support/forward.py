"""Runs a model on prompts with no engine around it."""

import torch

from render_serve.kernels.batches import make_batch


def prompt_logits(model, prompts, chunks=(1 << 30,), block_size=16):
    """Each prompt's logits at every position. Steps take `chunks` tokens of each, in a cycle."""
    config, width = model.config, -(-max(map(len, prompts)) // block_size)
    tables = torch.arange(len(prompts) * width).flip(0).view(-1, width).tolist()
    shape = len(prompts) * width, block_size, config.num_kv_heads, config.head_dim
    caches = [model.kernels.new_cache(*shape) for _ in range(config.num_layers)]
    logits, start, step = [[] for _ in prompts], 0, 0
    while live := [i for i, prompt in enumerate(prompts) if len(prompt) > start]:
        end = start + chunks[step % len(chunks)]
        pieces = [prompts[i][start:end] for i in live]
        spans = [(start, start + len(piece)) for piece in pieces]
        batch = make_batch(spans, [tables[i] for i in live], block_size)
        ids = torch.tensor([id_ for piece in pieces for id_ in piece], dtype=torch.int32)
        rows = model.logits(model.forward(ids, batch, caches)).split([len(p) for p in pieces])
        for i, row in zip(live, rows, strict=True):
            logits[i].append(row)
        start, step = end, step + 1
    return [torch.cat(parts) for parts in logits]
