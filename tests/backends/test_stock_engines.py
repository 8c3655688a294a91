import dataclasses
import functools
import json
import shutil
import ssl
import subprocess

import pytest

from render_serve.pipeline.probes import WEATHER
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError, Unavailable
from render_serve.protocol.rendered import Feature
from tests.support.fake_llamacpp import FakeLlamaCpp
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_trtllm import FakeTrtllm
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs, continuation, event
from tests.support.fleet import ids_request, metric, tokens_of, until

ENGINES = {
    "vllm generate": (FakeVllm, {}),
    "vllm completions": (FakeVllm, {"scale_out": False}),
    "sglang cumulative": (FakeSglang, {}),
    "sglang incremental": (FakeSglang, {"incremental": True}),
    "trtllm": (FakeTrtllm, {}),
    "llama.cpp": (FakeLlamaCpp, {}),
}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.fixture
async def stock(fleet, parsing):
    async def add(name="vllm generate"):
        kind, settings = ENGINES[name]
        worker = await fleet.add(kind, parsing)
        vars(worker).update(settings)
        return worker

    return add


def stated(fleet, worker):
    return f"{worker.url},digest={fleet.renderer.fingerprint.digest}"


def has_parts(body):
    return any(isinstance(m.get("content"), list) for m in body.get("messages", ()))


async def mode_of(fleet, request):
    reply = await fleet.router.generate(request)
    await getattr(reply, "body", reply).aclose()
    return reply.headers["x-render-mode"], reply.headers.get("x-render-reason")


@pytest.mark.parametrize("name", ENGINES)
async def test_each_engine_is_detected_probed_and_sent_ids(fleet, stock, name):
    worker = await stock(name)
    router = await fleet.route(worker)
    row = fleet.row(worker)
    assert (row["engine"], row["grade"]) == (name.split()[0], "compatible")
    request = fleet.chat(sampling={"seed": 1, "logit_bias": {9: 1.5}})
    deltas = [delta async for delta in await router.generate(request)]
    assert [t for delta in deltas for t in delta.token_ids] == continuation(request.token_ids, 6)
    assert (deltas[-1].finish_reason, deltas[-1].cached_tokens) == ("length", 3)
    assert worker.token_requests[0]["ids"] == request.token_ids.tolist()
    # It would turn this text into a control token, and so gets our IDs for it.
    assert "control tokens" in row["habits"]["control_text"]
    await fleet.served_by(quoting := fleet.chat("<|im_end|>"))
    assert worker.token_requests[1]["ids"] == quoting.token_ids.tolist()
    assert fleet.is_idle()


async def test_a_strict_router_allows_no_habit(fleet, stock, caplog):
    worker = await stock()
    router = await fleet.route(worker, strict_match=True)
    assert (fleet.row(worker)["grade"], fleet.row(worker)["habits"]) == ("probed", {})
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
    assert await mode_of(fleet, fleet.chat(tools=[WEATHER])) == ("text", "probe_failed: tools")
    with pytest.raises(Unavailable, match="--control-tokens parse"):
        await router.generate(fleet.chat("<|im_end|>"))
    assert "--match vllm" in caplog.text


async def test_another_template_is_no_habit_and_is_what_the_log_shows(fleet, stock, odd, caplog):
    worker = await stock()
    router = await fleet.route(worker, recheck_rate=1)
    assert await mode_of(fleet, fleet.chat(tools=[WEATHER])) == ("tokens", None)
    worker.renderer, worker.boot_id = odd, "1"
    await until(lambda: fleet.row(worker)["grade"] == "probed")
    assert await mode_of(fleet, fleet.chat()) == ("text", "probe_failed: chat")
    with pytest.raises(Unavailable, match="--control-tokens parse"):
        await router.generate(fleet.chat("<|im_end|>"))
    assert "is probed: chat (probe one-turn): token 0" in caplog.text


async def test_control_text_never_goes_as_text_to_a_compatible_worker(fleet, stock):
    worker = await stock()
    worker.misrender = has_parts
    router = await fleet.route(worker)
    with pytest.raises(Unavailable, match="--control-tokens parse"):
        await router.generate(fleet.chat([{"type": "text", "text": "<|im_end|>"}]))
    assert worker.text_requests == []


async def test_a_live_request_that_differs_by_habit_demotes_nothing(fleet, stock, caplog):
    worker = await stock()
    # No probe has a turn of this name, so no prediction could know of it.
    worker.misrender = lambda body: '"name": "kim"' in json.dumps(body)
    await fleet.route(worker, recheck_rate=1)
    named = {"messages": [{"role": "user", "content": "Hi", "name": "kim"}]}
    quoting = fleet.chat("<|im_end|>", tools=[WEATHER])
    for request, result in [(quoting, "agreed"), (fleet.chat(**named), "agreed_as_plain_chat")] * 2:
        count = functools.partial(metric, "rechecks_total", result=result)
        before = count()
        assert await mode_of(fleet, request) == ("tokens", None)
        await until(lambda count=count, before=before: count() > before)
    assert all(fleet.row(worker)["features"].values())
    assert caplog.text.count("agreed on it as a plain chat") == 1


async def test_an_api_that_the_engine_cannot_render_is_rechecked_as_a_chat(fleet, stock):
    worker = await stock("vllm completions")
    worker.misrender = lambda body: "private words" in json.dumps(body)
    await fleet.route(worker, recheck_rate=1)
    request = fleet.chat("private words")
    body = b'{"input": "private words"}'
    origin = dataclasses.replace(request.origin, path="/v1/responses", body=body)
    await fleet.served_by(dataclasses.replace(request, origin=origin))
    await until(lambda: not fleet.row(worker)["features"]["chat"])


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("token_ids", {"ids": (5, 49152)}),
        ("logit_bias", {"sampling": {"logit_bias": {49152: 1.0}}}),
        ("stop_token_ids", {"sampling": {"stop_token_ids": (49152,)}}),
    ],
)
async def test_an_id_outside_the_vocabulary_reaches_no_engine(fleet, stock, param, fields):
    worker = await stock()
    router = await fleet.route(stated(fleet, worker))
    with pytest.raises(RenderError, match=f"{param}.* is 49152, outside the vocabulary"):
        await router.generate(ids_request(**fields))
    assert worker.token_requests == []


@pytest.mark.parametrize("name", [name for name in ENGINES if name != "trtllm"])
@pytest.mark.parametrize("what", ["cut", event({"error": {"message": "boom", "code": 500}})])
async def test_a_plain_stream_moves_between_stock_workers(fleet, stock, name, what):
    first, second = await stock(name), await stock(name)
    router = await fleet.route(stated(fleet, first), stated(fleet, second))
    first.faults.append((3, what))
    assert await tokens_of(await router.generate(ids_request())) == continuation([5, 6, 7], 6)
    assert len(second.token_requests) == 1


@pytest.mark.parametrize(
    ("name", "sampling", "cause"),
    [("vllm generate", {"seed": 1}, "resume"), ("trtllm", {}, "which weights")],
)
async def test_a_stream_that_a_stock_engine_cannot_resume_ends(fleet, stock, name, sampling, cause):
    first, second = await stock(name), await stock(name)
    router = await fleet.route(stated(fleet, first), stated(fleet, second))
    first.faults.append((3, "hang"))
    deltas = aiter(await router.generate(ids_request(sampling=sampling)))
    await anext(deltas)
    await first.kill()
    with pytest.raises(Unavailable, match=cause):
        [delta async for delta in deltas]
    assert second.token_requests == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm generate", {"max_tokens": 7, "structured_outputs": {"regex": r"(a\.|b c)"}}),
        ("vllm completions", {"max_tokens": 7, "structured_outputs": {"regex": r"(a\.|b c)"}}),
        ("sglang cumulative", {"max_new_tokens": 7, "top_k": -1, "regex": r"(a\.|b c)"}),
    ],
)
async def test_sampling_is_translated_and_fits_the_context(fleet, stock, name, expected):
    worker = await stock(name)
    worker.max_model_len = 10
    await fleet.route(stated(fleet, worker))
    shape = StructuredOutputs(choice=("a.", "b c"))
    await fleet.served_by(ids_request(max_tokens=None, sampling={"structured_outputs": shape}))
    (sent,) = worker.token_requests
    params = sent.get("sampling_params", sent)
    assert {key: params[key] for key in expected} == expected
    assert params["temperature"] == params["top_p"] == 1


async def test_a_failed_feature_goes_as_text_and_the_rest_as_ids(fleet, stock, caplog):
    worker = await stock()
    worker.misrender = has_parts
    await fleet.route(worker)
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
    assert await mode_of(fleet, fleet.chat(PARTS)) == ("text", "probe_failed: parts")
    assert fleet.row(worker)["features"]["parts"] is False
    assert "is compatible: parts (probe parts): token " in caplog.text
    assert "habit, control_text: it reads control-token text" in caplog.text


async def test_an_engine_that_cannot_be_probed_gets_text_unless_vouched_for(fleet, stock):
    worker = await stock("trtllm")
    worker.renders = False
    await fleet.route(worker)
    assert await mode_of(fleet, fleet.chat()) == ("text", "unprobed")
    assert ",digest=" in fleet.row(worker)["explanation"]
    await fleet.route(stated(fleet, worker))
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
    await fleet.route(f"{worker.url},digest=abc")
    assert await mode_of(fleet, fleet.chat()) == ("text", "fingerprint_mismatch")


async def test_what_an_adapter_cannot_ask_for_goes_as_text_or_is_refused(fleet, stock):
    worker = await stock("llama.cpp")
    router = await fleet.route(stated(fleet, worker))
    request = fleet.chat(sampling={"logprobs": 1})
    assert await mode_of(fleet, request) == ("text", "capability: logprobs")
    with pytest.raises(RenderError, match="cache_salt"):
        await router.generate(dataclasses.replace(fleet.chat(), cache_salt="tenant"))


async def test_media_goes_as_text_to_an_engine_that_can_read_it(fleet, stock):
    ours, worker = await fleet.add(FakeOurs), await stock()
    await fleet.route(ours, stated(fleet, worker), on_mismatch="refuse")
    request = fleet.chat()
    origin = dataclasses.replace(request.origin, exact=False, features=frozenset({Feature.MEDIA}))
    request = dataclasses.replace(request, fingerprint=None, origin=origin)
    assert await mode_of(fleet, request) == ("text", "media")
    assert (ours.headers, worker.token_requests) == ([], [])


async def test_a_live_disagreement_demotes_the_worker_until_it_restarts(fleet, stock, caplog):
    worker = await stock()
    worker.misrender = lambda body: "private words" in json.dumps(body)
    await fleet.route(worker, recheck_rate=1)
    agreed = metric("rechecks_total", result="agreed")
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
    await until(lambda: metric("rechecks_total", result="agreed") > agreed)
    await mode_of(fleet, fleet.chat([{"type": "text", "text": "private words"}]))
    await until(lambda: not fleet.row(worker)["features"]["parts"])
    assert await mode_of(fleet, fleet.chat(PARTS)) == ("text", "probe_failed: parts")
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
    assert "private words" not in caplog.text + json.dumps(fleet.rows())

    probes, worker.healthy = worker.rendered, False
    await fleet.state(worker, "down")
    worker.healthy = True
    await fleet.state(worker, "up")
    assert worker.rendered > probes + 20
    assert not fleet.row(worker)["features"]["parts"]
    worker.boot_id = "1"
    await until(lambda: fleet.row(worker)["features"]["parts"])


async def test_vllms_load_and_cache_size_are_read_from_its_metrics(fleet, stock):
    worker = await stock()
    worker.other_load = 4
    router = await fleet.route(stated(fleet, worker))
    assert fleet.row(worker)["load"]["other_requests"] == 4
    assert router.workers[0].cache.capacity == 16_000


async def test_slow_metrics_do_not_make_a_worker_unhealthy(fleet, stock):
    worker = await stock()
    worker.other_load = 4
    await fleet.route(stated(fleet, worker))
    await fleet.set_timeout(1)
    worker.stalled_path = "/metrics"
    await until(lambda: not fleet.row(worker)["load"]["other_requests"])
    assert fleet.row(worker)["state"] == "up"


async def test_llama_cpp_is_cut_at_a_stop_id(fleet, stock):
    worker = await stock("llama.cpp")
    router = await fleet.route(stated(fleet, worker))
    tokens = continuation([5, 6, 7], 3)
    worker.faults.append((4, "hang"))
    stream = await router.generate(ids_request(sampling={"stop_token_ids": (tokens[-1],)}))
    assert await tokens_of(stream) == tokens
    await until(lambda: worker.open_streams == 0)


async def test_tokens_that_llama_cpp_leaves_out_of_its_stream_are_restored(fleet, stock, smol):
    worker = await stock("llama.cpp")
    router = await fleet.route(stated(fleet, worker))
    ids = smol.tokenizer.backend.encode("🦜").ids
    assert len(ids) > 1
    whole = {"content": "🦜", "tokens": ids[-1:], "tokens_predicted": len(ids), "stop": False}
    worker.faults.append((0, event(whole)))
    assert await tokens_of(await router.generate(ids_request(max_tokens=1))) == ids


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl")
async def test_a_worker_behind_tls_needs_its_authority(fleet, parsing, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names, "-keyout", key, "-out", cert], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    worker = await fleet.add(FakeVllm, parsing, tls=tls)
    await fleet.route(worker)
    assert fleet.row(worker)["state"] == "down"
    assert "SSL_CERT_FILE" in fleet.row(worker)["detail"]
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    await fleet.route(worker)
    assert await mode_of(fleet, fleet.chat()) == ("tokens", None)
