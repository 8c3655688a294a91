"""Picks a worker from overlap and load. `benchmarks/routing_policies.py` is the evidence."""

from collections.abc import Callable, Sequence
from math import sqrt
from typing import NamedTuple, TypeAlias


class Fleet(NamedTuple):
    """What all the candidates for one prompt show together."""

    unique_tokens: int = 0  # The part of the prompt that none of them has.
    holders: int = 1  # How many have all the rest.
    underway_tokens: int = 0  # How much of that rest a holder is still computing.
    busy: float = 0.0  # The share of them that have prompt tokens queued.


class Candidate(NamedTuple):
    """What it would mean to send one prompt to one worker."""

    new_tokens: int  # The part of the prompt that it would have to compute.
    queued_tokens: int  # Other prompts' tokens that it has yet to compute.
    requests: int  # How many it runs or has waiting.
    shared_tokens: int = 0  # The queued tokens that this prompt begins with.
    sharers: int = 0  # Requests on any worker that run on this prompt's longest cached prefix.
    context_tokens: int = 0  # The lengths of its requests' prompts, added up.
    fleet: Fleet = Fleet()  # `choose` fills it in.


Cost: TypeAlias = Callable[[Candidate], float]


def kv_cost(candidate: Candidate) -> float:
    """Tokens to wait for and the price of a second copy, times the load that would be slowed."""
    new, queued, requests, shared, sharers, context, (unique, holders, underway, busy) = candidate
    # A prefix that is underway takes as long to wait for as to compute, so neither counts.
    # Nor does a sixteenth more, which keeps a burst with short tails together.
    free = shared + shared // 16
    others = queued - free if queued > free else 0
    own = new - underway if new - underway > unique else unique
    # A long prompt minds a queue more, since later requests pile up behind both.
    wait = others + own + unique * sqrt(others / 4000)
    # A copy takes compute and cache from others, which matters little while workers are idle.
    # Those who use the prefix share the price, since the copy serves their like too.
    copied = new - unique
    price = (4 * busy + copied / 2500 + others / 100) / (sharers + holders)
    # The 2 keeps the first request on an idle worker from doubling its cost.
    return (wait + price * copied) * (requests + context / 40_000 + 2)


COSTS: dict[str, Cost] = {
    "kv": kv_cost,
    "least-loaded": lambda candidate: candidate.requests,
    "round-robin": lambda candidate: 0,
}


def choose(cost: Cost, candidates: Sequence[Candidate], last_used: Sequence[int]) -> int:
    """The position of the cheapest candidate. A tie goes to the worker that has waited longest."""
    fleet = (_survey(candidates),)
    costs = [cost(Candidate._make(candidate[:-1] + fleet)) for candidate in candidates]
    return min(zip(costs, last_used, range(len(costs)), strict=True))[2]


def _survey(candidates: Sequence[Candidate]) -> Fleet:
    unique = min([each.new_tokens for each in candidates])
    underway = [each.shared_tokens for each in candidates if each.new_tokens == unique]
    busy = sum([each.queued_tokens > 0 for each in candidates]) / len(candidates)
    return Fleet(unique, len(underway), max(underway), busy)
