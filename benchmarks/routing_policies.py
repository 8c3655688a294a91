"""Simulates our routing policy beside other routers' formulas.

python -m benchmarks.routing_policies held-out
python -m benchmarks.routing_policies prefixes --trace conversation_trace.jsonl
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.routing_sim import formulas, mixtures, workloads
from benchmarks.routing_sim.replay import Setting, replay
from benchmarks.routing_sim.workloads import Request

MARK = 1.05  # Times the best of the other routers' formulas.
FORMULAS = {
    "ours": formulas.ours("kv"),
    **formulas.PEERS,
    "round-robin": formulas.ours("round-robin"),
}
Source = Callable[[int, int], list[Request]]  # From the number of workers, and a seed.


def _mixed(mixture: mixtures.Mixture, workers: int, seed: int) -> list[Request]:
    return mixtures.generate(mixture, 4000, seed)


def _prefixed(make: Callable[[int, int, int], list[Request]]) -> Source:
    return lambda workers, seed: make(workers, 1600 + 50 * workers, seed)


SETS: dict[str, dict[str, Source]] = {
    "prefixes": {
        "shared prefix": _prefixed(workloads.shared_prefix),
        "hot prefix": _prefixed(workloads.hot_prefix),
    },
    "tuning": {name: partial(_mixed, each) for name, each in mixtures.TUNING.items()},
    "held-out": {name: partial(_mixed, each) for name, each in mixtures.HELD_OUT.items()},
    "random": {
        f"random {n}": partial(_mixed, mixtures.random_mixture(n)) for n in range(3000, 3020)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", nargs="?", choices=SETS, default="prefixes")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, to simulate as well")
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.5, 0.7])
    parser.add_argument("--seed", type=int, default=3, help="the generated workloads' first")
    args = parser.parse_args()
    print("Our simulated time to first token over the best other formula's, as mean / p90.\n")
    _heading(["workload", "workers", *(f"load {load}" for load in args.loads), "our mean, s"])
    rows = []
    if args.trace:
        for workers in args.workers:
            rows += _compare("trace", [workloads.trace(args.trace)], workers, args.loads)
    for (name, source), workers in product(SETS[args.set].items(), args.workers):
        # A small fleet's p90 moves by a tenth from one seed to the next.
        seeds = range(args.seed, args.seed + max(64 // workers, 3))
        rows += _compare(name, [source(workers, seed) for seed in seeds], workers, args.loads)
    print("\nEach formula over the best of the other routers' formulas, in all settings.\n")
    _heading(["formula", f"within 5%, of {len(rows)}", "geometric mean", "worst", "whole reply"])
    for name, ratios in zip(FORMULAS, np.swapaxes(rows, 0, 1), strict=True):
        ttft, typical = ratios[:, :2], np.exp(np.log(ratios).mean(axis=0))
        within = str((ttft <= MARK).all(axis=1).sum())
        _row(
            [name, within, _figures(typical[:2]), _figures(ttft.max(axis=0)), _figures(typical[2:])]
        )


def _compare(
    name: str, samples: list[list[Request]], workers: int, loads: list[float]
) -> list[np.ndarray]:
    """Prints a row. For each load, returns every formula's figures over the best peer's."""
    rows, cells, seconds = [], [], []
    for load in loads:
        figures = np.mean([_simulate(requests, workers, load) for requests in samples], axis=0)
        rows.append(figures / figures[1:-1].min(axis=0))
        ours = rows[-1][0, :2]
        cells.append(f"**{_figures(ours)}**" if ours.max() > MARK else _figures(ours))
        seconds.append(figures[0, 0])
    _row([name, str(workers), *cells, _figures(seconds, ", ")])
    return rows


def _simulate(requests: list[Request], workers: int, load: float) -> list[tuple[float, ...]]:
    """For each formula: the mean and p90 time to first token, and the mean time to the last."""
    setting = Setting(requests, workers, load)
    return [replay(setting, formula)[:3] for formula in FORMULAS.values()]


def _heading(names: list[str]) -> None:
    _row(names)
    print("|---" * len(names) + "|")


def _row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _figures(values: Iterable[float], between: str = " / ") -> str:
    return between.join(f"{value:.2f}" if value < 10 else f"{value:.0f}" for value in values)


if __name__ == "__main__":
    main()
