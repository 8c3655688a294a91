"""Requests for the simulator. A prompt is a list of block IDs, as in Mooncake's traces."""

import json
import random
from itertools import count
from pathlib import Path
from typing import NamedTuple

BLOCK = 512


class Request(NamedTuple):
    time: float  # In any unit: the simulator scales time to the load that it wants.
    blocks: tuple[int, ...]  # An ID stands for the block and everything before it.
    length: int
    output: int


def trace(path: Path) -> list[Request]:
    rows = map(json.loads, path.read_text().splitlines())
    return [
        Request(row["timestamp"], tuple(row["hash_ids"]), row["input_length"], row["output_length"])
        for row in rows
    ]


def shared_prefix(workers: int, requests: int, seed: int) -> list[Request]:
    """Equally popular prefixes of 6,144 tokens. Together they fill half of all the caches."""
    rng = random.Random(seed)
    return _generated(rng, [rng.randrange(36 * workers) for _ in range(requests)])


def hot_prefix(workers: int, requests: int, seed: int) -> list[Request]:
    """One prefix has 60% of the requests, far more than a worker can serve."""
    rng = random.Random(seed)
    groups = [0 if rng.random() < 0.6 else rng.randrange(8 * workers) for _ in range(requests)]
    return _generated(rng, groups)


def _generated(rng: random.Random, groups: list[int]) -> list[Request]:
    fresh, time, requests = count(12 * (max(groups) + 1)), 0.0, []
    for group in groups:
        time += rng.expovariate(1)
        length = 12 * BLOCK + rng.randint(100, 2000)
        own = [next(fresh) for _ in range(-(-length // BLOCK) - 12)]
        blocks = (*range(12 * group, 12 * group + 12), *own)
        requests.append(Request(time, blocks, length, rng.randint(50, 400)))
    return requests
