"""Our policies, and other routers' formulas as their documents give them.

Each gets our index, with bookings, and load that is never stale. Only the formula differs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from render_serve.router.scheduling.policy import COSTS, Candidate, choose


class View(NamedTuple):
    """One worker, for one prompt."""

    overlap: int
    offer: Candidate
    active_tokens: int  # Of its requests' prompts with this one, a shared prefix counted once.
    waiting: int
    kv_usage: float


Formula = Callable[[Sequence[View], Sequence[int]], int]


def _lowest(costs: Sequence[float], last_used: Sequence[int]) -> int:
    return min(range(len(costs)), key=lambda n: (costs[n], last_used[n]))


def ours(name: str) -> Formula:
    return lambda views, last_used: choose(COSTS[name], [v.offer for v in views], last_used)


def dynamo(views: Sequence[View], last_used: Sequence[int]) -> int:
    costs = [v.offer.queued_tokens + v.offer.new_tokens + v.active_tokens for v in views]
    return _lowest(costs, last_used)


def llm_d(views: Sequence[View], last_used: Sequence[int]) -> int:
    least, most = min(v.waiting for v in views), max(v.waiting for v in views)
    costs = [
        2 * v.offer.new_tokens / (v.overlap + v.offer.new_tokens)
        + v.kv_usage
        + (v.waiting - least) / (most - least or 1)
        for v in views
    ]
    return _lowest(costs, last_used)


def cache_aware(views: Sequence[View], last_used: Sequence[int]) -> int:
    loads = [v.offer.requests for v in views]
    best = max(views, key=lambda v: v.overlap)
    imbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
    if not imbalanced and best.overlap > 0.3 * (best.overlap + best.offer.new_tokens):
        loads = [v.offer.requests if v.overlap == best.overlap else 1 << 30 for v in views]
    return _lowest(loads, last_used)


def trtllm(views: Sequence[View], last_used: Sequence[int]) -> int:
    return _lowest([0.25 * v.offer.requests - v.overlap // 32 for v in views], last_used)


def lmetric(views: Sequence[View], last_used: Sequence[int]) -> int:
    return _lowest([v.offer.new_tokens * (v.offer.requests + 1) for v in views], last_used)


def lmetric_queued(views: Sequence[View], last_used: Sequence[int]) -> int:
    """The other reading of its "new prefill tokens": those in the worker's queue count too."""
    costs = [(v.offer.queued_tokens + v.offer.new_tokens) * (v.offer.requests + 1) for v in views]
    return _lowest(costs, last_used)


PEERS: dict[str, Formula] = {
    "Dynamo": dynamo,
    "llm-d": llm_d,
    "cache_aware": cache_aware,
    "TensorRT-LLM": trtllm,
    "LMetric": lmetric,
    "LMetric+queue": lmetric_queued,
}
