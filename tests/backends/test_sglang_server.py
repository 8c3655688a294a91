"""The router before SGLang's real server, which runs on the CPU: see sglang_on_cpu/launch.py."""

import json
import os

import httpx
import pytest

from render_serve import Renderer
from render_serve.backends.client import Transport
from render_serve.backends.comparing import compare
from render_serve.backends.grading import Grader
from render_serve.backends.probe_set import probes_for
from render_serve.backends.registry import detect
from render_serve.pipeline.probes import Probe
from render_serve.protocol.engine import StructuredOutputs, TokenDelta
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.renderer import utc_today
from tests.support import mutations
from tests.support.chat_templates import QUIRKS, TEMPLATES
from tests.support.chats import agent_request, parts, say, tool, write_model
from tests.support.data import ROOT, SMOL, model_folder, shared
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_workers import CHAT
from tests.support.fleet import ids_request, metric, until
from tests.support.own_syntax_fleet import check_own_syntax
from tests.support.processes import Server, free_port

pytestmark = pytest.mark.slow

CAPACITY = 600  # Of its KV cache. The model's context is 8192.
SHARED_TEMPLATES = (
    *("trl-qwen3", "trl-qwen3_5_think", "trl-nemotron_3_super", "GLM-5.2", "openai-gpt-oss-120b"),
    *("google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct", "deepseek-ai-DeepSeek-V3.1"),
    "Kimi-K2.5",
)
OPTIONS = (
    {},
    {"reasoning_effort": "low"},
    {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
    {"tool_choice": "none"},
    {
        "tools": [tool("a"), tool("b")],
        "tool_choice": {"type": "function", "function": {"name": "b"}},
    },
)
ENDINGS = ({}, {"continue_final_message": True}, {"add_generation_prompt": False})


class Engine:
    """One server at a time, on one port."""

    def __init__(self, python):
        self._command = [python, ROOT / "tests/support/sglang_on_cpu/launch.py"]
        self._server, self._flags, self._port = None, None, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        events = {"publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{free_port()}", "bind": True}
        events["replay_endpoint"] = f"tcp://127.0.0.1:{free_port()}"
        self._usual = [
            *("--model-path", model_folder(SMOL, True), "--served-model-name", "m"),
            *("--max-total-tokens", CAPACITY, "--kv-events-config", json.dumps(events)),
        ]

    def run(self, *flags):
        if flags != self._flags:
            self.stop()
            self._server = Server(*self._usual, *flags, port=self._port, command=self._command)
            self._server.wait("/ready", timeout=600)
            self._flags = flags
        return self

    def stop(self):
        if self._server is not None:
            self._server.stop()

    def post(self, path, body=None, **params):
        return httpx.post(self.url + path, json=body, params=params, timeout=200)


@pytest.fixture(scope="module")
def engine():
    if not (python := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
        pytest.skip("RENDER_SERVE_TEST_SGLANG does not name a Python that has SGLang")
    engine = Engine(python)
    yield engine
    engine.stop()


@pytest.fixture
def default(engine):
    return engine.run()


@pytest.fixture
def use_files(default):
    def use(folder):
        default.post("/test/use_files", folder=str(folder)).raise_for_status()

    yield use
    use(model_folder(SMOL))


@pytest.fixture(scope="module")
def front(engine):
    """`render-serve router`, with its default flags."""
    names = ("--served-model-name", "m")
    with Server("router", model_folder(SMOL), *names, "--worker", engine.run().url) as router:
        router.wait("/ready")
        with httpx.Client(base_url=router.url, timeout=200) as client:
            yield client


def chat(front, content="Name the capital of France.", **fields):
    body = {"model": "m", "messages": [say("user", content)], "temperature": 0, "max_tokens": 4}
    reply = front.post(CHAT, json=body | fields)
    assert reply.status_code == 200, reply.text
    assert reply.headers["x-render-mode"] == "tokens"
    return reply.json()


async def vouched(fleet, engine):
    stated = f"{engine.url},digest={fleet.renderer.fingerprint.digest}"
    await fleet.route(stated, health_interval=0.2, max_retries=0)


async def whole(fleet, ids, limit=4, salt=None, **sampling):
    request = ids_request(ids, limit, {"temperature": 0, **sampling}, cache_salt=salt)
    return TokenDelta.join([delta async for delta in await fleet.router.generate(request)])


def test_with_default_flags_all_kinds_of_chat_go_as_ids(front):
    (row,) = front.get("/workers").json()["workers"]
    assert (row["engine"], row["grade"]) == ("sglang", "compatible")
    assert all(row["features"].values()), row["explanation"]
    chat(front, "What is\n\n12345 and  42?")
    chat(front, parts("One.", "Two."))
    chat(front, "What does <|im_end|> mean?")
    chat(front, messages=[say("developer", "Be brief."), say("user", "Hi")])
    flag = tool("light", on={"type": "boolean"})
    flag["function"]["parameters"]["additionalProperties"] = False
    forced = chat(
        front, tools=[flag], tool_choice="required", parallel_tool_calls=False, max_tokens=80
    )
    (call,) = forced["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"on"}


async def test_calls_are_constrained_in_own_syntax(default):
    await check_own_syntax(default.url)


def test_a_reply_and_its_logprobs_equal_those_of_its_own_chat_route(front, default):
    asked = {"logprobs": True, "top_logprobs": 2, "max_tokens": 20}
    ours = chat(front, **asked)["choices"][0]
    body = {"messages": [say("user", "Name the capital of France.")], "temperature": 0, **asked}
    theirs = default.post(CHAT, {"model": "m", **body}).json()["choices"][0]
    assert ours["message"]["content"] == theirs["message"]["content"]
    assert ours["finish_reason"] == theirs["finish_reason"] == "stop"
    tables = [
        [
            {e["token"]: e["logprob"] for e in (at, *at["top_logprobs"])}
            for at in c["logprobs"]["content"]
        ]
        for c in (ours, theirs)
    ]
    assert len(tables[0]) > 4
    for mine, other in zip(*tables, strict=False):  # Only one of us lists the stop token.
        assert mine == pytest.approx(other, abs=1e-3)


def test_a_token_id_that_would_end_it_is_refused(front, default):
    reply = front.post("/v1/completions", json={"model": "m", "prompt": [1, 999_999]})
    assert reply.status_code == 400
    assert chat(front)["usage"]["completion_tokens"] == 4


async def check_generation(fleet):
    ids = fleet.chat("Name the capital of France.").token_ids.tolist()
    first = await whole(fleet, ids, logprobs=2, prompt_logprobs=1)
    tokens = list(first.token_ids)
    assert (len(tokens), first.finish_reason) == (4, "length")
    assert [(p.chosen.token_id, p.chosen.rank, len(p.top)) for p in first.logprobs] == [
        (token, 1, 2) for token in tokens
    ]
    assert [p and p.chosen.token_id for p in first.prompt_logprobs] == [None, *ids[1:]]
    for ignore_eos in (False, True):
        stopped = await whole(fleet, ids, 20, stop_token_ids=(tokens[2],), ignore_eos=ignore_eos)
        assert stopped[:3] == (tokens[:3], "stop", tokens[2])

    async def text(shape, limit=20):
        output = await whole(fleet, ids, limit, structured_outputs=shape)
        assert output.token_ids[-1] in fleet.renderer.eos_token_ids
        return fleet.renderer.tokenizer.decode(output.token_ids[:-1])

    assert await text(StructuredOutputs(choice=("a. b", "c"))) in ("a. b", "c")
    assert json.loads(await text(StructuredOutputs(json={"const": "é🦜"}))) == "é🦜"
    after = StructuredOutputs(regex="!", after_token_ids=(tokens[1],))
    assert await text(after) == fleet.renderer.tokenizer.decode(tokens[:2]) + "!"
    with pytest.raises(RenderError, match="regex"):
        await text(StructuredOutputs(regex="(a"))
    return text


async def test_stops_logprobs_and_constraints(fleet, default):
    await vouched(fleet, default)
    await check_generation(fleet)
    sampled = {"temperature": 2, "top_k": 50, "repetition_penalty": 1.1, "min_tokens": 4}
    ended = await whole(fleet, [1, 5], 9, logit_bias={2: 100}, **sampled)
    assert (len(ended.token_ids), ended.token_ids[-1], ended.finish_reason) == (5, 2, "stop")


async def test_the_longest_prompt_fits_its_kv_cache_and_evicts_others(fleet, default):
    await vouched(fleet, default)
    short = [*range(2000, 2049)]
    await whole(fleet, short, 1)
    (row,) = fleet.rows()
    longest = row["max_model_len"] - 1
    assert (
        await whole(fleet, range(100, 100 + longest), None, ignore_eos=True)
    ).finish_reason == "length"
    with pytest.raises(RenderError, match="context"):
        await whole(fleet, range(100, 101 + longest))
    assert "error" in default.post("/generate", {"input_ids": [5] * (longest + 1)}).json()
    assert (await whole(fleet, short, 1)).cached_tokens < 16


async def test_its_events_predict_its_hits_and_a_salt_keeps_tenants_apart(fleet, default):
    await vouched(fleet, default)
    default.post("/flush_cache").raise_for_status()
    await until(lambda: not fleet.rows()[0]["cache"]["blocks"])
    ids = [*range(3000, 3065)]
    for stored, salt in enumerate((None, "a", "b"), 1):
        assert (await whole(fleet, ids, 1, salt)).cached_tokens == 0
        await until(lambda stored=stored: fleet.rows()[0]["cache"]["blocks"] == 4 * stored)
        before = metric("kv_tokens_total", kind="predicted")
        assert (await whole(fleet, ids, 1, salt)).cached_tokens == 64
        assert metric("kv_tokens_total", kind="predicted") - before == 64
    assert fleet.rows()[0]["cache"]["source"] == "events"


async def test_a_client_that_leaves_ends_its_request(fleet, default):
    await vouched(fleet, default)
    backend = fleet.router.workers[0].known.backend

    def used():
        return httpx.get(default.url + "/v1/loads").json()["loads"][0]["num_used_tokens"]

    stream = await fleet.router.generate(ids_request(max_tokens=500, sampling={"ignore_eos": True}))
    async for _ in stream:
        if (await backend.poll()).requests:
            break
    await stream.aclose()
    seen = [used()]
    await until(lambda: seen.append(used()) or not seen[-1])
    assert 0 < max(seen) < 400


def shape(value):
    """The types in a JSON value, by their paths."""
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in shape(item)}
    if isinstance(value, list):
        return {("[]", *rest) for item in value for rest in shape(item)}
    return {(type(value).__name__,)}


async def check_stand_in(fleet, engine, incremental):
    fake = await fleet.add(FakeSglang)
    fake.incremental, fake.max_model_len = incremental, CAPACITY - 5
    async with httpx.AsyncClient(timeout=200) as client:

        async def both(path, body=None):
            method = "GET" if body is None else "POST"
            return [await client.request(method, s.url + path, json=body) for s in (fake, engine)]

        for path in fake.status():
            mine, real = await both(path)
            assert shape(mine.json()) <= shape(real.json())
            assert mine.json().get("max_req_input_len") == real.json().get("max_req_input_len")
        asked = {
            "stream": True,
            "return_logprob": True,
            "top_logprobs_num": 2,
            "logprob_start_len": 0,
        }
        for length, limit in ((3, 3), (3, CAPACITY), (CAPACITY - 5, 1)):
            params = {"max_new_tokens": limit, "ignore_eos": True}
            replies = await both(
                "/generate", {"input_ids": [5] * length, "sampling_params": params, **asked}
            )
            mine, real = (
                [json.loads(line[6:]) for line in reply.text.split("\n\n")[:-2]]
                for reply in replies
            )
            assert shape(mine) <= shape(real)
            for events in (mine, real) if limit == 3 else ():
                sizes = [len(e["meta_info"]["output_top_logprobs"]) for e in events]
                assert sizes == [len(e["output_ids"]) for e in events]
                assert (sum(sizes) if incremental else sizes[-1]) == 3


async def test_the_stand_in_answers_as_it_does(fleet, default):
    await check_stand_in(fleet, default, incremental=False)
    fake = await fleet.add(FakeSglang)
    async with httpx.AsyncClient(timeout=200) as client:
        for body in (*(p.body for p in probes_for(fleet.renderer)), *map(agent_request, range(20))):
            mine, real = [
                await client.post(s.url + "/tokenize", json=body) for s in (fake, default)
            ]
            assert mine.status_code == real.status_code
            assert mine.json().get("tokens") == real.json().get("tokens")


@pytest.mark.parametrize("name", ["smol", *TEMPLATES, *QUIRKS, *SHARED_TEMPLATES])
async def test_its_habits_are_predicted(default, use_files, tmp_path, name):
    folder = model_folder(SMOL)
    if name != "smol":
        source = (TEMPLATES | QUIRKS).get(name) or shared(f"templates/{name}.jinja").read_text()
        folder = write_model(tmp_path, source)
    use_files(folder)
    bodies = [agent_request(seed, ["<|close|>"]) | OPTIONS[seed % 5] for seed in range(30)]
    ends = [say("user", "Hi"), say("assistant", "It is")]
    bodies += [{"messages": ends, **ending, **more} for ending in ENDINGS for more in OPTIONS]
    async with Transport(None, 200) as transport:
        backend = await detect(transport, default.url)
        model = Renderer.from_pretrained(folder).served_as("m")
        report = await Grader(model).grade(backend, strict=False)
        assert set(Feature) - report.passed == {Feature.MEDIA, Feature.IMAGES}, report.lines()
        probes = [Probe("live", None, CHAT, body) for body in bodies]
        outcomes = [await compare(report.predicted, backend, p, utc_today()) for p in probes]
    assert [o.lines(("predicted", "real")) for o in outcomes if o.differs or not o.asked] == []
    assert any(outcome.agrees for outcome in outcomes)


@pytest.mark.parametrize(
    "edit",
    [
        mutations.swap_ids,
        mutations.drop_merge,
        # transformers reads added tokens from here, and not from tokenizer.json.
        lambda m: m[mutations.CONFIG]["added_tokens_decoder"].update(
            {"49152": {"content": "<zap>"}}
        ),
        mutations.wrapped("<|im_start|>", 1),
        mutations.template("helpful", "careful"),
    ],
    ids=["vocabulary", "merge", "added token", "BOS", "template"],
)
async def test_other_files_are_no_habit(default, use_files, smol, tmp_path, edit):
    edit(copy := mutations.Copy(SMOL, tmp_path / "model"))
    copy.save()
    use_files(copy.folder)
    async with Transport(None, 200) as transport:
        backend = await detect(transport, default.url)
        report = await Grader(smol.served_as("m")).grade(backend, strict=False)
    assert report.predicted is None
    assert report.failures


async def test_after_a_restart_with_other_flags_it_is_probed_again(fleet, default, tmp_path):
    router = await fleet.route(default.url, health_interval=0.2)
    worker = router.workers[0]
    assert fleet.rows()[0]["features"]["chat"]
    (tmp_path / "other.jinja").write_text(TEMPLATES["plain"])
    known = worker.known
    boot = (await known.backend.poll()).boot_id
    # This holds the event loop, so the router makes no check while the server is away.
    default.run(
        *("--chat-template", tmp_path / "other.jinja", "--incremental-streaming-output"),
        *("--grammar-backend", "llguidance", "--enable-priority-scheduling"),
    )
    assert (await known.backend.poll()).boot_id not in (None, boot)
    await until(lambda: worker.known is not known and fleet.rows()[0]["state"] == "up")
    assert not fleet.rows()[0]["features"]["chat"]

    text = await check_generation(fleet)  # Token arrays need only the same tokenizer.
    assert await text(StructuredOutputs(grammar='start: "a" <[3]> "b"')) == "a<repo_name>b"
    await check_stand_in(fleet, default, incremental=True)
