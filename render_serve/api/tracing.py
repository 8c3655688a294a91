"""Sends requests' timelines to an OTLP collector as spans. It needs the `otel` extra."""

import contextvars
import logging
import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from render_serve.api.timeline import Stage, Timeline, Visit
from render_serve.dialects.registry import COMPLETIONS, DIALECTS
from render_serve.dialects.tokens.reader import GENERATE_PATH
from render_serve.fingerprint.differences import printable
from render_serve.protocol.errors import SetupError

logger = logging.getLogger(__name__)

_FLUSH_S = 3.0  # A supervisor allows 5 s past the drain.
_QUIET_S = 60.0
_W3C = TraceContextTextMapPropagator()
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_INSECURE_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")
_OPERATIONS = {
    **dict.fromkeys(DIALECTS, "chat"),
    **dict.fromkeys((COMPLETIONS.path, GENERATE_PATH), "text_completion"),
}
# The log's fields that a convention has a name for. The others go under `render_serve.`.
_CONVENTIONS = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "error_type": "error.type",
}


def exporter_for(endpoint: str) -> SpanExporter:
    """Reads the endpoint as vLLM does: gRPC by default, and with TLS for https://."""
    name = next(filter(os.environ.get, _PROTOCOL_VARIABLES), "")
    protocol = os.environ.get(name, "grpc").strip()
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if not url.hostname or url.port == 0:  # Reading the port checks it.
        raise ValueError("the endpoint needs a host and a port, as in grpc://collector:4317")
    has_path = bool(url.path.strip("/"))
    if protocol == "grpc":
        if has_path:
            raise SetupError(
                "--otlp-traces-endpoint has a path, which gRPC does not take: leave it out, or "
                f"for an HTTP collector set {_PROTOCOL_VARIABLES[0]}=http/protobuf"
            )
        is_stated = any(map(os.environ.get, _INSECURE_VARIABLES))  # Then the SDK reads it.
        return grpc.OTLPSpanExporter(endpoint.rstrip("/"), insecure=None if is_stated else True)
    if protocol != "http/protobuf":
        raise SetupError(f"{name} must be grpc or http/protobuf, not {protocol!r}")
    if not (url.scheme in ("http", "https") and has_path):
        raise SetupError(
            f"with {name}={protocol}, --otlp-traces-endpoint must be a whole URL, such as "
            "http://collector:4318/v1/traces"
        )
    return http.OTLPSpanExporter(endpoint)


class _Complaints(logging.Handler):
    """The SDK logs each retry and each span that it drops. One line a minute says as much."""

    _quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _QUIET_S
            # In a context of its own, so that it names no bystander's request.
            contextvars.Context().run(logger.warning, "tracing: %s", record.getMessage())


class Tracing:
    """The SDK exports from a thread of its own, and drops spans when its queue is full."""

    def __init__(self, exporter: SpanExporter, role: str) -> None:
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_Complaints(logging.WARNING)], False
        release = version("render-serve")
        ours = Resource.create({"service.name": f"render-serve-{role}", "service.version": release})
        resource = ours.merge(OTELResourceDetector().detect())  # The variables outrank our name.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("render_serve", release)

    def open(self, timeline: Timeline, trace: dict[str, str]) -> "Spans":
        """Joins the caller's trace, and puts the request's own span in its place in `trace`."""
        spans = Spans(self._tracer, timeline.start, _W3C.extract(trace, Context()))
        trace |= spans.headers_for(None)
        if spans.are_sampled:
            timeline.headers_for = spans.headers_for
        return spans

    def close(self) -> None:
        """Sends the spans that wait. By itself the SDK would give a dead collector 30 s."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_S)
        if flush.is_alive():
            logger.warning("tracing: the collector did not take the last spans in %g s", _FLUSH_S)


class Spans:
    """One request's. A span is made at the end, unless another server needs its ID sooner."""

    def __init__(self, tracer: Tracer, start: float, caller: Context) -> None:
        self._tracer = tracer
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()
        self._root = tracer.start_span("POST", caller, SpanKind.SERVER, start_time=self._ns(start))
        self._spans: dict[Stage | None, Span] = {None: self._root}
        self.are_sampled = self._root.is_recording()

    def headers_for(self, stage: Stage | None) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(self._span_of(stage)))
        return headers

    def end(self, timeline: Timeline, route: str | None, fields: Mapping[str, Any]) -> None:
        """`fields` are those of the request's line in the log. One refused early has no `route`."""
        for stage in timeline.stages:
            span = self._span_of(stage)
            if isinstance(stage, Visit):
                span.set_attributes(_visit_attributes(stage))
            if failure := stage.failure or (None if stage.end else timeline.failure):
                span.set_attribute("error.type", failure)
                span.set_status(StatusCode.ERROR)
            span.end(self._ns(stage.end or timeline.end))
        for index, decode in enumerate(timeline.decodes):
            if decode.start:
                span = self._begin("decode", decode.start, self._root)
                span.set_attribute("render_serve.choice", index)
                if decode.finish_reason:
                    span.set_attribute("gen_ai.response.finish_reasons", [decode.finish_reason])
                span.end(self._ns(decode.end))
        if route:
            self._root.update_name(f"POST {route}")
        self._root.set_attributes(_request_attributes(timeline, route, fields))
        if max(fields["status"], timeline.error_status) >= 500:
            self._root.set_status(StatusCode.ERROR)
        self._root.end(self._ns(timeline.end))

    def _span_of(self, stage: Stage | None) -> Span:
        if stage is not None and stage not in self._spans:
            kind = SpanKind.CLIENT if isinstance(stage, Visit) else SpanKind.INTERNAL
            parent = self._span_of(stage.parent)
            self._spans[stage] = self._begin(stage.name, stage.start, parent, kind)
        return self._spans[stage]

    def _begin(
        self, name: str, start: float, parent: Span, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        context = set_span_in_context(parent)
        return self._tracer.start_span(name, context, kind, start_time=self._ns(start))

    def _ns(self, seconds: float) -> int:
        return self._epoch_ns + int(seconds * 1e9)


def _request_attributes(
    timeline: Timeline, route: str | None, fields: Mapping[str, Any]
) -> dict[str, Any]:
    attributes = {
        _CONVENTIONS.get(name, f"render_serve.{name}"): value
        for name, value in fields.items()
        if name.rpartition("_")[2] != "ms"  # The spans show the times.
    }
    attributes["url.path"] = printable(fields["path"])
    if route:
        attributes["http.route"] = route
    if route in _OPERATIONS:
        attributes["gen_ai.operation.name"] = _OPERATIONS[route]
    if reasons := [decode.finish_reason for decode in timeline.decodes if decode.finish_reason]:
        attributes["gen_ai.response.finish_reasons"] = reasons
    if timeline.first_token:
        attributes["gen_ai.response.time_to_first_chunk"] = timeline.first_token - timeline.start
    return attributes


def _visit_attributes(visit: Visit) -> dict[str, Any]:
    attributes = {
        "render_serve.server": visit.url,
        "render_serve.mode": visit.mode,
        "render_serve.reason": visit.reason,
        "http.response.status_code": visit.status,
    }
    return {name: value for name, value in attributes.items() if value}
