"""Simulates our routing policy beside other routers' formulas.

python -m benchmarks.routing_policies --trace conversation_trace.jsonl
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.routing_sim import formulas, workloads
from benchmarks.routing_sim.replay import Setting, replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="a Mooncake trace")
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.5, 0.7])
    parser.add_argument("--seed", type=int, default=3, help="of the generated workloads")
    args = parser.parse_args()
    others = {**formulas.PEERS, "round-robin": formulas.ours("round-robin")}
    print("Simulated time to first token, as mean / p90. The others' are multiples of ours.\n")
    names = ["workers", "workload", "load", "ours, s", "ours / best", *others]
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for workers in args.workers:
        count = 1600 + 50 * workers
        sources = {
            "shared prefix": workloads.shared_prefix(workers, count, args.seed),
            "hot prefix": workloads.hot_prefix(workers, count, args.seed),
        }
        if args.trace:
            sources = {"trace": workloads.trace(args.trace), **sources}
        for (name, requests), load in product(sources.items(), args.loads):
            setting = Setting(requests, workers, load)
            mean, p90, *_ = replay(setting, formulas.ours("kv"))
            results = {other: replay(setting, formula) for other, formula in others.items()}
            best_mean = min(results[peer].mean_ttft for peer in formulas.PEERS)
            best_p90 = min(results[peer].p90_ttft for peer in formulas.PEERS)
            pairs = [(mean, p90), (mean / best_mean, p90 / best_p90)]
            pairs += [(r.mean_ttft / mean, r.p90_ttft / p90) for r in results.values()]
            cells = " | ".join(" / ".join(map(_figure, pair)) for pair in pairs)
            print(f"| {workers} | {name} | {load} | {cells} |", flush=True)


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"


if __name__ == "__main__":
    main()
