"""What a turn costs with a caller's `prefix_token_ids`, beside the same turn without them.

python -m benchmarks.prefix_cost
"""

import json
import random
import statistics
import time

from render_serve import Renderer
from tests.support.conversations import serve
from tests.support.data import SMOL, model_folder
from tests.support.tokenizer_builds import PROSE

REPORTED, WINDOW, MESSAGE_CHARS = (10, 30, 100), 9, 1000


def main():
    rng = random.Random(0)
    # One each, so that neither finds what the other has encoded.
    plain, keeping = (
        Renderer.from_pretrained(model_folder(SMOL), max_model_len="none") for _ in range(2)
    )

    def text():
        start = rng.randrange(len(PROSE) - MESSAGE_CHARS)
        return PROSE[start : start + MESSAGE_CHARS].strip()

    def timed(renderer, body):
        raw, began = json.dumps(body).encode(), time.thread_time()
        prepared = serve(renderer, "/v1/chat/completions", raw)
        return (time.thread_time() - began) * 1e3, prepared.rendered[0]

    print("| Turn | Tokens | Without | With `prefix_token_ids` | Ratio |")
    messages, prefix, times = [], [], []
    for turn in range(1, REPORTED[-1] + 1):
        messages.append({"role": "user", "content": text()})
        without, _ = timed(plain, {"messages": messages})
        kept, out = timed(keeping, {"messages": messages, "prefix_token_ids": prefix})
        assert out.kept_tokens == len(prefix)
        times.append((without, kept))
        if turn in REPORTED:
            a, b = map(statistics.median, zip(*times[-WINDOW:], strict=True))
            print(f"| {turn} | {len(out.ids):,} | {a:.1f} ms | {b:.1f} ms | {b / a:.0f} |")
        messages.append({"role": "assistant", "content": (said := text())})
        prefix = out.token_ids + keeping.encoder.encode(f"{said}<|im_end|>").ids.tolist()


if __name__ == "__main__":
    main()
