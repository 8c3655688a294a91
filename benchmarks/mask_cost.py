"""What a loss mask costs, beside transformers' and beside a render without one.

python -m benchmarks.mask_cost
"""

import random
import statistics
import time

from transformers import PreTrainedTokenizerFast

from render_serve import Renderer
from tests.support.data import SMOL, model_folder
from tests.support.masks import MASKED, without_tags
from tests.support.tokenizer_builds import PROSE

TAGGED = """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
ROUNDS, MESSAGE_CHARS = 15, 500


def conversation(rng, turns):
    starts = (rng.randrange(len(PROSE) - MESSAGE_CHARS) for _ in range(2 * turns))
    texts = (PROSE[start : start + MESSAGE_CHARS].strip() for start in starts)
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def main():
    folder, rng = model_folder(SMOL), random.Random(0)
    # One each, so that none finds what another has encoded.
    bare, plain, tagged = (
        Renderer.from_pretrained(folder, chat_template=template, max_model_len="none", cache=False)
        for template in (without_tags(TAGGED), without_tags(TAGGED), TAGGED)
    )
    theirs = PreTrainedTokenizerFast.from_pretrained(folder, model_max_length=1 << 30)
    ways = {
        "No mask": lambda m: bare.render({"messages": m, "add_generation_prompt": False}).token_ids,
        "Mask": lambda m: plain.render({"messages": m, **MASKED}).assistant_tokens_mask,
        "Mask by tags": lambda m: tagged.render({"messages": m, **MASKED}).assistant_tokens_mask,
        "transformers": lambda m: theirs.apply_chat_template(
            m, chat_template=TAGGED, return_dict=True, return_assistant_tokens_mask=True
        )["assistant_masks"],
    }
    print(f"| Turns | Tokens | {' | '.join(ways)} | transformers / mask |")
    for turns in (1, 10, 100, 1000):
        times = {name: [] for name in ways}
        for _ in range(ROUNDS):
            messages, masks = conversation(rng, turns), {}
            for name in rng.sample(list(ways), len(ways)):
                began = time.process_time()
                masks[name] = ways[name](messages)
                times[name].append(time.process_time() - began)
            assert masks["Mask"] == masks["Mask by tags"] == masks["transformers"]
        ms = {name: statistics.median(each) * 1e3 for name, each in times.items()}
        cells = " | ".join(f"{each:,.1f} ms" for each in ms.values())
        ratio = ms["transformers"] / ms["Mask"]
        print(f"| {turns:,} | {len(masks['Mask']):,} | {cells} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
