"""The router's Prometheus metrics."""

import functools
from typing import get_args

from prometheus_client import Counter, Gauge

from render_serve.api.metrics import Tally
from render_serve.backends.client import FaultKind

FORWARDS = Counter(
    "render_serve_router_forwards", "Requests that a worker accepted.", ["mode", "reason"]
)
REFUSALS = Counter("render_serve_router_refusals", "Requests that no worker got.", ["reason"])
RETRIES = Counter("render_serve_router_retries", "Tries that a worker failed.", ["reason"])
FAILOVERS = Counter("render_serve_router_failovers", "Streams that went on at another worker.")
MISMATCHES = Counter(
    "render_serve_router_mismatches",
    "Disagreements, by what found them: inspection, request (a 409), recheck, images or "
    "render_service.",
    ["found_by"],
)
RECHECKS = Counter(
    "render_serve_router_rechecks", "Live requests that a stock worker rendered too.", ["result"]
)
KV_TOKENS = Counter(
    "render_serve_router_kv_tokens",
    "For requests whose worker reported its hit: prompt, predicted and actual cached tokens.",
    ["kind"],
)
LOST_TOKENS = Counter(
    "render_serve_router_cache_lost_tokens",
    "Tokens of a conversation's previous prompt that were computed again, by cause.",
    ["cause"],
)
KV_GAPS = Counter(
    "render_serve_router_kv_event_gaps", "Breaks in KV event streams, by outcome.", ["outcome"]
)
REMOTE_RENDERS = Counter(
    "render_serve_router_remote_renders",
    "Renders meant for a render service. All but 'ok' were done locally.",
    ["result"],
)
KEPT_PROMPTS = Counter(
    "render_serve_router_kept_prompts",
    "Chats, by whether the sampled tokens of their latest assistant message were kept, or why not.",
    ["outcome"],
)
KEPT_REPLIES = Counter(
    "render_serve_router_kept_replies",
    "Replies, by whether their tokens were stored for a next turn, or why not.",
    ["outcome"],
)
KEPT_BYTES = Gauge("render_serve_router_kept_bytes", "The memory that sampled tokens take.")
QUEUE_SECONDS = Tally(
    "render_serve_router_queue_seconds", "Time that a sequence waited for a worker, for each try."
)
QUEUE_DEPTH = Gauge("render_serve_router_queue_depth", "Sequences that wait for a worker.")
INDEX_BLOCKS = Gauge("render_serve_router_index_blocks", "KV blocks known from events.")
WORKERS = Gauge("render_serve_router_workers", "Workers in the pool.", ["state", "grade"])
MISMATCHED_WORKERS = Gauge(
    "render_serve_router_mismatched_workers",
    "Workers that are up, and are not known to render all requests as the router does.",
)
MODEL_WORKERS = Gauge(
    "render_serve_router_model_workers", "Workers that can take a model's requests.", ["model"]
)
MODEL_QUEUE_DEPTH = Gauge(
    "render_serve_router_model_queue_depth", "Sequences that wait for a model's workers.", ["model"]
)

# Prometheus' `increase` misses the event that makes a series, so these start at 0.
for _counter, _values in (
    (REFUSALS, ("no_worker", "busy", "queue_full", "retries", "worker_deaths")),
    (RETRIES, get_args(FaultKind)),
    (MISMATCHES, ("inspection", "request", "recheck", "images", "render_service")),
    (KV_TOKENS, ("prompt", "predicted", "actual")),
    (KV_GAPS, ("restart", "replay", "snapshot", "lost", "undecodable")),
    (LOST_TOKENS, ("client", "template", "eviction", "routing")),
):
    for _value in _values:
        _counter.labels(_value)


@functools.cache
def child(counter: Counter, *labels: str) -> Counter:
    """`labels`, which checks and locks, for the few counts that every request adds to."""
    return counter.labels(*labels)
