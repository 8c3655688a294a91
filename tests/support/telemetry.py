"""Reads what a server says about its requests: lines of the access log, and spans."""

import contextlib
import dataclasses
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from render_serve.api.app import create_app
from render_serve.api.logs import current_trace
from render_serve.api.metrics import STREAM_ERRORS
from tests.support.scripted_engine import make_service

TRACE_ID, CALLER_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01"}


class AccessLog(logging.Handler):
    """While it is entered, `lines` gets the fields of each request that is logged."""

    def __enter__(self):
        self.lines, self.traces, self.levels = [], [], []
        self._logger = logging.getLogger("render_serve.api.guard")
        self._logger.setLevel(logging.INFO)
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_):
        self._logger.removeHandler(self)
        self._logger.setLevel(logging.NOTSET)

    def emit(self, record):
        if record.msg == "request":
            self.traces.append(current_trace())
            self.levels.append(record.levelname)
            self.lines.append(record.fields)

    def last(self, *names):
        return tuple(map(self.lines[-1].get, names))


def stream_errors():
    """By status. Subtract an earlier result to see what has grown."""
    samples = STREAM_ERRORS.collect()[0].samples
    return Counter({int(s.labels["status"]): s.value for s in samples if s.name.endswith("total")})


def client_of(service):
    transport = httpx.ASGITransport(create_app(service))
    return httpx.AsyncClient(transport=transport, base_url="http://server")


def router_service(router, renderer, **options):
    service = make_service(renderer, router, role="router", access_log=True, **options)
    return dataclasses.replace(service, models=router.models)


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict  # With its resource's.


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [*map(_value, inner.values)] if value.HasField("array_value") else inner


class Collector(stubs.TraceServiceServicer):
    """Takes OTLP over gRPC on loopback, through the official stubs."""

    def __init__(self):
        self.spans, self.raw, self.metadata = [], b"", {}

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        self.metadata = dict(context.invocation_metadata())
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = [each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)]
                times = span.start_time_unix_nano, span.end_time_unix_nano
                pairs = (*group.resource.attributes, *span.attributes)
                attributes = {pair.key: _value(pair.value) for pair in pairs}
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(span.name, *ids, *times, failed, attributes))
        return messages.ExportTraceServiceResponse()

    def named(self, name):
        return sorted((span for span in self.spans if span.name == name), key=lambda s: s.start)


@contextlib.contextmanager
def collecting(tls=None):
    """`tls` is a key and its certificate."""
    collector = Collector()
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        stubs.add_TraceServiceServicer_to_server(collector, server)
        if tls:
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([tls]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        collector.address = f"127.0.0.1:{port}"
        server.start()
        try:
            yield collector
        finally:
            server.stop(None).wait()
