"""Adapters in the worker, and through the router."""

import functools
import json
import shutil
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from render_serve.cli import bench, up, worker
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.errors import SetupError
from tests.support.adapters import write_adapter
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.engines import generate, request, tiny_engine
from tests.support.processes import Server, wait_until

CHAT = "/v1/chat/completions"


@functools.cache
def adapted_model():
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    return random_model(tiny_config("llama"), kernels, adapters={"acme": 4})


async def test_an_adapters_blocks_are_named_and_truncated_apart_from_the_bases(start):
    served, ids = await start(tiny_engine(model=adapted_model())), np.arange(9, dtype=np.uint32)

    async def cached():
        return {x["lora_name"]: x["extra_keys"] for x in (await served.snapshot())["events"]}

    for adapter in (None, "acme"):
        await generate(served, request(ids, adapter=adapter, cache_salt="s", max_tokens=1))
    assert await cached() == {None: [["s"], None], "acme": [["acme", "s"], ["acme"]]}
    await served.truncate_cache(ids, 4, "s", "acme")
    assert await cached() == {None: [["s"], None], "acme": [["acme", "s"]]}
    await served.truncate_cache(ids, 0, "s", "tiny")
    assert await cached() == {"acme": [["acme", "s"]]}


@pytest.mark.parametrize("command", [worker.command, up.command, bench.time_engine])
@pytest.mark.parametrize(
    ("words", "variable"),
    [
        ("m --lora-modules a=x --lora-modules b=y=z", None),
        ("m --lora-modules a=x b=y=z --threads 1", None),
        ("--lora-modules=a=x b=y=z m", None),
        ("m", "a=x b=y=z"),
    ],
)
def test_several_adapters_can_be_named_in_each_way(command, words, variable, monkeypatch):
    if variable:
        monkeypatch.setenv("RENDER_SERVE_LORA_MODULES", variable)
    values = command.make_context("", words.split()).params
    assert (values["model"], values["lora_modules"]) == ("m", (("a", "x"), ("b", "y=z")))


@pytest.mark.parametrize("command", [worker.command, up.command])
@pytest.mark.parametrize("words", ["a", "m --served-model-name b --served-model-name a"])
def test_an_adapter_cannot_have_the_models_name(command, words):
    with pytest.raises(SetupError, match="'a' is the model's own name"):
        CliRunner().invoke(command, f"{words} --lora-modules a=x", catch_exceptions=False)


@pytest.mark.parametrize("command", [None, up.command, bench.time_engine])
def test_a_bad_adapter_is_refused_before_the_weights_are_downloaded(command, tmp_path, monkeypatch):
    def fetch(model, revision, patterns):
        assert not any("safetensors" in pattern for pattern in patterns)
        return tmp_path

    (tmp_path / "config.json").write_text(json.dumps(tiny_config()))
    monkeypatch.setattr("render_serve.render.loading.hub.fetch", fetch)
    monkeypatch.setattr(up, "configure_logging", lambda options: None)
    words = ["owner/model", "--lora-modules", f"a={tmp_path}"]
    words += ["--port", "0"] if command is up.command else []
    values = (command or worker.command).make_context("", words).params
    plan = worker.EnginePlan(
        model="owner/model", values=values, manifests=(), tokenizer_json=None, eos_token_ids=()
    )
    with pytest.raises(SetupError, match="has no adapter_config"):
        command.callback(**values) if command else worker.load_planned(plan)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=True)
    for seed, name in enumerate(("acme", "zed")):
        write_adapter(folder / name, folder, seed)
    shutil.copytree(folder / "acme", folder / "copy")
    return folder


def serving(role, folder, *flags, port=None, **adapters):
    named = [f"{name}={folder / path}" for name, path in adapters.items()]
    flags = (*flags, "--served-model-name", "base", *(["--lora-modules", *named] if named else []))
    return Server(role, folder, *flags, port=port)


def ask(server, model, text="one two three " * 30, **more):
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 4}
    body |= {"model": model, "logprobs": True} | more
    return httpx.post(server.url + CHAT, json=body, timeout=60)


def said(reply):
    """The first token's logprob tells weights apart even where the tokens are the same."""
    assert reply.status_code == 200, reply.text
    return pytest.approx(reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"], abs=1e-4)


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def rows(router):
    return {row["url"]: row for row in httpx.get(f"{router.url}/workers").json()["workers"]}


def all_up(router):
    wait_until(lambda: all(row["state"] == "up" for row in rows(router).values()))


@pytest.fixture(scope="module")
def fleet(folder):
    with ExitStack() as stack:
        tuned = serving("worker", folder, "--dtype=float32", acme="acme", zed="zed")
        plain = serving("worker", folder, "--dtype=float32")
        for server in (tuned, plain):
            stack.callback(server.stop)
        yield tuned.wait(), plain.wait()


@pytest.mark.slow
def test_a_worker_serves_its_adapters_on_every_route(fleet, folder):
    tuned, plain = fleet
    cards = httpx.get(f"{tuned.url}/v1/models").json()["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
        ("base", str(folder), None),
        ("acme", str(folder / "acme"), "base"),
        ("zed", str(folder / "zed"), "base"),
    ]
    chat, scores = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}, {}
    for name in ("base", "acme", "zed"):
        scores[name] = said(ask(tuned, name, "Hi"))
        with httpx.Client(base_url=tuned.url) as client:
            rendered = client.post(f"{CHAT}/render", json=chat | {"model": name}).json()
            for path, body in {
                "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
                "/v1/messages": chat,
                "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
            }.items():
                assert client.post(path, json=body | {"model": name}).json()["model"] == name
            assert client.post("/tokenize", json=chat | {"model": name}).is_success
            rendered["sampling_params"] |= {"temperature": 0, "logprobs": 0}
            assert said(client.post("/inference/v1/generate", json=rendered)) == scores[name]
    assert scores["base"] != scores["acme"].expected != scores["zed"] != scores["base"].expected
    assert said(ask(plain, "base", "Hi")).expected == scores["base"]
    assert said(ask(tuned, "base", "Hi", lora_path="zed")).expected == scores["zed"]
    assert (ask(plain, "acme").status_code, ask(tuned, "other").status_code) == (404, 404)
    freeing = {"token_ids_b64": "", "keep": 0, "adapter": "acme"}
    codes = [httpx.post(f"{x.url}/kv_cache/truncate", json=freeing).status_code for x in fleet]
    assert codes == [200, 404]


@pytest.mark.slow
def test_the_router_finds_adapters_and_predicts_and_frees_their_blocks(fleet, folder):
    tuned = fleet[0]
    expected = {name: said(ask(tuned, name)) for name in ("acme", "zed")}
    salted = functools.partial(ask, cache_salt="tenant")
    salted(tuned, "zed")  # The router learns of these blocks from the snapshot.
    with serving("router", folder, *(f"--worker={x.url}" for x in fleet)) as router:
        all_up(router)
        assert [rows(router)[x.url]["adapters"] for x in fleet] == [["acme", "zed"], []]

        def blocks():
            return rows(router)[tuned.url]["cache"]["blocks"]

        wait_until(lambda: rows(router)[tuned.url]["cache"]["source"] == "events" and blocks())
        replies = [salted(router, name) for name in ("zed", "acme", "acme")]
        whole = (replies[0].json()["usage"]["prompt_tokens"] - 1) // 16 * 16
        assert [cached_tokens(reply) for reply in replies] == [whole, 0, whole]
        for reply in replies:
            assert said(reply).expected == expected[reply.json()["model"]]
            assert reply.headers["x-render-worker"] == tuned.url
            assert reply.headers["x-render-mode"] == "tokens"
        cache = rows(router)[tuned.url]["cache"]
        assert cache["hit_rate"] == cache["predicted_hit_rate"] > 0.5
        assert cached_tokens(salted(router, "base")) == 0

        messages = [{"role": "user", "content": "one two three " * 30}]
        body = {"model": "acme", "messages": messages, "cache_salt": "tenant"}
        assert httpx.post(f"{router.url}/_resource_governor/truncate", json=body).is_success
        assert [cached_tokens(salted(router, name)) for name in ("acme", "zed")] == [0, whole]


@pytest.mark.slow
def test_the_base_never_answers_for_an_adapter_that_a_restart_took_away(fleet, folder):
    """The router asks nothing for a long time, so it still believes in the adapter."""
    other = serving("worker", folder, acme="acme")
    with ExitStack() as stack:
        stack.enter_context(other)
        flags = (f"--worker={other.url}", "--health-interval=1000")
        routers = [
            serving("router", folder, *flags),
            serving("router", folder, *flags, "--chat-template={{ messages[0].content }}"),
        ]
        for router in routers:
            stack.callback(router.stop)
        modes = [ask(x.wait("/ready"), None, lora_path="acme") for x in routers]
        assert [x.headers["x-render-mode"] for x in modes] == ["tokens", "text"]
        assert [x.json()["model"] for x in modes] == ["acme", "acme"]
        other.stop()
        stack.enter_context(serving("worker", folder, port=other.port))
        for router in routers:
            assert ask(router, "acme").status_code in (404, 503)


@pytest.mark.slow
def test_a_router_that_knows_the_model_by_an_adapters_name_gets_that_adapter(fleet, folder):
    tuned, flags = fleet[0], ("--served-model-name=acme", f"--worker={fleet[0].url}")
    for more in ((), ("--chat-template={{ messages[0].content }}",)):
        with Server("router", folder, *flags, *more).wait("/ready") as router:
            assert said(ask(router, None)).expected == said(ask(tuned, "acme"))


@pytest.mark.slow
def test_up_passes_on_adapters_and_quantization_and_adapters_are_known_by_content(fleet, folder):
    def engine(url):
        return httpx.get(f"{url}/server_info").json()["engine"]

    with serving("up", folder, "--quantization=fp8", acme="copy", zed="acme") as router:
        wait_until(lambda: "Ready at" in router.log())
        assert json.loads(ask(router, "zed").text)["model"] == "zed"
        (url,) = rows(router)
        assert engine(url)["weights"].endswith("-fp8")
        ours, theirs = engine(url)["adapters"], engine(fleet[0].url)["adapters"]
        assert ours["acme"] == theirs["acme"] == ours["zed"] != theirs["zed"]
        with serving("router", folder, f"--worker={url}", f"--worker={fleet[0].url}") as both:
            all_up(both)
            assert [x["weights"]["odd_adapters"] for x in rows(both).values()] == [["zed"]] * 2
