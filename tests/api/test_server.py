"""The render service as a real process."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import socket
import ssl
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.certificates import self_signed
from tests.support.data import GPT2, SMOL, model_folder
from tests.support.processes import Server, children_of, is_running, run, wait_until

PATH = "/v1/chat/completions/render"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
HEAD = f"POST {PATH} HTTP/1.1\r\nhost: x\r\n".encode()
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
LAST = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n"
LONG = b"a" * 70_000


@pytest.fixture(scope="module")
def server():
    flags = ["--client-timeout", "2", "--max-model-len", "none"]
    with Server(model_folder(SMOL), *flags, env={"RENDER_SERVE_MAX_BODY_SIZE": "8MiB"}) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


@contextlib.contextmanager
def frozen(*pids):
    """What is sent meanwhile waits in the kernel, and is then found all at once."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def ask_many(stack, server, request, count):
    clients = [stack.enter_context(connect(server)) for _ in range(count)]
    for client in clients:
        client.sendall(request)
    return clients


def statuses(server, data):
    """Of the replies to `data`, which the server finds in one read, up to the connection's end."""
    replies = b""
    with connect(server) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        with frozen(server.process.pid):
            client.sendall(data)
        with contextlib.suppress(ConnectionResetError):  # It closed with some of `data` unread.
            while more := client.recv(1 << 16):
                replies += more
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)]


def with_length(body):
    return HEAD + b"content-length: %d\r\n\r\n%s" % (len(body), body)


def in_chunks(body, size):
    chunks = (body[i : i + size] for i in range(0, len(body), size))
    return CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in chunks) + b"0\r\n\r\n"


def padded(size):
    return HEALTH[:-2] + b"x: " + b"a" * (size - len(HEALTH) - 5) + b"\r\n\r\n"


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


BODY = json.dumps(CHAT).encode()
FRAMINGS = {
    "headers at the limit": (padded(65_536) * 2, [200, 200, 200]),
    "headers a byte past it": (padded(65_537), [431]),
    "many headers": (HEALTH[:-2] + b"a: b\r\n" * 12_000 + b"\r\n", [431]),
    "a long URL": (b"GET /health?%s HTTP/1.1\r\n\r\n" % LONG, [431]),
    "empty lines": (b"\r\n" * 35_000, [431]),
    "pipelined": (with_length(BODY) + in_chunks(BODY, 9) + padded(65_537), [200, 200, 431]),
    "trailers": (in_chunks(BODY, 9)[:-2] + b"x: %s\r\n\r\n" % LONG, [431]),
    "an extension": (CHUNKED + b"2;x=%s\r\n{}\r\n0\r\n\r\n" % LONG, [431]),
    "a body is no header": (with_length(BODY + b"\r\n" * 40_000) + HEALTH, [200, 200, 200]),
    "nor is one in chunks": (in_chunks(BODY + b" " * 80_000, 80_000), [200, 200]),
    "tiny chunks": (in_chunks(BODY + b" " * 30_000, 1), [200, 200]),
    "a deep pipeline": (HEALTH * 300, [200] * 301),
}


@pytest.mark.parametrize("case", FRAMINGS)
def test_the_header_limit_is_exact_however_requests_are_framed(server, case):
    data, expected = FRAMINGS[case]
    assert statuses(server, data + LAST) == expected


def test_a_deep_pipeline_is_not_read_ahead(server):
    process = psutil.Process(server.process.pid)
    before, replies = process.memory_info().rss, b""
    with connect(server) as client:
        client.setblocking(False)
        unsent = memoryview(HEALTH * 200_000)
        while replies.count(b" 200 ") < 500:
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[client.send(unsent) :]
            with contextlib.suppress(BlockingIOError):
                replies += client.recv(1 << 16)
        assert process.memory_info().rss - before < 20 << 20


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_clients_wait_while_descriptors_run_out(server):
    pid, files = server.process.pid, resource.RLIMIT_NOFILE
    limits = resource.getrlimit(files)
    limits = resource.prlimit(pid, files, (psutil.Process(pid).num_fds() + 10, limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.prlimit, pid, files, limits)
        with frozen(pid):
            clients = ask_many(stack, server, HEALTH, 40)
        # Closing them as they are answered could keep pace with the server, so none would wait.
        while "new connections wait" not in server.log():
            time.sleep(0.01)
        for client in clients:
            assert client.recv(1 << 16).startswith(b"HTTP/1.1 200")
            client.close()
    assert server.log().count("new connections wait") == 1


def test_a_busy_loop_accepts_all_who_wait_and_not_one_a_turn():
    command = [sys.executable, "-m", "tests.support.hanging_server"]
    request = b"GET /turn HTTP/1.1\r\nconnection: close\r\n\r\n"
    with Server(command=command) as server, contextlib.ExitStack() as stack:
        httpx.get(server.url + "/turn").raise_for_status()
        with frozen(server.process.pid):
            clients = ask_many(stack, server, request, 100)
        turns = {read_all(client).rpartition(b"\r\n")[2] for client in clients}
        assert len(turns) <= 5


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
    cert, key = self_signed(tmp_path)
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

        with contextlib.ExitStack() as stack:
            with frozen(server.process.pid):
                _silent, *clients = ask_many(stack, server, b"", 6)
                server.process.terminate()
            for client in clients:
                secure = stack.enter_context(known.wrap_socket(client, server_hostname="127.0.0.1"))
                secure.sendall(HEALTH)
                assert secure.recv(1 << 16).startswith(b"HTTP/1.1 200")
            assert server.process.wait(20) == 0  # Well short of --client-timeout.
        assert "Traceback" not in server.log()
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
        for pid in (first, second):
            with frozen(pid):
                httpx.post(server.url + PATH, json=CHAT).raise_for_status()
        assert rendered_tokens(server) == 2 * len(smol.render(CHAT).token_ids)

        os.kill(first, signal.SIGKILL)
        wait_until(lambda: server.log().count("is ready") == 3)
        children = children_of(server.process.pid)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_refuses_new_clients_and_answers_all_who_had_connected(processes):
    body = json.dumps(CHAT).encode()
    flags = ["--api-server-count", processes, "--drain-timeout", 200, "--client-timeout", 200]
    with Server(model_folder(SMOL), *flags) as server, contextlib.ExitStack() as stack:
        wait_until(lambda: server.log().count("is ready") == processes)
        client, _silent, half_sent, kept_alive, idle = ask_many(stack, server, b"", 5)
        half_sent.sendall(HEALTH[:10])
        for used in (kept_alive, idle):
            used.sendall(HEALTH)
            reply = b""
            while not reply.endswith(b"}"):
                reply += used.recv(1 << 16)
        client.sendall(HEAD + f"content-length: {len(body)}\r\n\r\n".encode())
        wait_until(lambda: "in_flight 1.0" in httpx.get(server.url + "/metrics").text)
        with frozen(*children_of(server.process.pid) or [server.process.pid]):
            waiting = ask_many(stack, server, HEALTH, 60)
            kept_alive.sendall(HEALTH)
            server.process.terminate()

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        wait_until(refuses)
        client.sendall(body)
        half_sent.sendall(HEALTH[10:])
        for asked in (client, half_sent, kept_alive, *waiting):
            assert read_all(asked).startswith(b"HTTP/1.1 200")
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
