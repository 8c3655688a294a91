"""Picks a worker from overlap and load. `benchmarks/routing_policies.py` is the evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias


class Offer(NamedTuple):
    """What it would mean to send one prompt to one worker."""

    new_tokens: int  # The part of the prompt that it would have to compute.
    queued_tokens: int  # Other prompts' tokens that it has yet to compute.
    requests: int  # How many it runs or has waiting.


Cost: TypeAlias = Callable[[Offer], float]


def kv_cost(offer: Offer) -> float:
    return (offer.queued_tokens + 3 * offer.new_tokens) * (offer.requests + 4)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda offer: offer.requests,
    "round-robin": lambda offer: 0,
}


def choose(cost: Cost, offers: Sequence[Offer], last_used: Sequence[int]) -> int:
    """The position of the cheapest offer. A tie goes to the worker that has waited longest."""
    return min(range(len(offers)), key=lambda n: (cost(offers[n]), last_used[n]))
