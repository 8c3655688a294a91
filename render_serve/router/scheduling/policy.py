"""Picks a worker from overlap and load. `benchmarks/routing_policies.py` is the evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias


class Offer(NamedTuple):
    """What it would mean to send one prompt to one worker."""

    new_tokens: int  # The part of the prompt that it would have to compute.
    queued_tokens: int  # Other prompts' tokens that it has yet to compute.
    requests: int  # How many it runs or has waiting.
    shared_tokens: int = 0  # The queued tokens that this prompt begins with.
    sharers: int = 0  # Requests on any worker that run on this prompt's longest cached prefix.


Cost: TypeAlias = Callable[[Offer], float]


def kv_cost(offer: Offer) -> float:
    """Tokens to wait for, times the requests that would be slowed.

    Waiting for one's own prefix is free, since it must be computed somewhere: that keeps a burst
    together. A new token weighs 2.5, as it also delays later requests and evicts their blocks.
    The weight falls towards 0.5 for a prefix in wide use, where another copy repays its cost.
    The 4 keeps the first few requests on an idle worker from multiplying its cost.
    """
    others = max(offer.queued_tokens - offer.shared_tokens, 0)
    weight = 0.5 + 12 / (6 + offer.sharers)
    return (others + weight * offer.new_tokens) * (offer.requests + 4)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda offer: offer.requests,
    "round-robin": lambda offer: 0,
}


def choose(cost: Cost, offers: Sequence[Offer], last_used: Sequence[int]) -> int:
    """The position of the cheapest offer. A tie goes to the worker that has waited longest."""
    return min(range(len(offers)), key=lambda n: (cost(offers[n]), last_used[n]))
