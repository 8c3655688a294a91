"""Picks a worker from overlap and load. `benchmarks/routing_policies.py` is the evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias


class Candidate(NamedTuple):
    """What it would mean to send one prompt to one worker."""

    new_tokens: int  # The part of the prompt that it would have to compute.
    queued_tokens: int  # Other prompts' tokens that it has yet to compute.
    requests: int  # How many it runs or has waiting.
    shared_tokens: int = 0  # The queued tokens that this prompt begins with.
    sharers: int = 0  # Requests on any worker that run on this prompt's longest cached prefix.


Cost: TypeAlias = Callable[[Candidate], float]


def kv_cost(candidate: Candidate) -> float:
    """Tokens to wait for, times the requests that would be slowed.

    Waiting for one's own prefix is free, since it must be computed somewhere: that keeps a burst
    together. A new token weighs 2.5, as it also delays later requests and evicts their blocks.
    The weight falls towards 0.5 for a prefix in wide use, where another copy repays its cost.
    The 4 keeps the first few requests on an idle worker from multiplying its cost.
    """
    new, queued, requests, shared, sharers = candidate
    others = queued - shared if queued > shared else 0
    return (others + (0.5 + 12 / (6 + sharers)) * new) * (requests + 4)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda candidate: candidate.requests,
    "round-robin": lambda candidate: 0,
}


def choose(cost: Cost, candidates: Sequence[Candidate], last_used: Sequence[int]) -> int:
    """The position of the cheapest candidate. A tie goes to the worker that has waited longest."""
    return min(zip(map(cost, candidates), last_used, range(len(candidates)), strict=True))[2]
