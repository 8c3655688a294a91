"""What becomes of each of a worker's processes when the other dies, or both get a signal."""

import json
import os
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server, children_of, is_running, run, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "a", "max_tokens": 190_000, "ignore_eos": True}
LETTERS = {"prompt": "a", "structured_outputs": {"regex": "[a-z]{9000}"}, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    return write_checkpoint(path, tokenizer=True, max_position_embeddings=200_000)


def engine_of(pid):
    (engine,) = wait_until(psutil.Process(pid).children)
    return engine


@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "memory: lower --kv-cache-memory-bytes"), (signal.SIGSEGV, "signal 11")],
)
def test_the_engines_death_is_named_to_open_requests_and_by_health(folder, number, words):
    with Server("worker", folder) as server, httpx.Client(base_url=server.url) as client:
        engine = engine_of(server.process.pid)
        with client.stream("POST", "/v1/completions", json=LETTERS | ENDLESS) as reply:
            next(lines := reply.iter_lines())
            family = engine.children(recursive=True)
            engine.rlimit(psutil.RLIMIT_CORE, (0, 0))
            engine.send_signal(number)
            (error,) = [json.loads(x[6:])["error"] for x in lines if x.startswith('data: {"error')]
        assert (error["code"], words in error["message"]) == (503, True)
        for reply in (client.get("/health"), client.post("/v1/completions", json=ENDLESS)):
            assert (reply.status_code, words in reply.text) == (503, True)
        assert client.get("/load").json()["running"] == 0
        assert len(family) == 2
        wait_until(lambda: not any(is_running(process.pid) for process in family))
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert any(words in json.loads(line)["message"] for line in server.log().splitlines())


def test_an_engine_that_hangs_fails_health_until_it_goes_on(folder):
    with (
        Server("worker", folder, "--step-timeout", 1) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        (engine := engine_of(server.process.pid)).suspend()
        wait_until(lambda: "--step-timeout" in client.get("/health").text)
        assert client.post("/v1/completions", json=ENDLESS).status_code == 503
        assert client.get("/load").status_code == 200
        engine.resume()
        wait_until(lambda: client.get("/health").status_code == 200)


def test_everything_ends_with_a_worker_that_is_killed(folder):
    with Server("worker", folder) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=LETTERS | ENDLESS) as reply:
            next(lines := reply.iter_lines())
            family = psutil.Process(server.process.pid).children(recursive=True)
            family[0].suspend()  # As in a step that hangs.
            server.process.kill()
            lines.close()
        assert len(family) == 3
        wait_until(lambda: not any(is_running(process.pid) for process in family))


@pytest.mark.parametrize("victim", ["http", "engine", "group"])
def test_a_death_during_loading_leaves_nothing(folder, victim):
    server = Server("worker", folder)
    try:
        engine = engine_of(server.process.pid)
        wait_until(lambda: "libtorch" in Path(f"/proc/{engine.pid}/maps").read_text())
        engine.suspend()
        if victim == "group":
            # Python gives another status if Ctrl-C meets an import that runs `exec`.
            http = psutil.Process(server.process.pid)
            wait_until(lambda: "tool-call parser" in server.log())
            wait_until(lambda: http.cpu_percent(0.2) == 0 and http.status() == "sleeping")
            os.killpg(server.process.pid, signal.SIGINT)
        else:
            (engine if victim == "engine" else server.process).kill()
        assert server.process.wait(100) == {"http": -9, "engine": 2, "group": 1}[victim]
        wait_until(lambda: not is_running(engine.pid))
        assert "Traceback" not in server.log()
        assert ("--quantization fp8" in server.log()) == (victim == "engine")
    finally:
        server.stop()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_drains(folder, number):
    body = LETTERS | {"max_tokens": 300}
    with Server("worker", folder) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as reply:
            next(lines := reply.iter_lines())
            family = psutil.Process(server.process.pid).children(recursive=True)
            os.killpg(server.process.pid, number)
            events = [line for line in lines if line]
        assert '"finish_reason":"length"' in events[-2]
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(is_running(process.pid) for process in family))
        lines = [json.loads(line) for line in server.log().splitlines()]
        assert any(line["message"].startswith("The KV cache holds") for line in lines)
        assert "error" not in {line["level"] for line in lines}


def test_an_error_in_loading_is_one_line(folder):
    result = run("worker", folder, "--port", 0, "--lora-modules", f"a={folder}")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("render-serve: --lora-modules a: ")
    assert "Traceback" not in result.stderr


def test_up_restarts_a_worker_whose_engine_has_died(folder):
    with Server("up", folder) as up:
        wait_until(lambda: "Ready at" in up.log())
        worker = children_of(up.process.pid)[-1]
        assert "libtorch" not in Path(f"/proc/{worker}/maps").read_text()
        engine_of(worker).kill()
        wait_until(lambda: "--max-num-seqs; restarting it" in up.log())
        ask = {"prompt": "a", "max_tokens": 1}
        wait_until(lambda: httpx.post(f"{up.url}/v1/completions", json=ask, timeout=60).is_success)
