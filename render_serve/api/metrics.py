"""The Prometheus metrics that all three processes share."""

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, multiprocess
from prometheus_client import generate_latest as _generate

from render_serve.protocol.rendered import Rendered

_FAST = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_SLOW = (0.001, 0.003, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

REQUEST_SECONDS = Histogram(
    "render_serve_request_seconds",
    "Time from a request's headers to the end of its reply.",
    ["route", "status"],
    buckets=_SLOW,
)
IN_FLIGHT = Gauge(
    "render_serve_requests_in_flight", "Requests being served.", multiprocess_mode="livesum"
)
_STAGE_SECONDS = Histogram(
    "render_serve_render_stage_seconds", "Time in each stage of a render.", ["stage"], buckets=_FAST
)
PARSE_SECONDS = _STAGE_SECONDS.labels("parse")
_TEMPLATE_SECONDS = _STAGE_SECONDS.labels("template")
_ENCODE_SECONDS = _STAGE_SECONDS.labels("encode")
_TOKENS = Counter("render_serve_rendered_tokens", "Prompt tokens rendered.")
_CACHED_TOKENS = Counter(
    "render_serve_render_cache_hit_tokens", "Prompt tokens that came from the render cache."
)
_WARNINGS = Counter("render_serve_render_warnings", "Warnings given by renders.", ["code"])
_FIRST_TOKEN_SECONDS = Histogram(
    "render_serve_time_to_first_token_seconds",
    "Time from a request to its first generated token.",
    buckets=_SLOW,
)


def observe_render(rendered: Rendered) -> None:
    _TEMPLATE_SECONDS.observe(rendered.stats.template_s)
    _ENCODE_SECONDS.observe(rendered.stats.encode_s)
    _TOKENS.inc(len(rendered.ids))
    _CACHED_TOKENS.inc(rendered.stats.cached_tokens)
    for warning in rendered.warnings:
        _WARNINGS.labels(warning.code).inc()


def observe_first_token(seconds: float) -> None:
    _FIRST_TOKEN_SECONDS.observe(seconds)


def exposition() -> bytes:
    """The text of `/metrics`, summed over the server's processes where there are several."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return _generate(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return _generate(registry)
