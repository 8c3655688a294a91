"""Real processes send spans to a real receiver, Arize Phoenix, which is then asked for them."""

import json
import os
import secrets
import shutil
import signal
import socket

import httpx
import pytest

from tests.support.certificates import self_signed
from tests.support.checkpoints import write_checkpoint
from tests.support.data import SMOL, model_folder
from tests.support.dialects import CHAT, SIMPLE
from tests.support.fake_workers import GENERATE
from tests.support.processes import Server, free_port, wait_until
from tests.support.stock_servers import vllm_serve
from tests.support.telemetry import collecting

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STORY = [{"role": "user", "content": "Tell a long story."}]
BODY = {"messages": STORY, "max_tokens": 4, "temperature": 0}  # A sampled reply may end early.
FLAG = "--otlp-traces-endpoint"
AT_SHUTDOWN = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
OVER_HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    if not (program := os.environ.get("RENDER_SERVE_TEST_PHOENIX") or shutil.which("phoenix")):
        pytest.skip("phoenix is not on PATH, and RENDER_SERVE_TEST_PHOENIX is not set")
    settings = {
        "WORKING_DIR": tmp_path_factory.mktemp("phoenix"),
        "HOST": "127.0.0.1",
        "GRPC_PORT": free_port(),
        "TELEMETRY_ENABLED": "false",
        "ALLOW_EXTERNAL_RESOURCES": "false",
        "DISABLE_AGENT_ASSISTANT": "true",
    }
    env = {f"PHOENIX_{name}": str(value) for name, value in settings.items()}
    server = Server("serve", command=[program], env=env)
    server.grpc = f"grpc://127.0.0.1:{settings['GRPC_PORT']}"
    yield server.wait("/healthz", timeout=600)
    server.stop()


def ask(url, path=CHAT, body=BODY):
    """Returns the ID of the request's trace."""
    headers = {"traceparent": f"00-{(trace := secrets.token_hex(16))}-{'1' * 16}-01"}
    httpx.post(url + path, json=body, headers=headers).raise_for_status()
    return trace


def tree(phoenix, trace, count):
    """The spans by their paths from the root, once there are so many."""

    def fetch():
        reply = httpx.get(f"{phoenix.url}/v1/projects/default/spans", params={"limit": 1000})
        found = [s for s in reply.json()["data"] if s["context"]["trace_id"] == trace]
        return len(found) >= count and {span["context"]["span_id"]: span for span in found}

    def path(span):
        return (*path(spans[span["parent_id"]]), span["name"]) if span["parent_id"] in spans else ()

    spans = wait_until(fetch)
    return {" > ".join(path(span)): span for span in spans.values()}


def line_of(server, trace):
    def lines():
        return [json.loads(line) for line in server.log().splitlines() if trace in line]

    return wait_until(lambda: [line for line in lines() if line["path"] in SIMPLE])[0]


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0


def test_a_workers_spans_lie_under_the_routers_try(phoenix, tmp_path):
    write_checkpoint(tmp_path, tokenizer=True)
    with Server("up", tmp_path, "--access-log", FLAG, phoenix.grpc, env=AT_SHUTDOWN) as up:
        trace = ask(up.wait("/ready").url)
        line = line_of(up, trace)
        stop(up)
        assert "tracing:" not in up.log()
    spans, worker = tree(phoenix, trace, 9), f"try > POST {GENERATE}"
    inner = [f"{worker} > {name}" for name in ("admit", "decode", "queue")]
    assert sorted(spans) == ["", "decode", "queue", "render", "try", worker, *inner]
    for root in (spans[""], spans[worker]):
        assert root["attributes"]["gen_ai.usage.output_tokens"] == line["output_tokens"] == 4
        assert root["attributes"]["gen_ai.usage.input_tokens"] == line["prompt_tokens"]
    assert spans["try"]["start_time"] < spans[worker]["start_time"] < spans["try"]["end_time"]


def test_each_process_of_a_render_service_exports_over_http(phoenix):
    flags = ("--api-server-count", 2, FLAG, f"{phoenix.url}/v1/traces")
    with Server(model_folder(SMOL), *flags, env=OVER_HTTP | AT_SHUTDOWN) as service:
        wait_until(lambda: service.log().count("is ready at") == 2)
        traces = [ask(service.url, f"{CHAT}/render") for _ in range(8)]
        stop(service)
    assert all(sorted(tree(phoenix, trace, 2)) == ["", "render"] for trace in traces)


@pytest.mark.parametrize("env", [{}, OVER_HTTP])
def test_a_collector_that_never_answers_does_not_hold_the_exit(env):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = (FLAG, f"http://127.0.0.1:{silent.getsockname()[1]}{'/v1/traces' if env else ''}")
        env = env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000"}
        with Server(model_folder(SMOL), *flags, env=env) as service:
            ask(service.url, f"{CHAT}/render")
            stop(service)
            assert "did not take the last spans" in service.log()


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_tls_collector_gets_spans_or_the_log_says_why_not(tmp_path, is_trusted):
    certificate, key = self_signed(tmp_path)
    env = {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificate)} if is_trusted else {}
    with (
        collecting(tls=(key.read_bytes(), certificate.read_bytes())) as collector,
        Server(model_folder(SMOL), FLAG, f"https://{collector.address}", env=env) as service,
    ):
        ask(service.url, f"{CHAT}/render")
        wait_until(lambda: collector.spans or "tracing:" in service.log())
        stop(service)
        said = [json.loads(line)["message"] for line in service.log().splitlines()]
    assert bool(collector.spans) == is_trusted
    assert any("CERTIFICATE_VERIFY_FAILED" in message for message in said) != is_trusted


def test_vllm_takes_the_same_endpoint_and_its_replies_can_be_read(phoenix, tmp_path):
    folder, flags = model_folder(SMOL, weights=True), (FLAG, phoenix.grpc)
    with vllm_serve(
        folder, "--max-model-len", 512, "--enable-prompt-tokens-details", *flags
    ) as url:
        route = ("router", folder, "--served-model-name", "m", "--worker", url, "--access-log")
        with Server(*route, *flags) as router:
            trace = ask(router.wait("/ready").url)
            assert line_of(router, trace)["mode"] == "tokens"
            assert "try > llm_request" in tree(phoenix, trace, 6)

        (template := tmp_path / "other.jinja").write_text("{{ messages[-1].content }}:")
        with Server(*route, *flags, "--chat-template", template) as router:
            router.wait("/ready")
            usage = httpx.post(url + CHAT, json=BODY).json()["usage"]
            bodies = {
                CHAT: BODY,
                "/v1/messages": BODY,
                "/v1/responses": {"input": STORY, "max_output_tokens": 4, "temperature": 0},
            }
            for path, body in bodies.items():
                for stream in (False, True):
                    more = {"model": "m", "stream": stream}
                    if stream and path == CHAT:
                        more["stream_options"] = {"include_usage": True}
                    line = line_of(router, trace := ask(router.url, path, body | more))
                    facts = [line.get(name) for name in ("mode", "prompt_tokens", "output_tokens")]
                    assert facts == ["text", usage["prompt_tokens"], 4], line
                    assert (line["finish"], "ttft_ms" in line) == ("length", stream), line
            assert "try > llm_request" in tree(phoenix, trace, 6)
