"""Simulates the routing policy with each of its constants halved and doubled.

python -m benchmarks.routing_constants --trace conversation_trace.jsonl
"""

import argparse
from collections.abc import Sequence
from itertools import product
from math import sqrt
from pathlib import Path
from statistics import geometric_mean

from benchmarks.routing_sim import formulas, mixtures, workloads
from benchmarks.routing_sim.formulas import Formula, View
from benchmarks.routing_sim.replay import Setting, replay
from render_serve.router.scheduling.policy import Candidate, choose

CONSTANTS = (16, 4000, 4, 2500, 100, 40_000, 2)  # In the order in which `kv_cost` has them.
WORKERS = 8


def variant(
    slack: float,
    pile: float,
    scale: float,
    length: float,
    queue: float,
    context: float,
    idle: float,
) -> Formula:
    def cost(offer: Candidate) -> float:
        unique, holders, underway, busy = offer.fleet
        others = max(offer.queued_tokens - offer.shared_tokens - offer.shared_tokens // slack, 0)
        copied = offer.new_tokens - unique
        wait = others + max(offer.new_tokens - underway, unique) + unique * sqrt(others / pile)
        price = (scale * busy + copied / length + others / queue) / (offer.sharers + holders)
        return (wait + price * copied) * (offer.requests + offer.context_tokens / context + idle)

    def formula(views: Sequence[View], last_used: Sequence[int]) -> int:
        return choose(cost, [view.offer for view in views], last_used)

    return formula


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True, help="a Mooncake trace")
    parser.add_argument("--load", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=3, help="of the generated workloads")
    args = parser.parse_args()
    sources = {
        "trace": workloads.trace(args.trace),
        "shared prefix": workloads.shared_prefix(WORKERS, 2000, args.seed),
        "hot prefix": workloads.hot_prefix(WORKERS, 2000, args.seed),
        **{
            name: mixtures.generate(each, 4000, args.seed) for name, each in mixtures.TUNING.items()
        },
    }
    print("Simulated mean and p90 time to first token, as multiples of the real policy's.\n")
    print("| workload | lowest | geometric mean | highest |\n|---|---|---|---|")
    for name, requests in sources.items():
        setting = Setting(requests, WORKERS, args.load)
        real = replay(setting, formulas.ours("kv"))
        assert replay(setting, variant(*CONSTANTS)) == real, "the policy has changed"
        ratios = []
        for changed, factor in product(range(len(CONSTANTS)), (0.5, 2)):
            values = [value * (factor if n == changed else 1) for n, value in enumerate(CONSTANTS)]
            result = replay(setting, variant(*values))
            ratios += [result.mean_ttft / real.mean_ttft, result.p90_ttft / real.p90_ttft]
        figures = (min(ratios), geometric_mean(ratios), max(ratios))
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
