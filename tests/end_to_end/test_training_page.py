"""Runs the code of docs/training.md as it stands, on real weights."""

import re

import httpx
import pytest

from tests.support.data import ROOT, SMOL, model_folder
from tests.support.processes import Server, wait_until


@pytest.mark.slow
def test_the_page_takes_an_agent_to_tensors(tmp_path, monkeypatch):
    page = (ROOT / "docs/training.md").read_text()
    agent, load, check, own_loop = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    model_folder(SMOL, weights=True)
    monkeypatch.chdir(tmp_path)
    names = {}
    with Server("up", SMOL, "--record", tmp_path / "rollouts", "--dtype", "float32") as server:

        def record():
            return httpx.get(server.url + "/server_info").json()["router"]["record"]

        server.wait("/ready")
        exec(agent.replace("http://127.0.0.1:8000", server.url), names)
        names["client"].close()
        wait_until(lambda: record()["queued"] == 0)
    exec(load + check, names)
    assert [len(sample["turns"]) for sample in names["samples"]] == [2, 2]
    assert (names["ratio"] - 1).abs().max() < 0.01
    exec(own_loop, names)
    decode, pairs = (
        names["renderer"].tokenizer.decode,
        zip(names["ids"], names["mask"], strict=True),
    )
    sampled = decode([token for token, is_sampled in pairs if is_sampled], skip_special_tokens=True)
    assert sampled == "".join(message["content"] for message in names["messages"][1::2])
    assert decode(names["ids"]).count("<|im_end|>\n<|im_start|>user\n") == 2
