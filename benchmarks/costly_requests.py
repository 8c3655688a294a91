"""Sends costly bodies to a router and a worker, and watches what they do to everyone else.

python benchmarks/costly_requests.py [--only REGEX] [--pairs SHARE] [--to router]

Each field starts past its limit and shrinks until the body is accepted, since the costliest body is
the largest that gets in. Each pair of fields then does the same. It exits with 1 on a miss.
"""

import argparse
import itertools
import math
import os
import random
import re
import secrets
import sys
from collections import Counter

import msgspec
from costly.bodies import ONE_WORD, ROUTES, UNPAIRED, build
from costly.fleet import Fleet

GROWTH_MB = 300
SILENCE_S = 0.5
REFUSAL_CPU_S = 1.0
TENFOLD = 20  # The most that ten times the size may cost. Sorting and CPU caches add some.
MEASURABLE_S = 0.2
MAX_BODY = 32 << 20
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/inference/v1/generate")
SIZE_ERROR = re.compile(r"limit|more than|too (long|large|big|many|deep|complex)|context|--max")


class Run:
    def __init__(self, fleet, args):
        self.fleet, self.args = fleet, args
        self.statuses, self.worst, self.misses = Counter(), {}, []

    def send(self, target, route, sizes):
        """None for a body that is too large to be read at all."""
        # A new salt each time, so that no cache helps.
        data = msgspec.json.encode(build(route, sizes) | {"cache_salt": secrets.token_hex(4)})
        if len(data) > MAX_BODY:
            return None
        case = f"{target} {route} {sizes}"
        patience_s = self.args.patience if route in GENERATING else 60
        try:
            outcome = self.fleet.send(self.fleet.servers[target], route, data, patience_s)
        except RuntimeError as error:
            sys.exit(f"MISS {case}: {error}")
        status, error, cpu_s, growth_mb, total_growth_mb, silence_s = outcome
        if self.args.verbose:
            figures = f"{cpu_s:.2f} s CPU, +{growth_mb:.0f} MB, silent {silence_s:.2f} s"
            resident = self.fleet.servers[target].memory("VmRSS") / 1e6
            print(f"{case}: {status}, {figures}, now {resident:.0f} MB {error[-60:]}", flush=True)
        self.statuses[status or "left"] += 1
        self.note("growth in one request, MB", growth_mb, GROWTH_MB, case)
        self.note("growth since the start, MB", total_growth_mb, GROWTH_MB, case)
        self.note("bystander's silence, s", silence_s, SILENCE_S, case)
        if target == "router" and (status == 413 or "too long" in error):
            if route in GENERATING or route.endswith("/render"):
                self.note("CPU to refuse a hopeless prompt, s", cpu_s, REFUSAL_CPU_S, case)
            else:  # These have no context to fit, so only the work itself shows the size.
                self.note("CPU for any other refusal, s", cpu_s, math.inf, case)
        if (status or 200) not in (200, 400, 413) or not (status or route in GENERATING):
            self.miss(f"{case}: {status} {error}")
        return outcome

    def shrink(self, target, route, sizes):
        """Returns the largest sizes that were accepted, and their outcome."""
        while True:
            outcome = self.send(target, route, sizes)
            if outcome and not SIZE_ERROR.search(outcome.error):
                return sizes, outcome
            if max(sizes.values()) == 1:
                return sizes, None
            sizes = {name: max(1, size // 2) for name, size in sizes.items()}

    def sweep(self, target, route):
        largest = {}
        for name, field in ROUTES[route][1].items():
            if not re.search(self.args.only, f"{route} {name}"):
                continue
            sizes, outcome = self.shrink(target, route, {name: field.most})
            largest |= sizes
            is_timed = target == "router" and route not in GENERATING and sizes[name] >= 10
            if is_timed and outcome and outcome.router_cpu_s > MEASURABLE_S:
                tenth = self.send(target, route, {name: sizes[name] // 10})
                ratio = outcome.router_cpu_s / tenth.router_cpu_s
                case = f"{route} {sizes}"
                if name in ONE_WORD:  # Merging within a word is n log n in every BPE library.
                    self.note("CPU for ten times one word", ratio, math.inf, case)
                else:
                    self.note("CPU for ten times the size", ratio, TENFOLD, case)
        pairs = list(itertools.combinations([name for name in largest if name not in UNPAIRED], 2))
        for pair in random.Random(0).sample(pairs, round(len(pairs) * self.args.pairs)):
            self.shrink(target, route, {name: largest[name] for name in pair})

    def note(self, measure, value, limit, case):
        self.worst[measure] = max(self.worst.get(measure, (0, "")), (value, case))
        if value > limit:
            self.miss(f"{case}: {measure} {value:.2f}")

    def miss(self, text):
        self.misses.append(text)
        print("MISS", text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="fields whose 'ROUTE NAME' this matches")
    parser.add_argument("--pairs", type=float, default=1, help="the share of pairs to try")
    parser.add_argument("--to", choices=("router", "worker"), action="append")
    parser.add_argument("--patience", type=float, default=2, help="seconds to let one generate")
    parser.add_argument("--log", default=os.devnull, help="a file for the servers' output")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    with open(args.log, "wb") as log, Fleet(log) as fleet:
        run = Run(fleet, args)
        for target, route in itertools.product(args.to or fleet.servers, ROUTES):
            run.sweep(target, route)
        print(f"{run.statuses.total()} requests, by status: {dict(run.statuses)}")
        for measure, (value, case) in run.worst.items():
            print(f"worst {measure}: {value:.2f} ({case})")
    print(f"{len(run.misses)} misses")
    sys.exit(bool(run.misses))


if __name__ == "__main__":
    main()
