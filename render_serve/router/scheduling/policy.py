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
    together. A new token weighs 3, as it also delays later requests and evicts their blocks.
    The longer the queue that it ends up in, the more requests arrive behind it, so the weight
    grows with that queue: a long document is rarely computed twice, and long prompts spread evenly.
    The requests that use the prefix share the weight, since another copy serves their like too.
    The 2 keeps the first request on an idle worker from doubling its cost.
    """
    new, queued, requests, shared, sharers = candidate
    others = queued - shared if queued > shared else 0
    weight = 3 * (1 + (others + new) / 4000) / (1 + sharers)
    return (others + weight * new) * (requests + 2)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda candidate: candidate.requests,
    "round-robin": lambda candidate: 0,
}


def choose(cost: Cost, candidates: Sequence[Candidate], last_used: Sequence[int]) -> int:
    """The position of the cheapest candidate. A tie goes to the worker that has waited longest."""
    return min(zip(map(cost, candidates), last_used, range(len(candidates)), strict=True))[2]
