"""Picks a worker from overlap and load. `benchmarks/routing_policies.py` is the evidence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias


class Offer(NamedTuple):
    """What it would mean to send one prompt to one worker."""

    new_tokens: int  # The part of the prompt that it would have to compute.
    queued_tokens: int  # Other prompts' tokens that it has yet to compute.
    requests: int  # How many it runs or has waiting.
    shared_tokens: int = 0  # The queued tokens that this prompt begins with.


Cost: TypeAlias = Callable[[Offer], float]


def kv_cost(offer: Offer) -> float:
    """Tokens to wait for, times the requests that would be slowed.

    A new token counts twice: this request waits for it, and so does the next. Waiting for one's
    own prefix is free, since it must be computed somewhere, and that keeps a burst together.
    The constant keeps the first few requests on an idle worker from multiplying its cost.
    """
    others = max(offer.queued_tokens - offer.shared_tokens, 0)
    return (others + 2 * offer.new_tokens) * (offer.requests + 4)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda offer: offer.requests,
    "round-robin": lambda offer: 0,
}


def choose(cost: Cost, offers: Sequence[Offer], last_used: Sequence[int]) -> int:
    """The position of the cheapest offer. A tie goes to the worker that has waited longest."""
    return min(range(len(offers)), key=lambda n: (cost(offers[n]), last_used[n]))
