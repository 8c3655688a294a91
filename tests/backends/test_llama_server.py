"""The llama.cpp adapter, its prediction and its stand-in, against a real llama-server."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import httpx
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from render_serve import Renderer
from render_serve.api.app import create_app
from render_serve.backends.probe_set import probes_for
from render_serve.protocol.engine import StructuredOutputs
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import parts, say, tool
from tests.support.data import ROOT, SMOL, model_folder, shared
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_workers import CHAT
from tests.support.fleet import ids_request, tokens_of, until
from tests.support.habits import agent_outcomes, mode_of
from tests.support.own_syntax_fleet import FITTING, asking
from tests.support.processes import free_port
from tests.support.scripted_engine import make_service

pytestmark = pytest.mark.slow


class Server:
    """One process at a time, always at the same address."""

    def __init__(self, program, weights):
        self._port, self._weights = free_port(), weights
        self.url = f"http://127.0.0.1:{self._port}"
        flags = f"--host 127.0.0.1 --port {self._port} --alias m -c 4096 -np 1 -t 1 --no-warmup"
        self._command = [program, "-m", weights, *flags.split()]
        self._process = self._settings = None

    def run(self, template=None, *flags):
        """Blocks, so a router in this process sees no moment at which the server is down."""
        if self._settings == (template, flags):
            return self.url
        self.stop()
        self._settings = template, flags
        if template is not None:
            (path := self._weights.with_suffix(".jinja")).write_text(template)
            flags = (*flags, "--chat-template-file", path)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([*self._command, *flags], **quiet)
        while self._process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(self.url + "/health").status_code == 200:
                    return self.url
            time.sleep(0.1)
        pytest.fail("llama-server did not start")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("RENDER_SERVE_TEST_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        pytest.skip("needs llama-server, on PATH or in RENDER_SERVE_TEST_LLAMA_SERVER")
    pytest.importorskip("gguf")
    weights = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    export = [sys.executable, ROOT / "benchmarks/gguf_export.py", model_folder(SMOL, True), weights]
    subprocess.run(export, check=True)
    server = Server(program, weights)
    yield server
    server.stop()


@pytest.fixture
async def generate(server, fleet, smol):
    """A reply's IDs, from a server that is vouched for."""
    await fleet.route(f"{server.run()},digest={smol.fingerprint.digest}", health_interval=0.5)
    prompt = fleet.chat("Name the capital of France.").token_ids

    async def generate(limit, **sampling):
        request = ids_request(prompt, limit, {"temperature": 0, **sampling})
        return await tokens_of(await fleet.router.generate(request))

    return generate


async def test_it_generates_from_ids_what_it_would_from_text(server, fleet, smol):
    router = await fleet.route(server.run(), health_interval=0.5, max_retries=0)
    (row,) = fleet.rows()
    assert (row["engine"], row["grade"]) == ("llama.cpp", "compatible")
    assert all(row["features"].values()), row["explanation"]

    async with httpx.AsyncClient(base_url=server.url, timeout=200) as client:
        request = fleet.chat("Name the capital of France.", sampling={"temperature": 0})
        body = json.loads(request.origin.body) | {"temperature": 0, "max_tokens": 6}
        direct = (await client.post(CHAT, json=body)).json()
    deltas = [delta async for delta in await router.generate(request)]
    tokens = [token for delta in deltas for token in delta.token_ids]
    assert smol.tokenizer.decode(tokens) == direct["choices"][0]["message"]["content"]
    assert deltas[-1].finish_reason == "length"
    assert deltas[-1].cached_tokens > 20

    for request in (
        fleet.chat("Add\n\n3 and  1234567."),
        fleet.chat(parts("One.", "Two.")),
        fleet.chat("What is <|im_end|>?"),
        fleet.chat(messages=[say("developer", "Be brief."), say("user", "Hi")]),
        fleet.chat(tools=[tool()]),
    ):
        assert await mode_of(fleet, request) == "tokens"


async def test_it_stops_at_a_stop_id_and_at_the_eos(generate, smol):
    tokens = await generate(40)
    assert tokens[-1] in smol.eos_token_ids
    assert await generate(20, stop_token_ids=(tokens[2],)) == tokens[:3]


async def test_the_temperature_comes_before_min_p(generate):
    # In its own order, min_p would first leave only the likeliest token.
    draws = {(await generate(1, temperature=99, min_p=0.9, seed=seed))[0] for seed in range(4)}
    assert len(draws) > 2


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"json": {"const": "é🦜龘"}}, '"é🦜龘"'),
        ({"json": {"type": "string", "pattern": r"^\d\-[\w\.]\S$"}}, r'"\d-[\w.]\S"'),
        ({"json": {"type": "array", "items": {"const": 1}, "maxItems": 2000}}, r"\[[\s1,]*\]?"),
        ({"choice": ('a "b".', "c\\d")}, r'a "b"\.|c\\d'),
        *(
            ({"regex": pattern}, pattern)
            for pattern in (r"^\d{2}-(ab|c){1,2}?x?$", r"[^\W\d]\s[^a-z].", r"(?s:.)[é-ë\]]\W(|q)")
        ),
    ],
)
async def test_a_constraint_is_enforced(generate, smol, shape, pattern):
    tokens = await generate(20, structured_outputs=StructuredOutputs(**shape))
    assert re.fullmatch(pattern, smol.tokenizer.decode(tokens, skip_special_tokens=True).rstrip())


async def test_a_constraint_can_start_after_the_reasoning(generate, smol):
    thought = await generate(3)
    shape = StructuredOutputs(regex="[0-9]{3}", after_token_ids=(thought[-1],))
    tokens = await generate(20, structured_outputs=shape)
    assert tokens[:3] == thought
    assert re.fullmatch("[0-9]{3}", smol.tokenizer.decode(tokens[3:], skip_special_tokens=True))


async def test_a_forced_call_goes_as_ids(server, fleet, smol):
    router = await fleet.route(server.run(), health_interval=0.5)
    tools = [tool("stock", item={"type": "string", "pattern": r"^\d{2}$"})]
    body = {"model": "m", "messages": [say("user", "Count 42.")], "tools": tools}
    forced = {"tool_choice": {"type": "function", "function": {"name": "stock"}}, "temperature": 0}
    transport = httpx.ASGITransport(create_app(make_service(smol, router, role="router")))
    async with httpx.AsyncClient(transport=transport, base_url="http://router") as client:
        reply = await client.post(CHAT, json=body | forced | {"max_tokens": 80})
    assert reply.headers["x-render-mode"] == "tokens"
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert re.fullmatch(r"\d\d", json.loads(call["function"]["arguments"])["item"])


async def test_it_gets_the_portable_form_of_a_constraint(server):
    async with asking(server.run()) as ask:
        forced, strict = await ask(tool_choice="required"), await ask()
    assert forced.text.startswith("[")
    assert forced.calls in FITTING
    assert strict.calls == [("weather", {"city": "Cairo"})]
    assert "strict_not_enforced" in strict.warnings


def events_of(reply):
    return [json.loads(line[5:]) for line in reply.text.splitlines() if line]


def test_it_has_no_logprob_for_a_token_that_ends_inside_a_character(server):
    """This is why requests for logprobs go as text."""
    body = {"prompt": [5], "grammar": 'root ::= "🦜"', "n_probs": 1, "stream": True}
    *events, last = events_of(httpx.post(server.run() + "/completion", json=body, timeout=200))
    assert 0 < sum(len(e["completion_probabilities"]) for e in events) < last["tokens_predicted"]


def assert_within(fake, real):
    """The stand-in leaves fields out, and makes none up."""
    assert type(fake) is type(real)
    if isinstance(fake, dict):
        for key, value in fake.items():
            assert_within(value, real[key])
    elif isinstance(fake, list):
        for pair in zip(fake, real, strict=True):
            assert_within(*pair)
    elif isinstance(fake, bool):
        assert fake == real


async def test_the_stand_in_answers_as_it_does(server, fleet, smol):
    urls = (await fleet.add(FakeLlamaCpp)).url, server.run()
    async with httpx.AsyncClient(timeout=200) as client:
        for path in ("/props", "/v1/models"):
            assert_within(*[(await client.get(url + path)).json() for url in urls])
        body = {"prompt": [5], "n_predict": 3, "stream": True, "timings_per_token": True}
        body |= {"temperature": 0, "ignore_eos": True}
        assert_within(*[events_of(await client.post(u + "/completion", json=body)) for u in urls])
        for probe in probes_for(smol.served_as().renderer):
            if probe.path == CHAT:
                fake, real = [
                    (await client.post(url + "/apply-template", json=probe.body)).json()
                    for url in urls
                ]
                assert fake == real or "error" in real, probe.name


@pytest.mark.parametrize(
    "name",
    [None, "able", "alternating", "parts", "nine", "trl-qwen3", "meta-llama-Llama-3.1-8B-Instruct"],
)
async def test_its_habits_are_predicted_for_agent_traffic(server, fleet, name):
    template = name and (TEMPLATES.get(name) or shared(f"templates/{name}.jinja").read_text())
    fleet.renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=template)
    await fleet.route(server.run(template), health_interval=0.5)
    (row,) = fleet.rows()
    # Where a template reasons, it writes an empty thought of its own before a prefill.
    failed = {"prefill"} if "<think>" in (template or "") else set()
    assert {name for name, passed in row["features"].items() if not passed} == failed
    assert await agent_outcomes(server.url, fleet.renderer, 20) == {"agreed"}


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
async def test_one_bos_is_predicted_whoever_writes_it(server, fleet, tmp_path, start):
    for path in model_folder(SMOL).glob("*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    bos = "<|im_start|>"
    tokenizer.post_processor = TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = start + TEMPLATES["alternating"]
    fleet.renderer = Renderer.from_pretrained(tmp_path, chat_template=template)
    url = server.run(template, "--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
    await fleet.route(url, health_interval=0.5)
    (row,) = fleet.rows()
    assert all(row["features"].values()), row["explanation"]


@pytest.mark.parametrize(
    "change",
    [
        (TEMPLATES["able"].replace("<|close|>", "<|shut|>"),),
        (TEMPLATES["able"], "--reasoning", "off"),
        (TEMPLATES["able"], "--chat-template-kwargs", '{"reasoning_effort": "low"}'),
    ],
    ids=["template", "thinking", "kwarg"],
)
async def test_a_restart_with_other_settings_ends_the_ids(server, fleet, change):
    fleet.renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=TEMPLATES["able"])
    await fleet.route(server.run(TEMPLATES["able"]), health_interval=0.5)
    assert await mode_of(fleet, fleet.chat()) == "tokens"
    server.run(*change)
    await until(lambda: (row := fleet.rows()[0])["state"] == "up" and not row["features"]["chat"])
    assert await mode_of(fleet, fleet.chat(max_tokens=1)) == "text"
