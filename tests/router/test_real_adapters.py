"""LoRA adapters through the router's own process, on the real vLLM and the real SGLang."""

import contextlib
import json
import os
import secrets

import httpx
import pytest

from tests.support.adapters import write_adapter
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.dialects import CHAT, COMPLETIONS
from tests.support.processes import Server, free_port, wait_until
from tests.support.stock_servers import vllm_program, vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ADMIN_KEY = "admin"  # SGLang loads adapters only for its holder.
GREEDY = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}


class Vllm:
    load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    environment = ()
    flags = ("--enable-scale-out",)

    @contextlib.contextmanager
    def serve(self, folder, adapter):
        events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
        events["replay_endpoint"] = "tcp://*:0"
        flags = [
            *("--worker-cls", "lora_worker.Worker", "--enable-lora", *self.flags),
            *("--lora-modules", f"acme={adapter}", "--enable-prompt-tokens-details"),
            *("--kv-events-config", json.dumps(events)),
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
            patch.setenv("VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES", str(adapter.parent))
            for name, value in self.environment:
                patch.setenv(name, value)
            with vllm_serve(folder, *flags) as self.url:
                yield self

    def directly(self, ids, adapter):
        body = {"model": adapter or "m", "prompt": ids, "cache_salt": "direct", **GREEDY}
        return self.post(COMPLETIONS, body).json()["choices"][0]["token_ids"]

    def post(self, path, body):
        key = {"authorization": f"Bearer {ADMIN_KEY}"}
        return httpx.post(self.url + path, json=body, headers=key, timeout=300).raise_for_status()


class VllmWithoutScaleOut(Vllm):
    flags = ()


class VllmRust(Vllm):
    flags = ()

    @property
    def environment(self):
        yield "VLLM_USE_RUST_FRONTEND", "1"
        yield "VLLM_RUST_FRONTEND_PATH", vllm_program("vllm-rs")


class Sglang(Vllm):
    load, unload = "/load_lora_adapter", "/unload_lora_adapter"

    @contextlib.contextmanager
    def serve(self, folder, adapter):
        if not (python := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
            pytest.skip("RENDER_SERVE_TEST_SGLANG is not set")
        events = {"publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{free_port()}", "bind": True}
        events["replay_endpoint"] = f"tcp://127.0.0.1:{free_port()}"
        server = Server(
            *("--model-path", folder, "--served-model-name", "m", "--max-total-tokens", 4000),
            *("--kv-events-config", json.dumps(events), "--lora-backend", "torch_native"),
            *("--enable-lora", "--lora-paths", f"acme={adapter}", "--admin-api-key", ADMIN_KEY),
            command=[python, ROOT / "tests/support/sglang_on_cpu/launch.py"],
        )
        try:
            self.url = server.wait("/ready", timeout=600).url
            yield self
        finally:
            server.stop()

    def directly(self, ids, adapter):
        body = {"input_ids": ids, "lora_path": adapter, "cache_salt": "direct"}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": GREEDY["max_tokens"]}
        return self.post("/generate", body).json()["output_ids"]


@pytest.fixture(scope="module")
def folder():
    return model_folder(SMOL, weights=True)


@pytest.fixture(scope="module", params=[Vllm, VllmWithoutScaleOut, VllmRust, Sglang])
def engine(request, folder, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapters") / "acme", folder, seed=0)
    with request.param().serve(folder, adapter) as engine:
        engine.adapters = adapter.parent
        yield engine


@contextlib.contextmanager
def routed(folder, worker, *flags):
    with (
        Server("router", folder, "--worker", worker, *flags) as router,
        httpx.Client(base_url=router.url, timeout=300) as client,
    ):
        router.wait("/ready", timeout=300)
        yield client


@pytest.fixture(scope="module")
def router(engine, folder):
    with routed(folder, engine.url, "--served-model-name=m") as client:
        yield client


def fresh_chat():
    return {"messages": [{"role": "user", "content": f"Repeat this: {secrets.token_hex(60)}"}]}


def ask(router, model, chat, mode="tokens"):
    reply = router.post(CHAT, json={"model": model, **chat, **GREEDY})
    assert (reply.status_code, reply.headers.get("x-render-mode")) == (200, mode), reply.text
    return reply.json()


def cached(reply):
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def predicted(router):
    (line,) = [
        line
        for line in router.get("/metrics").text.splitlines()
        if line.startswith('render_serve_router_kv_tokens_total{kind="predicted"}')
    ]
    return float(line.split()[1])


def listed(router):
    return {card["id"]: card.get("parent") for card in router.get("/v1/models").json()["data"]}


def test_an_adapter_misses_the_cache_of_its_base_and_then_hits_its_own(router, smol):
    chat = fresh_chat()
    length, hits, foreseen = len(smol.render(chat).ids), [], []
    ask(router, "m", chat)
    for model in ("m", "acme", "acme"):
        before = predicted(router)
        hits.append(cached(ask(router, model, chat)))
        foreseen.append(predicted(router) - before)
    assert hits[1] == foreseen[1] == 0
    assert min(hits[0], hits[2], foreseen[0], foreseen[2]) >= length - 16


def test_each_name_reaches_its_own_weights(router, engine, smol):
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    ids = smol.render(chat).token_ids
    base, tuned = (ask(router, model, chat) for model in ("m", "acme"))
    assert (base["model"], tuned["model"]) == ("m", "acme")
    outputs = [reply["choices"][0]["token_ids"] for reply in (base, tuned)]
    assert outputs == [engine.directly(ids, None), engine.directly(ids, "acme")]
    assert outputs[0] != outputs[1]
    assert listed(router) == {"m": None, "acme": "m"}


def test_an_adapter_works_once_it_is_loaded_and_is_unknown_once_it_is_gone(
    router, engine, folder, smol
):
    chat = fresh_chat()
    assert router.post(CHAT, json={"model": "late", **chat}).status_code == 404
    adapter = write_adapter(engine.adapters / "late", folder, seed=1)
    engine.post(engine.load, {"lora_name": "late", "lora_path": str(adapter)})
    output = ask(router, "late", chat)["choices"][0]["token_ids"]
    assert output == engine.directly(smol.render(chat).token_ids, "late")
    engine.post(engine.unload, {"lora_name": "late"})
    if isinstance(engine, Sglang):  # A request would have it load the adapter again.
        wait_until(lambda: "late" not in listed(router))
    assert router.post(CHAT, json={"model": "late", **chat}).status_code == 404
    assert "late" not in listed(router)
    ask(router, "m", chat)


def test_text_reaches_the_adapter_too(engine, folder, smol):
    body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 6}
    ids = smol.render_request(COMPLETIONS, body)[0].token_ids
    expected = smol.tokenizer.decode(engine.directly(ids, "acme"), skip_special_tokens=True)
    with routed(folder, engine.url + ",digest=other", "--served-model-name=m") as router:
        reply = router.post(COMPLETIONS, json={"model": "acme", **body})
    assert reply.headers["x-render-mode"] == "text"
    assert reply.json()["choices"][0]["text"] == expected


def test_a_router_may_serve_an_adapter_as_its_model(engine, folder, smol):
    chat = fresh_chat()
    with routed(folder, engine.url, "--served-model-name=acme") as router:
        output = ask(router, "acme", chat)["choices"][0]["token_ids"]
        assert listed(router) == {"acme": None}
    assert output == engine.directly(smol.render(chat).token_ids, "acme")
