"""The Prometheus metrics that all three processes share.

What every request observes is only noted at first. The library is much quicker over many values
in a row than between renders, which push it out of the processor's caches.
"""

import functools
import math
import os
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, multiprocess
from prometheus_client import generate_latest as _generate
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from render_serve.protocol.conversation import Notice
from render_serve.protocol.rendered import Rendered

_FAST = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_SLOW = (0.001, 0.003, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAPS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
_BATCH = 32  # Requests, or prompts.
# Another process may answer a scrape, and it reads only what the library has been given.
_IS_SHARED = "PROMETHEUS_MULTIPROC_DIR" in os.environ


class _Noted:
    """Values on their way to a metric. They are handed over as requests end, and for a scrape."""

    def __init__(self, record: Callable[[float], None], keep: int | None = None) -> None:
        self._record = record
        self.values: deque[float] = deque(maxlen=keep)
        self.observe: Callable[[float], None] = record if _IS_SHARED else self.values.append
        _noted.append(self)

    def hand_over(self) -> None:
        while self.values:
            self._record(self.values.popleft())


class Tally(Collector):
    """A histogram in plain counts, which is cheap enough for every token.

    Only its own process shows it, so it is for servers that generate, which never have several.
    """

    def __init__(self, name: str, documentation: str, buckets: Sequence[float] = _SLOW) -> None:
        self._name, self._documentation = name, documentation
        self._bounds = [*map(float, buckets), math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        REGISTRY.register(self)

    def observe(self, total: float, count: int = 1) -> None:
        """`count` equal values, which add up to `total`."""
        self._counts[bisect_left(self._bounds, total / count)] += count
        self._sum += total

    def collect(self) -> list[HistogramMetricFamily]:
        bounds = map(floatToGoString, self._bounds)
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._documentation, buckets, self._sum)]


_noted: list[_Noted] = []
_requests: list[tuple[str, int, float]] = []
_handing_over = threading.Lock()  # A process may run several servers, each on a thread.

_REQUEST_SECONDS = Histogram(
    "render_serve_request_seconds",
    "Time from a request's headers to the end of its reply.",
    ["route", "status"],
    buckets=_SLOW,
)
STREAM_ERRORS = Counter(
    "render_serve_stream_errors",
    "Streams that began with status 200 and ended in an error, by that error's status.",
    ["status"],
)
for _status in (400, 429, 500, 503):  # Prometheus' `increase` misses the event that makes a series.
    STREAM_ERRORS.labels(_status)
_IN_FLIGHT = Gauge(
    "render_serve_requests_in_flight", "Requests being served.", multiprocess_mode="livesum"
)
set_in_flight = _Noted(_IN_FLIGHT.set, keep=1).observe
_STAGE_SECONDS = Histogram(
    "render_serve_render_stage_seconds", "Time in each stage of a render.", ["stage"], buckets=_FAST
)
PARSE_SECONDS = _Noted(_STAGE_SECONDS.labels("parse").observe)
_TEMPLATE_SECONDS = _Noted(_STAGE_SECONDS.labels("template").observe)
_ENCODE_SECONDS = _Noted(_STAGE_SECONDS.labels("encode").observe)
_TOKENS = _Noted(Counter("render_serve_rendered_tokens", "Prompt tokens rendered.").inc)
_CACHED_TOKENS = _Noted(
    Counter(
        "render_serve_render_cache_hit_tokens", "Prompt tokens that came from the render cache."
    ).inc
)
_WARNINGS = Counter("render_serve_render_warnings", "Warnings given by renders.", ["code"])
_REPLY_WARNINGS = Counter(
    "render_serve_reply_warnings", "Choices in which output was mended or given up.", ["code"]
)
_FIRST_TOKEN_SECONDS = Histogram(
    "render_serve_time_to_first_token_seconds",
    "Time from a request to its first generated token.",
    buckets=_SLOW,
)
INTER_TOKEN_SECONDS = Tally(
    "render_serve_inter_token_latency_seconds", "Time between a sequence's tokens.", _GAPS
)


def observe_render(rendered: Rendered) -> None:
    _TEMPLATE_SECONDS.observe(rendered.stats.template_s)
    _ENCODE_SECONDS.observe(rendered.stats.encode_s)
    _TOKENS.observe(len(rendered.ids))
    _CACHED_TOKENS.observe(rendered.stats.cached_tokens)
    for warning in rendered.warnings:
        _WARNINGS.labels(warning.code).inc()
    if len(_TOKENS.values) > _BATCH:  # One request may have thousands.
        _hand_over()


def observe_output(choices: Iterable[Sequence[Notice]]) -> None:
    for warnings in choices:
        for code in {warning.code for warning in warnings}:
            _REPLY_WARNINGS.labels(code).inc()


def observe_first_token(seconds: float) -> None:
    _FIRST_TOKEN_SECONDS.observe(seconds)


def observe_request(route: str, status: int, seconds: float) -> None:
    _requests.append((route, status, seconds))
    if _IS_SHARED or len(_requests) >= _BATCH:
        _hand_over()


@functools.cache
def _request_seconds(route: str, status: int) -> Histogram:
    return _REQUEST_SECONDS.labels(route, status)


def _hand_over() -> None:
    with _handing_over:
        while _requests:
            route, status, seconds = _requests.pop()
            _request_seconds(route, status).observe(seconds)
        for noted in _noted:
            noted.hand_over()


def exposition() -> bytes:
    """The text of `/metrics`, summed over the server's processes where there are several."""
    _hand_over()
    if not _IS_SHARED:
        return _generate(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return _generate(registry)
