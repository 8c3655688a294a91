"""The render service as a real process."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.data import GPT2, SMOL, model_folder
from tests.support.processes import Server, children_of, is_running, run, wait_until

PATH = "/v1/chat/completions/render"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
HEAD = f"POST {PATH} HTTP/1.1\r\nhost: x\r\n".encode()


@pytest.fixture(scope="module")
def server():
    flags = ["--client-timeout", "2", "--max-model-len", "none"]
    with Server(model_folder(SMOL), *flags, env={"RENDER_SERVE_MAX_BODY_SIZE": "8MiB"}) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


def test_plain_curl_bodies_work(server, smol):
    form = {"content-type": "application/x-www-form-urlencoded"}
    for headers in ({}, form):
        body = json.dumps(CHAT).encode("utf-8-sig")
        reply = httpx.post(server.url + PATH, content=body, headers=headers)
        assert reply.json()["token_ids"] == smol.render(CHAT).token_ids


def test_the_body_limit_holds_with_and_without_a_length(server):
    with connect(server) as client:
        client.sendall(HEAD + b"content-length: 9000000\r\n\r\n")
        assert b" 413 " in client.recv(1 << 16)
    reply = httpx.post(server.url + PATH, content=(b" " * (1 << 20) for _ in range(9)), timeout=60)
    assert reply.status_code == 413
    assert "--max-body-size" in reply.text


def test_slow_clients_are_dropped(server):
    with connect(server) as silent, connect(server) as in_head, connect(server) as in_body:
        in_head.sendall(HEAD)
        in_body.sendall(HEAD + b"content-length: 10\r\n\r\n{")
        assert read_all(silent) == b""
        for client in (in_head, in_body):
            reply = read_all(client)
            assert reply.startswith(b"HTTP/1.1 408")
            assert b"--client-timeout" in reply
    wait_until(lambda: "in_flight 0.0" in httpx.get(server.url + "/metrics").text)


def test_a_client_that_stops_reading_is_dropped(server):
    body = json.dumps({"messages": [{"role": "user", "content": " table" * 50_000}]}).encode()
    request = HEAD + f"content-length: {len(body)}\r\n\r\n".encode() + body

    def send_without_reading(client):
        for _ in range(1000):
            client.sendall(request)

    with connect(server) as client, pytest.raises(ConnectionError):
        send_without_reading(client)
    assert httpx.post(server.url + PATH, json=CHAT).status_code == 200


def test_endless_headers_are_refused(server):
    with connect(server) as client:
        client.sendall(HEAD + b"x-long: " + b"a" * 66_000)
        assert client.recv(1 << 16).startswith(b"HTTP/1.1 431")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_torch_is_never_loaded(server):
    httpx.post(server.url + PATH, json=CHAT).raise_for_status()
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "tokenizers" in libraries
    assert "libtorch" not in libraries


def test_start_up_faults_are_one_line(server, tmp_path):
    smol = model_folder(SMOL)
    faults = {
        "already in use": [smol, "--port", server.port],
        "no chat template": [model_folder(GPT2), "--port", 0],
        "no-such-folder": [tmp_path / "no-such-folder", "--port", 0],
        "missing.pem": [smol, "--port", 0, "--ssl-certfile", "missing.pem"],
        "--chat-template": [model_folder(GPT2), "--port", 0, "--api-server-count", 2],
    }
    for cause, args in faults.items():
        result = run(*args)
        assert result.returncode == 2
        (line,) = result.stderr.splitlines()
        assert cause in line


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl")
def test_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names, "-keyout", key, "-out", cert], check=True)
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    server = Server(model_folder(SMOL), *flags)
    try:
        wait_until(lambda: "is ready" in server.log())
        url = f"https://127.0.0.1:{server.port}{PATH}"
        with pytest.raises(httpx.TransportError):
            httpx.post(url, json=CHAT, verify=ssl.create_default_context(cafile=cert))
        known = ssl.create_default_context(cafile=cert)
        known.load_cert_chain(cert, key)
        assert httpx.post(url, json=CHAT, verify=known).status_code == 200
    finally:
        server.stop()


def rendered_tokens(server):
    families = text_string_to_metric_families(httpx.get(server.url + "/metrics").text)
    return next(f.samples[0].value for f in families if f.name == "render_serve_rendered_tokens")


def test_several_processes_share_a_port_and_metrics(smol):
    with Server(model_folder(SMOL), "--api-server-count", 2) as server:
        wait_until(lambda: server.log().count("is ready") == 2)
        first, second = children_of(server.process.pid)
        # Freezing each in turn makes the other one answer.
        for frozen in (first, second):
            os.kill(frozen, signal.SIGSTOP)
            httpx.post(server.url + PATH, json=CHAT).raise_for_status()
            os.kill(frozen, signal.SIGCONT)
        assert rendered_tokens(server) == 2 * len(smol.render(CHAT).token_ids)

        os.kill(first, signal.SIGKILL)
        wait_until(lambda: server.log().count("is ready") == 3)
        children = children_of(server.process.pid)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_refuses_new_clients_and_lets_a_request_finish(processes):
    body = json.dumps(CHAT).encode()
    flags = ["--api-server-count", processes]
    with Server(model_folder(SMOL), *flags) as server, connect(server) as client:
        client.sendall(HEAD + f"content-length: {len(body)}\r\n\r\n".encode())
        wait_until(lambda: "in_flight 1.0" in httpx.get(server.url + "/metrics").text)
        server.process.terminate()

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        wait_until(refuses)
        client.sendall(body)
        assert read_all(client).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_the_drain_gets_503():
    with Server(model_folder(SMOL), "--drain-timeout", 1) as server, connect(server) as client:
        client.sendall(HEAD + b"content-length: 10\r\n\r\n")
        wait_until(lambda: "in_flight 1.0" in httpx.get(server.url + "/metrics").text)
        server.process.terminate()
        reply = read_all(client)
        assert reply.startswith(b"HTTP/1.1 503")
        assert b"--drain-timeout" in reply
        assert server.process.wait(60) == 0
        assert "CancelledError" not in server.log()
