"""Simulates our routing policy beside other routers' formulas.

python -m benchmarks.routing_policies --trace conversation_trace.jsonl
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.routing_sim import formulas, workloads
from benchmarks.routing_sim.replay import Setting, replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace")
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.5, 0.7])
    parser.add_argument("--seed", type=int, default=3, help="the generated workloads' first")
    args = parser.parse_args()
    others = {**formulas.PEERS, "round-robin": formulas.ours("round-robin")}
    print("Simulated time to first token, as mean / p90. The others' are multiples of ours.\n")
    names = ["workers", "workload", "load", "ours, s", "ours / best", *others]
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for workers in args.workers:
        count = 1600 + 50 * workers
        # A small fleet's p90 moves by a tenth from one seed to the next.
        seeds = range(args.seed, args.seed + max(64 // workers, 1))
        sources = {
            "shared prefix": [workloads.shared_prefix(workers, count, seed) for seed in seeds],
            "hot prefix": [workloads.hot_prefix(workers, count, seed) for seed in seeds],
        }
        if args.trace:
            sources = {"trace": [workloads.trace(args.trace)], **sources}
        for (name, samples), load in product(sources.items(), args.loads):
            settings = [Setting(requests, workers, load) for requests in samples]
            mean, p90 = _average(settings, formulas.ours("kv"))
            results = {other: _average(settings, formula) for other, formula in others.items()}
            best_mean, best_p90 = np.min([results[peer] for peer in formulas.PEERS], axis=0)
            pairs = [(mean, p90), (mean / best_mean, p90 / best_p90)]
            pairs += [(other[0] / mean, other[1] / p90) for other in results.values()]
            cells = " | ".join(" / ".join(map(_figure, pair)) for pair in pairs)
            print(f"| {workers} | {name} | {load} | {cells} |", flush=True)


def _average(settings: list[Setting], formula: formulas.Formula) -> np.ndarray:
    """The mean and p90 time to first token."""
    results = [replay(setting, formula) for setting in settings]
    return np.mean([(result.mean_ttft, result.p90_ttft) for result in results], axis=0)


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


if __name__ == "__main__":
    main()
