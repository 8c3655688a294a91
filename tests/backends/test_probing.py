"""Probing against stand-ins that answer in each engine's wire format."""

import datetime
import json

import httpx
import pytest

from render_serve.backends.backend import Unaskable, Unprobeable
from render_serve.backends.client import ProbeError, Transport
from render_serve.backends.comparing import LocalSource, compare
from render_serve.backends.grading import Grader
from render_serve.backends.probe_set import comparison_probes
from render_serve.backends.registry import detect
from render_serve.pipeline.probes import Probe
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature
from tests.support.dialects import CHAT, COMPLETIONS, MESSAGES, body_ids, read_call
from tests.support.toy_model import SPECIAL, toy_renderer

URL = "http://engine.test"
TODAY = datetime.date(2026, 1, 1)
ALL = set(Feature) - {Feature.MEDIA, Feature.IMAGES}
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def cards(owner, **fields):
    return {"data": [{"id": "m", "owned_by": owner, **fields}]}


PROPS = {"default_generation_settings": {"n_ctx": 4096}}
TRT_FINGERPRINT = {"digest": "0" * 64, "compared": {}, "info": {}}
# The kind, its status routes, and its way to show IDs.
ENGINES = {
    "vllm": ("vllm", {"/v1/models": cards("vllm", permission=[])}, "token_ids"),
    "vllm, closed": ("vllm", {"/v1/models": cards("vllm", permission=[])}, "tokenize"),
    "vllm-rs": ("vllm-rs", {"/v1/models": cards("vllm")}, "token_ids"),
    "sglang": ("sglang", {"/v1/models": cards("sglang")}, "tokenize"),
    "sglang renderer": ("sglang", {"/_sglang_renderer/ready": None}, "input_ids"),
    "trtllm": ("trtllm", {"/v1/models": cards("tensorrt_llm")}, "token_ids"),
    "trtllm renderer": (
        "trtllm",
        {"/server_info": {"model": "m", "render_fingerprint": TRT_FINGERPRINT}},
        "token_ids",
    ),
    "llama.cpp": ("llama.cpp", {"/v1/models": cards("llamacpp"), "/props": PROPS}, "template"),
    "other": ("unknown", {"/v1/models": cards("someone")}, "token_ids"),
}


class Canned(Transport):
    def __init__(self, answer):
        super().__init__(None, 60)
        self.answer = answer

    async def fetch(self, url, body=None, headers=None):
        reply = self.answer(httpx.Request("GET" if body is None else "POST", url, content=body))
        return reply.status_code, reply.content


async def ids_from(backend, path, body):
    return await backend.ids(Probe("", None, path, body), TODAY)


class StandIn:
    def __init__(self, renderer, engine="vllm", *, date=TODAY, edit=lambda body: body):
        _, self.status, self.way = ENGINES[engine]
        self.renderer, self.date, self.edit = renderer, date, edit
        self.client = Canned(self.answer)

    def answer(self, request):
        path = request.url.path
        if request.method == "GET":
            if path not in self.status:
                return httpx.Response(404, text="Not Found")
            return httpx.Response(200 if self.status[path] else 204, json=self.status[path])
        try:
            value = self.post(path, self.edit(json.loads(request.content)))
        except RenderError as error:
            return httpx.Response(400, json={"error": {"message": error.message}})
        return httpx.Response(404 if value is None else 200, json=value)

    def ids(self, body):
        return body_ids(self.renderer, CHAT if "messages" in body else COMPLETIONS, body, self.date)

    def post(self, path, body):
        if path == CHAT + "/render" and self.way.endswith("_ids"):
            return {self.way: self.ids(body)}
        if path == COMPLETIONS + "/render" and self.way.endswith("_ids"):
            return [{self.way: self.ids(body)}]
        if path == "/apply-template" and self.way == "template":
            return {"prompt": self.renderer.tokenizer.decode(self.ids(body)).removeprefix("<s>")}
        if path == "/tokenize" and self.way == "template":
            prompt = {"prompt": body["content"], "add_special_tokens": body["add_special"]}
            return {"tokens": self.ids(prompt)}
        if path == "/tokenize" and self.way == "tokenize":
            return {"tokens": self.ids(body)}
        return None

    async def grade(self, renderer, strict=True):
        peer = await detect(self.client, URL)
        return await Grader(renderer.served_as()).grade(peer, strict=strict, today=TODAY)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return toy_renderer(tmp_path_factory.mktemp("ours"))


@pytest.mark.parametrize("engine", ENGINES)
async def test_each_engine_is_told_apart_and_shows_its_ids(ours, engine):
    client = StandIn(ours, engine).client
    peer = await detect(client, URL + "/")
    assert (peer.name, peer.manifest) == (ENGINES[engine][0], None)
    assert await ids_from(peer, CHAT, HI) == body_ids(ours, CHAT, HI, TODAY)
    text = {"prompt": "Hi"}
    assert await ids_from(peer, COMPLETIONS, text) == body_ids(ours, COMPLETIONS, text, TODAY)
    with pytest.raises(Unaskable):
        await ids_from(peer, MESSAGES, HI)


@pytest.mark.parametrize("listed", [{}, {"/v1/models": cards("vllm")}])
async def test_our_own_server_gives_its_manifest_or_says_why_not(ours, listed):
    server, fingerprint = StandIn(ours), ours.fingerprint.to_json()
    server.status = {"/server_info": {"model": "m", "render_fingerprint": fingerprint}, **listed}
    peer = await detect(server.client, URL)
    assert (peer.name, peer.models) == ("render-serve", ("m",))
    assert peer.manifest.matches(ours.fingerprint)
    fingerprint["version"] = 7
    peer = await detect(server.client, URL)
    assert (peer.name, peer.manifest) == ("render-serve", None)
    assert "format 7" in peer.manifest_error


@pytest.mark.parametrize("days", [-1, 0, 1])
async def test_an_equal_engine_passes_everything_within_a_day(ours, days):
    report = await StandIn(ours, date=TODAY + datetime.timedelta(days)).grade(ours)
    assert (report.passed, report.lines()) == (ALL, [])


async def test_a_clock_two_days_off_fails_chat(ours):
    report = await StandIn(ours, date=TODAY + datetime.timedelta(2)).grade(ours)
    assert Feature.CHAT not in report.passed
    assert {Feature.TEXT, Feature.COMPLETION} <= report.passed


def glue_parts(body):
    for message in body.get("messages", ()):
        if isinstance(message["content"], list):
            message["content"] = "".join(part["text"] for part in message["content"])
    return body


def drop_reasoning_in_calls(body):
    for message in body.get("messages", ()):
        if "tool_calls" in message:
            message.pop("reasoning", None)
    return body


def without(key):
    return lambda body: {name: value for name, value in body.items() if name != key}


def refuse_documents(body):
    if "documents" in body:
        raise RenderError("no\ndocuments")
    return body


@pytest.mark.parametrize(
    ("edit", "feature", "said"),
    [
        (glue_parts, Feature.PARTS, "parts (probe parts): token "),
        (without("truncate_prompt_tokens"), Feature.TRUNCATION, "token 0, at the start"),
        (without("chat_template_kwargs"), Feature.TEMPLATE_KWARGS, "(probe thinking-off)"),
        (without("add_generation_prompt"), Feature.PREFILL, "(probe no-generation-prompt)"),
        (drop_reasoning_in_calls, Feature.REASONING, "(probe reasoning-in-call)"),
        (refuse_documents, Feature.DOCUMENTS, "theirs refuses it: HTTP 400: no documents"),
    ],
)
async def test_one_departure_fails_one_feature(ours, edit, feature, said):
    report = await StandIn(ours, edit=edit).grade(ours)
    assert report.passed == ALL - {feature}
    assert said in report.lines()[0]


@pytest.mark.parametrize(
    ("engine", "flags"), [("vllm", "--match vllm"), ("sglang", "--control-tokens parse")]
)
async def test_flags_are_suggested_for_the_engine(ours, tmp_path, engine, flags):
    report = await StandIn(toy_renderer(tmp_path, control_tokens="parse"), engine).grade(ours)
    assert report.passed == ALL - {Feature.CONTROL_TEXT}
    assert report.lines(("router", "worker"))[-1] == f"try, on router: {flags}"


async def test_what_tokenize_would_ignore_is_not_passed(ours):
    report = await StandIn(ours, "vllm, closed").grade(ours)
    assert ALL - report.passed == {Feature.TRUNCATION}
    assert "--enable-scale-out" in report.lines()[0]


@pytest.mark.parametrize(("status", "passes"), [(400, True), (500, False)])
async def test_refusing_one_shape_is_let_pass_but_crashing_on_it_is_not(ours, status, passes):
    server = StandIn(ours)

    def answer(request):
        return httpx.Response(status) if b'"sam"' in request.content else server.answer(request)

    server.client = Canned(answer)
    assert (Feature.CHAT in (await server.grade(ours)).passed) == passes


def test_a_request_like_a_probe_is_routed_by_that_probes_grade(ours):
    for probe in comparison_probes(SPECIAL):
        prompt = read_call(probe.path, probe.body).prompts[0]
        features = ours.render_prompt(prompt).features
        assert {probe.feature, probe.needs} - {None} <= features, probe.name


async def test_a_short_context_does_not_fail_a_feature(ours):
    def limit(body):
        if len(server.ids(body)) > 200:
            raise RenderError("too long")
        return body

    server = StandIn(ours, edit=limit)
    server.status = {"/v1/models": cards("vllm", max_model_len=200)}
    report = await server.grade(ours)
    assert not report.failures
    assert Feature.TEXT in report.passed
    assert Feature.TOOL_HISTORY not in report.passed  # None of its probes fit.


async def test_an_engine_with_no_route_cannot_be_probed(ours):
    server = StandIn(ours, "trtllm")
    server.way = "none"
    with pytest.raises(Unprobeable, match="TRTLLM_ENABLE_RENDER_ENDPOINTS"):
        await server.grade(ours)


@pytest.mark.parametrize("reply", [None, [], {"token_ids": "1"}, {"token_ids": [1.5]}, [[{}]]])
async def test_a_reply_without_ids_is_not_taken_for_one(ours, reply):
    peer = await detect(StandIn(ours).client, URL)
    peer.transport = Canned(lambda _: httpx.Response(200, json=reply))
    with pytest.raises(Unprobeable, match="no token IDs"):
        await ids_from(peer, CHAT, HI)


@pytest.mark.parametrize(
    ("status", "said"), [(401, "API key"), (503, "not ready"), (200, "no engine that we know")]
)
async def test_trouble_is_not_a_grade(status, said):
    transport = Canned(lambda _: httpx.Response(status, text="<html>"))
    with pytest.raises(ProbeError, match=said):
        await detect(transport, URL)


async def test_a_live_request_is_rechecked(ours):
    server = StandIn(ours, date=TODAY - datetime.timedelta(1), edit=without("documents"))
    peer = await detect(server.client, URL)

    async def check(**fields):
        probe = Probe("live", None, CHAT, HI | fields)
        return (await compare(LocalSource(ours.served_as()), peer, probe, TODAY)).difference

    assert await check(stream=True) is None
    assert await check(messages=5) is None
    difference = await check(documents=[{"text": "x"}])
    assert "".join(difference.ours.pieces) == "docu"


async def test_a_recheck_passes_on_no_transfer_parameters(ours):
    sent, own = [], {"kv_transfer_params": {"remote_host": "callers"}}
    server = StandIn(ours, edit=lambda body: sent.append(body) or body)
    peer = await detect(server.client, URL)
    body = HI | own | {"vllm_xargs": own, "extra_args": own, "bootstrap_host": "callers"}
    assert await peer.ids(Probe("live", None, CHAT, body), TODAY)
    assert "callers" not in json.dumps(sent)


async def test_ids_outside_our_vocabulary_are_shown_as_numbers(ours):
    server = StandIn(ours)
    server.ids = lambda body: [-1, 10**12]
    assert "'<-1>' '<1000000000000>'" in (await server.grade(ours)).lines()[2]
