"""What `--quantization fp8` costs in quality, beside bfloat16.

    python -m benchmarks.perplexity [MODEL] [--text FILE]

The worker's model and kernels read windows that are spread evenly over the text, each with no
context before it. The text is Python's own manual, unless a file is given.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from render_serve.cli.worker import fetch_weights
from render_serve.engine_worker.models.loader import load_model
from render_serve.kernels.select import select_kernels
from tests.support.data import SMOL
from tests.support.forward import prompt_logits


def cut_windows(folder, text, count, length):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if len(ids) < count * length:
        raise SystemExit(f"the text has {len(ids)} tokens, and the windows need {count * length}")
    return [ids[start : start + length] for start in range(0, len(ids), len(ids) // count)][:count]


@torch.inference_mode()
def compare(plain, other, windows):
    """For each token: both losses, the KL divergence from `plain`, and whether the top agrees."""
    columns = []
    for window in windows:
        p, q = (prompt_logits(x, [window[:-1]])[0].log_softmax(1) for x in (plain, other))
        targets = torch.tensor(window[1:])[:, None]
        losses = [-x.gather(1, targets)[:, 0] for x in (p, q)]
        same = (p.argmax(1) == q.argmax(1)).float()
        columns.append(torch.stack([*losses, (p.exp() * (p - q)).sum(1), same]))
    return torch.cat(columns, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    folder = fetch_weights(args.model, None)
    text = args.text.read_text("utf-8") if args.text else "\n".join(dict.fromkeys(topics.values()))
    windows = cut_windows(folder, text, args.windows, args.length)
    kernels = select_kernels("auto", "cpu", torch.bfloat16, args.threads)
    models = [load_model(folder, kernels, args.length, quantization=x) for x in (None, "fp8")]
    before, after, divergence, same = compare(*models, windows)
    change = after - before
    error = change.std() / math.sqrt(len(change))
    print("| Model | Tokens | bfloat16 | FP8 | Change | Mean KL divergence | Same top token |")
    print("|---|---|---|---|---|---|---|")
    print(
        f"| {args.model} | {len(change):,} | {before.mean().exp():.3f} | {after.mean().exp():.3f} "
        f"| {change.mean().expm1():+.2%} ± {error:.2%} | {divergence.mean():.4f} "
        f"| {same.mean():.1%} |"
    )


if __name__ == "__main__":
    main()
