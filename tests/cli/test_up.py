import json
import os
import re
import signal
import subprocess

import httpx
import pytest

from render_serve.cli.supervisor import Child
from render_serve.cli.up import worker_share
from render_serve.engine_worker.engine_options import EngineOptions
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server, children_of, is_running, run, wait_until

KEY = {"x-api-key": "sesame"}


@pytest.mark.parametrize(
    ("options", "gpus", "devices", "memory"),
    [
        ({}, 0, [None] * 3, [None] * 3),
        ({"device": "cpu"}, 2, [None] * 3, [None] * 3),
        ({}, 2, ["cuda:0", "cuda:1", "cuda:0"], [0.45, 0.9, 0.45]),
        ({"device": "cuda:1"}, 2, [None] * 3, [0.3] * 3),
    ],
)
def test_workers_share_the_machine(options, gpus, devices, memory):
    shares = [worker_share(EngineOptions(**options), i, 3, 7, gpus) for i in range(3)]
    assert [share["threads"] for share in shares] == [2] * 3
    assert [share.get("device") for share in shares] == devices
    assert [share.get("gpu_memory_utilization") for share in shares] == memory


def test_up_serves_restarts_and_drains(tmp_path):
    write_checkpoint(tmp_path, tokenizer=True)
    env = {"RENDER_SERVE_API_KEY": "sesame", "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    with Server("up", tmp_path, "--workers", 2, env=env) as up:
        curl = wait_until(lambda: re.search(r"^  (curl .*)$", up.log(), re.MULTILINE))[1]
        pasted = subprocess.run(curl, shell=True, capture_output=True, env=os.environ | env)
        assert json.loads(pasted.stdout)["usage"]["completion_tokens"] > 0
        assert "vllm:" not in httpx.get(up.url + "/metrics", headers=KEY).text

        def workers():
            return httpx.get(up.url + "/workers", headers=KEY).json()["workers"]

        assert httpx.get(workers()[0]["url"] + "/server_info", headers=KEY).status_code == 401

        os.kill(children_of(up.process.pid)[-1], signal.SIGKILL)
        wait_until(lambda: up.log().count('"worker for') == 3)
        wait_until(lambda: [worker["state"] for worker in workers()] == ["up", "up"])

        children = children_of(up.process.pid)
        body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
        url = up.url + "/v1/completions"
        with httpx.stream("POST", url, json=body, headers=KEY, timeout=60) as stream:
            os.killpg(up.process.pid, signal.SIGINT)  # As a terminal does for Ctrl-C.
            events = [line for line in stream.iter_lines() if line]
        assert '"finish_reason":"length"' in events[-2]
        assert up.process.wait(100) == 0
        assert len(children) == 3
        assert not any(map(is_running, children))


def test_ctrl_c_leaves_a_child_that_is_still_importing_to_its_supervisor():
    child = Child("idle", os.getpid)
    child.start()
    os.kill(child.process.pid, signal.SIGINT)
    child.process.join()
    assert child.cause_of_death() == "idle exited with status 0"


def test_a_child_that_cannot_start_stops_everything(tmp_path):
    write_checkpoint(tmp_path, tokenizer=True)
    result = run("up", tmp_path, "--port", 0, "--kv-cache-memory-bytes", 1)
    assert result.returncode == 2
    assert "--kv-cache-memory-bytes" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
