import logging
import socket
import subprocess
import sys
import threading

import httpx
import pytest

from render_serve.api import tracing
from render_serve.api.otel_extra import check_tracing
from render_serve.api.server_options import ServerOptions
from render_serve.protocol.errors import RenderError, SetupError, Unavailable
from tests.support.dialects import CHAT
from tests.support.scripted_engine import ScriptedEngine, make_service, serving
from tests.support.telemetry import CALLER_ID, TRACE_ID, TRACED, AccessLog, collecting

BODY = {"messages": [{"role": "user", "content": "SECRET"}], "stream": True}
ROOT = f"POST {CHAT}"
TLS = b"\x16\x03"  # How a handshake begins.
OVER_HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}


@pytest.fixture
def engine(smol):
    return ScriptedEngine(smol, respond=lambda request: "SECRET")


@pytest.fixture
def trace(smol, engine, monkeypatch):
    """Sends one request for each set of headers. The spans come only as the server stops."""
    monkeypatch.setattr(tracing, "_FLUSH_S", 60)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")

    def trace(*requests, scheme="grpc://", body=BODY, path=CHAT):
        with collecting() as collector, AccessLog() as collector.log:
            options = {"otlp_traces_endpoint": scheme + collector.address, "access_log": True}
            with serving(make_service(smol, engine, **options)) as url, httpx.Client() as client:
                client.get(url + "/health")
                for headers in requests:
                    client.post(url + path, json=body, headers=headers)
        return collector

    return trace


@pytest.mark.parametrize("scheme", ["grpc://", "http://", ""])
def test_a_request_joins_its_callers_trace_at_any_endpoint_that_vllm_takes(trace, engine, scheme):
    got = trace(TRACED | {"tracestate": "a=b", "x-request-id": "job-7"}, scheme=scheme)
    assert sorted(span.name for span in got.spans) == [ROOT, "decode", "render"]
    (root,) = got.named(ROOT)
    assert {(s.trace, s.parent) for s in got.spans} == {(TRACE_ID, CALLER_ID), (TRACE_ID, root.id)}
    assert engine.requests[0].trace_headers["tracestate"] == "a=b"
    expected = {
        "service.name": "render-serve-worker",
        "http.route": CHAT,
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": len(engine.requests[0].token_ids),
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": len(engine.encode("SECRET")) + 1,
        "gen_ai.response.finish_reasons": ["stop"],
        "render_serve.request_id": "job-7",
    }
    assert {name: root.attributes[name] for name in expected} == expected
    assert b"SECRET" not in got.raw


def test_a_new_trace_has_the_id_that_the_log_shows(trace):
    got = trace({}, {"traceparent": f"00-{'0' * 32}-{CALLER_ID}-01"}, body=BODY | {"n": 2})
    logged = [each["traceparent"].split("-")[1] for each in got.log.traces]
    assert sorted((s.trace, s.parent) for s in got.named(ROOT)) == sorted((t, "") for t in logged)
    assert sorted(s.attributes["render_serve.choice"] for s in got.named("decode")) == [0, 0, 1, 1]


def test_errors_show_their_kind_and_never_their_message(trace, engine):
    late = KeyError("SECRET"), RenderError("SECRET")
    engine.say(RenderError("SECRET"), Unavailable("SECRET"), *(["a", e] for e in late))
    got = trace({}, {}, {}, {})
    names = ("http.response.status_code", "error.type")
    assert [(*map(span.attributes.get, names), span.failed) for span in got.named(ROOT)] == [
        (400, "RenderError", False),
        (503, "Unavailable", True),
        (200, "KeyError", True),
        (200, "RenderError", False),
    ]
    assert b"SECRET" not in got.raw


def test_a_path_that_is_no_route_names_nothing_and_breaks_no_line(trace):
    (span,) = trace({}, path="/a%0Ab").spans
    assert (span.name, span.attributes["url.path"]) == ("POST", r"/a\nb")
    assert "http.route" not in span.attributes


@pytest.mark.parametrize(
    ("scheme", "insecure", "first_bytes"),
    [("", "", b"PRI"), ("", "false", TLS), ("grpc://", "false", TLS), ("https://", "true", TLS)],
)
def test_tls_is_used_wherever_it_is_asked_for(monkeypatch, scheme, insecure, first_bytes):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_INSECURE", insecure)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setenv("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES", "ABORTED")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        exporter = tracing.exporter_for(f"{scheme}127.0.0.1:{listener.getsockname()[1]}")
        (sender := threading.Thread(target=exporter.export, args=([],))).start()
        with listener.accept()[0] as connection:
            got = connection.recv(len(first_bytes), socket.MSG_WAITALL)
    sender.join()
    exporter.shutdown()
    assert got == first_bytes


def test_the_standard_variables_hold(trace, engine, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "front")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    got = trace({}, TRACED)
    assert {(s.trace, s.attributes["service.name"]) for s in got.spans} == {(TRACE_ID, "front")}
    assert got.metadata["x-team"] == "blue"
    flags = [int(request.trace_headers["traceparent"][-2:], 16) for request in engine.requests]
    assert [flag & 1 for flag in flags] == [0, 1]
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert not trace(TRACED).spans
    assert engine.requests[-1].trace_headers["traceparent"] == TRACED["traceparent"]


def test_a_silent_collector_holds_up_nothing_and_is_named_once(smol, engine, monkeypatch, caplog):
    monkeypatch.setattr(tracing, "_FLUSH_S", 0.01)
    monkeypatch.setattr(tracing, "_QUIET_S", 1e6)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "100000")
    for name in ("OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"):
        monkeypatch.setenv(name, "2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces"
        service = make_service(smol, engine, otlp_traces_endpoint=endpoint)
        with serving(service) as url, httpx.Client() as client:
            assert {client.post(url + CHAT, json=BODY).status_code for _ in range(5)} == {200}
        said = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert len(said) == 2
    assert "dropping" in said[0]
    assert "did not take the last spans" in said[1]


@pytest.mark.parametrize(
    ("endpoint", "variables", "error"),
    [
        ("127.0.0.1:4317", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be grpc or http/p"),
        ("127.0.0.1:4318/v1/traces", OVER_HTTP, "must be a whole URL"),
        ("http://127.0.0.1:4318/", OVER_HTTP, "must be a whole URL"),
        ("http://127.0.0.1:4318/v1/traces", {}, "PROTOCOL=http/protobuf"),
        ("127.0.0.1:4318/v1/traces", {}, "PROTOCOL=http/protobuf"),
        ("grpc://:4317", {}, "needs a host"),
        ("127.0.0.1:port", {}, "check --otlp-traces-endpoint.*Port"),
        ("127.0.0.1:4317", {"OTEL_BSP_MAX_QUEUE_SIZE": "1"}, "OTEL_ variables"),
        ("127.0.0.1:4317", {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}, "OTEL_ variables.*zip"),
    ],
)
def test_bad_settings_are_start_up_errors(monkeypatch, endpoint, variables, error):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=error):
        check_tracing(ServerOptions(otlp_traces_endpoint=endpoint))


def test_the_sdk_is_needed_only_with_the_flag():
    script = """
import sys
sys.modules.update(dict.fromkeys(("opentelemetry.sdk", "opentelemetry.exporter", "grpc")))
from render_serve.api.server import ServerOptions, set_up
from render_serve.cli.main import main
set_up(ServerOptions(port=0)).close()
main()
"""
    flags = ["m", "--port", "0", "--otlp-traces-endpoint", "127.0.0.1:4317"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line[-21:]) == (2, "pip install '.[otel]'")
