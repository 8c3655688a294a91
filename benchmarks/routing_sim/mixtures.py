"""Generated traffic that mixes kinds of conversation, and the settings that are simulated."""

import math
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from benchmarks.routing_sim.workloads import BLOCK, Request

MAX_PROMPT = 128_000
MAX_OUTPUT = 8_000
# For random kinds: the bounds of `first`, `added`, `output` and `turns`.
_RANGES = (
    ((20, 200), (20, 150), (100, 400), (2, 6)),  # Chats.
    ((5_000, 40_000), (30, 300), (10, 200), (2, 16)),  # Questions about documents.
    ((12_000, 40_000), (30, 300), (8, 60), (4, 20)),  # The same about books, with short answers.
    ((500, 5_000), (200, 1_500), (50, 300), (5, 30)),  # Agents.
    ((50, 2_000), (50, 300), (80, 400), (1, 4)),  # Assistants with many system prompts.
    ((500, 8_000), (50, 500), (100, 800), (1, 4)),  # Parallel samples.
)


class Kind(NamedTuple):
    """Conversations of one kind. Lengths are the medians, in tokens, of log-normal draws."""

    share: float  # Of the requests.
    first: int  # What a conversation starts with, after its system prompt.
    added: int  # By each turn.
    output: int
    turns: float = 1  # The mean of a geometric draw.
    grows: bool = True  # Otherwise each turn is a new question about the start.
    gap: float | None = None  # Mean arrivals between turns. With None they lie anywhere in the run.
    samples: int = 1  # Sent at once by each turn. They share all but the last, partial block.
    systems: tuple[int, ...] = (0,)  # Their lengths. The nth has 1/n of the first's popularity.


class Mixture(NamedTuple):
    kinds: tuple[Kind, ...]
    spread: float = 0.7  # The sigma of prompt lengths.
    tail: float = 0.8  # The sigma of output lengths.
    burst: int = 1  # Requests that arrive together, on average.
    swell: float = 0.0  # The rate rises and falls by about this share, three times in a run.


def generate(mixture: Mixture, requests: int, seed: int) -> list[Request]:
    rng, fresh = random.Random(seed), count()
    drawn: list[Request] = []
    for kind in mixture.kinds:
        stream = _conversations(kind, mixture, requests, rng, fresh)
        drawn += islice(stream, round(kind.share * requests))
    drawn.sort()
    timed, time = [], 0.0
    for request in drawn:
        if not timed or rng.random() * mixture.burst < 1:
            time = request.time + mixture.swell * math.sin(6 * math.pi * request.time) / 6 / math.pi
        timed.append(request._replace(time=time))
    return timed


def _conversations(
    kind: Kind, mixture: Mixture, requests: int, rng: random.Random, fresh: Iterator[int]
) -> Iterator[Request]:
    """Their requests, with times from 0 to 1."""

    def tokens(median: int, sigma: float = mixture.spread) -> int:
        return math.ceil(median * rng.lognormvariate(0, sigma))

    def extend(prompt: Request, more: int) -> Request:
        length = min(prompt.length + more, MAX_PROMPT)
        kept = prompt.blocks[: min(prompt.length, length - 1) // BLOCK]
        blocks = (*kept, *islice(fresh, -(-length // BLOCK) - len(kept)))
        return prompt._replace(blocks=blocks, length=length)

    empty = Request(0, (), 0, 0)
    systems = [extend(empty, length) if length else empty for length in kind.systems]
    weights = [1 / rank for rank in range(1, len(systems) + 1)]
    while True:
        system = rng.choices(systems, weights)[0]
        history = extend(system, tokens(kind.first))
        turns = 1
        while rng.random() * kind.turns > 1:
            turns += 1
        if kind.gap is None:
            times = sorted(rng.random() for _ in range(turns))
        else:
            times = [rng.uniform(-0.5, 1)]  # Some are under way when the run begins.
            for _ in range(turns - 1):
                times.append(times[-1] + rng.expovariate(requests / kind.gap))
        for time in times:
            prompt, output = extend(history, tokens(kind.added)), 0
            for _ in range(kind.samples):
                output = min(tokens(kind.output, mixture.tail), MAX_OUTPUT)
                if 0 <= time <= 1:
                    yield prompt._replace(time=time, output=output)
            if kind.grows:
                history = extend(prompt, output)
            if history.length == MAX_PROMPT and kind.grows:
                break


def random_mixture(seed: int) -> Mixture:
    """One to three kinds, with every setting drawn from a wide range."""
    rng = random.Random(seed)

    def pick(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(low), math.log(high))))

    def gap() -> int | None:
        return rng.choice([None, pick(80, 1000), pick(80, 1000)])

    def kind(number: int, share: float) -> Kind:
        drawn = Kind(share, *(pick(*bounds) for bounds in _RANGES[number]))
        match number:
            case 0:
                return drawn._replace(gap=gap())
            case 1:
                return drawn._replace(grows=False, gap=gap())
            case 2:
                return drawn._replace(grows=False)
            case 3:
                return drawn._replace(gap=pick(60, 500), systems=systems((1, 6), (2_000, 20_000)))
            case 4:
                return drawn._replace(gap=gap(), systems=systems((3, 100), (600, 12_000)))
        return drawn._replace(gap=gap(), samples=pick(1, 10))

    def systems(number: tuple[int, int], length: tuple[int, int]) -> tuple[int, ...]:
        return tuple(pick(*length) for _ in range(pick(*number)))

    numbers = rng.sample(range(len(_RANGES)), rng.choice([1, 2, 2, 3, 3]))
    if numbers == [0]:  # Short chats alone leave a policy nothing to decide.
        numbers.append(2)
    shares = [rng.uniform(0.3, 1) for _ in numbers]
    kinds = tuple(kind(n, share / sum(shares)) for n, share in zip(numbers, shares, strict=True))
    spread, tail = rng.uniform(0.4, 1), rng.uniform(0.6, 1.2)
    return Mixture(kinds, spread, tail, rng.choice([1, 1, 3, 8]), rng.choice([0, 0, 0.3]))


# The policy was chosen on these, and on random mixtures with seeds under 3000.
TUNING = {
    "short and long": Mixture(
        (
            Kind(0.4, 30, 40, 200, turns=3),
            Kind(0.25, 9_000, 60, 60, turns=4, grows=False),
            Kind(0.35, 28_000, 60, 20, turns=8, grows=False),
        ),
        spread=0.5,
    ),
    "documents": Mixture(
        (Kind(0.3, 50, 60, 250, turns=2), Kind(0.7, 16_000, 100, 80, 5, grows=False, gap=400)),
    ),
    "agents": Mixture(
        (Kind(1, 1_500, 700, 120, turns=15, gap=150, systems=(9_000, 4_000, 14_000)),), spread=1.0
    ),
    "assistants": Mixture(
        (Kind(1, 100, 120, 250, turns=3, gap=500, systems=(2_000, 800, 5_000, 3_000) * 5),),
        tail=1.1,
        burst=6,
    ),
    "rollouts": Mixture(
        (Kind(0.6, 3_000, 400, 300, 3, gap=600, samples=8), Kind(0.4, 2_000, 100, 150)), tail=1.0
    ),
    "everything": Mixture(
        (
            Kind(0.35, 60, 80, 250, turns=3, gap=400),
            Kind(0.35, 2_000, 900, 100, turns=10, gap=200, systems=(6_000, 11_000)),
            Kind(0.2, 30_000, 80, 60, turns=4, grows=False),
            Kind(0.1, 12_000, 50, 400),
        ),
        burst=3,
        swell=0.3,
    ),
    "chats and books": Mixture(
        (
            Kind(0.33, 50, 30, 280, turns=2),
            Kind(0.3, 6_000, 120, 100, turns=3, grows=False),
            Kind(0.37, 33_000, 40, 12, turns=11, grows=False),
        ),
        spread=0.6,
        tail=1.0,
    ),
    "chats and reports": Mixture(
        (Kind(0.5, 80, 60, 150, 4, gap=250), Kind(0.5, 24_000, 200, 45, 3, grows=False, gap=900)),
        spread=0.8,
        burst=2,
    ),
    "coding agents": Mixture(
        (
            Kind(0.8, 4_000, 1_100, 180, turns=25, gap=90, systems=(16_000, 7_000)),
            Kind(0.2, 150, 50, 30),
        ),
        spread=0.9,
        tail=1.1,
    ),
    "tenants": Mixture(
        (Kind(1, 900, 200, 140, turns=2, gap=300, systems=(7_000, 1_200, 3_500, 12_000) * 15),),
        burst=10,
        swell=0.2,
    ),
    "reasoning": Mixture(
        (
            Kind(0.5, 700, 200, 900, samples=4, systems=(1_500,)),
            Kind(0.5, 5_000, 500, 500, turns=4, gap=700),
        ),
        tail=1.2,
    ),
    "platform": Mixture(
        (
            Kind(0.3, 40, 50, 180, turns=5, gap=200),
            Kind(0.25, 1_000, 500, 70, turns=18, gap=120, systems=(3_000, 8_000, 5_000, 20_000)),
            Kind(0.25, 45_000, 150, 120, turns=6, grows=False, gap=500),
            Kind(0.2, 4_000, 100, 200, samples=2, systems=(1_000,) * 8),
        ),
        spread=0.6,
        burst=5,
        swell=0.4,
    ),
    "chats and manuals": Mixture(
        (
            Kind(0.3, 70, 45, 220, turns=2, gap=350),
            Kind(0.35, 4_500, 150, 130, turns=3, gap=700),
            Kind(0.35, 31_000, 90, 35, turns=6, grows=False),
        ),
        spread=0.55,
        tail=0.9,
    ),
}

# This, and the random mixtures from seed 3000, are only for reporting. Do not tune on them.
HELD_OUT = {
    "chats and contracts": Mixture(
        (
            Kind(0.32, 45, 55, 240, turns=3, gap=500),
            Kind(0.33, 7_500, 80, 90, turns=3, grows=False, gap=800),
            Kind(0.35, 29_000, 70, 25, turns=9, grows=False),
        ),
        spread=0.5,
        tail=1.0,
    ),
}
