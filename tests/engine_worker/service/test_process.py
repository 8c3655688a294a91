"""`render-serve worker` as a real process."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import httpx
import msgspec
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from render_serve.cli import worker as cli
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.gate import read_manifests
from render_serve.protocol.errors import SetupError
from tests.support.checkpoints import write_checkpoint
from tests.support.data import SMOL, model_folder
from tests.support.processes import Server, wait_until

GENERATE = "/inference/v1/generate"


def export(manifest, path):
    path.write_text(json.dumps(manifest.to_json()))
    return str(path)


@pytest.fixture(scope="module")
def manifests(smol):
    """Before and after a template rollout."""
    old = smol.fingerprint
    return old, replace(old, parts={**old.parts, "templates": {"default": "another"}})


@pytest.fixture(scope="module")
def client(tmp_path_factory, manifests):
    """A worker on token IDs alone, whose folder has no tokenizer."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=200_000)
    flags = ["--skip-tokenizer-init", "--require-fingerprint", "--threads", "1"]
    for index, manifest in enumerate(manifests):
        flags += ["--fingerprint", export(manifest, folder / f"{index}.json")]
    with Server("worker", folder, *flags) as server:
        with httpx.Client(base_url=server.url, timeout=60) as client:
            yield client
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log()
        assert "Traceback" not in server.log()


def body(digest, tokens=range(10, 60), **sampling):
    params = {"max_tokens": 2, "ignore_eos": True} | sampling
    return {"token_ids": list(tokens), "fingerprint": digest, "sampling_params": params}


def test_it_takes_the_ids_of_each_manifest_and_no_others(client, manifests):
    digests = [manifest.digest for manifest in manifests]
    info = client.get("/server_info").json()["engine"]
    assert (info["accepted_digests"], info["accepts_text"]) == (digests, False)
    assert "structured_outputs" not in info["capabilities"]
    replies = [client.post(GENERATE, json=body(digest)) for digest in (*digests, "other", None)]
    assert [reply.status_code for reply in replies] == [200, 200, 409, 409]
    assert replies[1].json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
    assert client.post(GENERATE, json=body(digests[0], [256])).status_code == 400
    assert "vllm:kv_cache_usage_perc{" in client.get("/metrics").text


def test_the_model_card_shows_the_engines_context(client):
    assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 200_000


def test_truncate_shows_in_the_snapshot(client, manifests):
    def cached():
        events = msgspec.msgpack.decode(client.get("/kv_cache/snapshot").content)["events"]
        return [event["token_ids"] for event in events if event["token_ids"][0] >= 100]

    client.post(GENERATE, json=body(manifests[0].digest, range(100, 150)))
    assert cached() == [list(range(100, 148))]
    packed = base64.b64encode(np.arange(100, 150, dtype="<u4")).decode()
    reply = client.post("/kv_cache/truncate", json={"token_ids_b64": packed, "keep": 20})
    assert reply.status_code == 200
    assert cached() == [list(range(100, 116))]


def test_openapi_shows_a_truncate_body_that_works(client):
    route = client.get("/openapi.json").json()["paths"]["/kv_cache/truncate"]["post"]
    fields = route["requestBody"]["content"]["application/json"]["schema"]["properties"]
    example = {"token_ids_b64": fields["token_ids_b64"]["examples"][0], "keep": 0}
    assert client.post("/kv_cache/truncate", json=example).status_code == 200


@pytest.mark.parametrize(
    "fault",
    [
        {"keep": -1},
        {"keep": "1"},
        {"cache_salt": 5},
        {"token_ids_b64": None},
        {"token_ids_b64": "é"},
        {"token_ids_b64": "AAA="},
    ],
    ids=ascii,
)
def test_a_bad_truncate_names_its_field(client, fault):
    reply = client.post("/kv_cache/truncate", json={"token_ids_b64": "", "keep": 0} | fault)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fault)


def test_a_client_that_leaves_aborts_its_sequence(client, manifests):
    endless = body(manifests[0].digest, max_tokens=190_000) | {"stream": True}
    with client.stream("POST", GENERATE, json=endless) as reply:
        lines = reply.iter_lines()
        next(lines)
        assert client.get("/load").json()["running"] == 1
    wait_until(lambda: client.get("/load").json()["kv_usage"] == 0)
    assert 'finished_reason="abort"' in client.get("/metrics").text


def test_manifests_that_cannot_be_served_are_refused(tmp_path, manifests):
    good = export(manifests[0], tmp_path / "good.json")
    foreign = replace(manifests[0], parts={"vocabulary": {"tokens": "other"}})
    for paths, skip, message in (
        ((), True, "needs --fingerprint"),
        ((good,), False, "needs --skip-tokenizer-init"),
        ((good, export(foreign, tmp_path / "foreign.json")), True, "different vocabularies"),
        ((export(replace(foreign, complete=False), tmp_path / "part.json"),), True, "incomplete"),
        ((str(tmp_path / "absent.json"),), True, "cannot read"),
    ):
        with pytest.raises(SetupError, match=message):
            read_manifests(WorkerOptions(fingerprint=paths, skip_tokenizer_init=skip))


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: name != "torch")
    with pytest.raises(SetupError, match=r"needs torch: .* pip install '\.\[engine\]'"):
        CliRunner().invoke(cli.command, ["model"], catch_exceptions=False)


@pytest.mark.slow
def test_real_weights_answer_in_json_within_the_memory_bound():
    folder, cache = model_folder(SMOL, weights=True), 64 << 20
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string"}},
        "required": ["capital"],
        "additionalProperties": False,
    }
    chat = {
        "messages": [{"role": "user", "content": "What is the capital of France? Reply in JSON."}],
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    with (
        Server("worker", folder, "--kv-cache-memory-bytes", cache) as server,
        httpx.Client(base_url=server.url, timeout=200) as client,
    ):
        reply = client.post("/v1/chat/completions", json=chat).json()
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"capital": "Paris"}
        # The cache holds 182 blocks, which is less than the model's 8192 tokens.
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 182 * 16
        scored = body(None, range(10, 2500), prompt_logprobs=5)
        assert len(client.post(GENERATE, json=scored).json()["prompt_logprobs"]) == 2490
        (engine,) = psutil.Process(server.process.pid).children()
        texts = [
            Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, engine.pid)
        ]
        peak = sum(int(text.partition("VmHWM:")[2].split()[0]) << 10 for text in texts)
    print(f"peak memory: {peak >> 20} MiB")
    assert peak < (folder / "model.safetensors").stat().st_size + cache + 10**9
