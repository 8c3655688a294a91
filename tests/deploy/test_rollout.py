"""The template rollout of docs/deployment.md, with real processes."""

import contextlib

import httpx
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server, run
from tests.support.toy_model import STRICT

pytestmark = pytest.mark.slow


def test_one_worker_serves_the_old_and_the_new_router_as_token_ids(tmp_path):
    model, template = write_checkpoint(tmp_path / "model", tokenizer=True), tmp_path / "new.jinja"
    template.write_text(STRICT)
    old, new, changed = tmp_path / "old.json", tmp_path / "new.json", ("--chat-template", template)
    old.write_text(run("fingerprint", model, "--json").stdout)
    new.write_text(run("fingerprint", model, *changed, "--json").stdout)
    assert run("diff", old, new).returncode == 1

    accepts = ("--skip-tokenizer-init", "--fingerprint", old, "--fingerprint", new)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    lengths = set()
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Server("worker", model, *accepts))
        for manifest, flags in ((old, ()), (new, changed)):
            router = stack.enter_context(Server("router", model, "--worker", worker.url, *flags))
            router.wait("/ready")
            reply = httpx.post(router.url + "/v1/chat/completions", json=body, timeout=120)
            assert (reply.status_code, reply.headers["x-render-mode"]) == (200, "tokens")
            assert run("diff", manifest, router.url).returncode == 0
            lengths.add(reply.json()["usage"]["prompt_tokens"])
    assert len(lengths) == 2
