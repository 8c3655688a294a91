"""Diverged turns and cache hits of a real model's tool loops, with and without keeping tokens.

python -m benchmarks.sampled_tokens [--engine ours|vllm] [--conversations N]

Two routers, one with --keep-sampled-tokens, stand before one worker, and OpenAI's SDK has the same
conversations with each. Every conversation has its own cache_salt, so its hits are its own.
A turn diverges if its prompt does not start with the previous prompt and all that was sampled.
"Again" is how far the cache hit falls short of the length of those.
"""

import argparse
import contextlib
import secrets
from collections import Counter
from itertools import pairwise

from benchmarks.render_bench.servers import hardware
from tests.support.agents import WEATHER, Agent, weather
from tests.support.data import GRANITE, model_folder
from tests.support.processes import Server
from tests.support.stock_servers import vllm_serve

CITIES = ("Lima", "Oslo", "Cairo", "Kyoto", "Perth", "Quito", "Porto", "Accra", "Hanoi")
FLAGS = {"without": (), "with": ("--keep-sampled-tokens",)}


def converse(url: str, number: int, questions: int) -> Counter[str]:
    fields = {"temperature": 0, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
    with Agent("chat", url, [WEATHER], max_tokens=80, **fields) as agent:
        for at in range(number * questions, (number + 1) * questions):
            agent.run(f"What is the weather in {CITIES[at % len(CITIES)]}?", weather, most=3)
    tally = Counter[str]()
    for (before, after), (prompt, cached, _) in zip(
        pairwise(agent.replies), agent.usage[1:], strict=True
    ):
        earlier = before.prompt_token_ids + before.choices[0].token_ids
        kind = "tool" if before.choices[0].message.tool_calls else "text"
        diverged = after.prompt_token_ids[: len(earlier)] != earlier
        tally.update({kind: 1, f"{kind} diverged": diverged, "prompt": prompt, "cached": cached})
        tally["again"] += max(len(earlier) - cached, 0)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--engine", choices=("ours", "vllm"), default="ours")
    parser.add_argument("--conversations", type=int, default=6)
    parser.add_argument("--questions", type=int, default=2, help="in each conversation")
    args = parser.parse_args()
    print(hardware())
    model, limit = (args.model, "--served-model-name=m"), "--max-model-len=2048"
    folder = model_folder(args.model, weights=True)
    with contextlib.ExitStack() as stack:
        if args.engine == "ours":
            worker = stack.enter_context(Server("worker", *model, limit)).url
        else:
            worker = stack.enter_context(
                vllm_serve(folder, limit, "--enable-prompt-tokens-details")
            )
        routers = {
            name: stack.enter_context(Server("router", *model, "--worker", worker, *flags))
            for name, flags in FLAGS.items()
        }
        totals = {name: Counter[str]() for name in routers}
        for number in range(args.conversations):
            for name, router in routers.items():
                totals[name] += converse(router.wait("/ready").url, number, args.questions)
    print("| Flag | Diverged after a call | After text | Prompt tokens | Cached | Again a turn |")
    print("|---|---|---|---|---|---|")
    for name, total in totals.items():
        turns = " | ".join(f"{total[f'{k} diverged']} of {total[k]}" for k in ("tool", "text"))
        prompt, again = total["prompt"], total["again"] / (total["tool"] + total["text"])
        print(f"| {name} | {turns} | {prompt} | {total['cached'] / prompt:.1%} | {again:.1f} |")


if __name__ == "__main__":
    main()
