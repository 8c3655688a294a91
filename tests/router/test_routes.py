"""The router behind the shared routes."""

import asyncio

import pytest

from render_serve import Renderer
from render_serve.router.pool.worker import State
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT, FakeOurs
from tests.support.fleet import until

ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.mark.parametrize("mode", ["tokens", "text"])
async def test_workers_get_the_trace_and_never_the_callers_key(fleet, front, odd, mode):
    worker = await fleet.add(FakeOurs, odd if mode == "text" else None)
    client = await front(worker, worker_api_key="routers")
    reply = await client.post(
        CHAT, json=ASK, headers={"traceparent": TRACE, "x-request-id": "id-1"}
    )
    assert (reply.status_code, reply.headers["x-render-mode"]) == (200, mode)
    (sent,) = worker.headers
    assert (sent["traceparent"], sent["x-request-id"]) == (TRACE, "id-1")
    assert sent["authorization"] == "Bearer routers"
    assert "callers" not in str(sent)
    if mode == "text":
        assert worker.text_requests == [reply.request.content]


async def test_a_reply_that_moved_has_the_same_text_and_usage(fleet, front):
    workers = [await fleet.add(FakeOurs) for _ in range(2)]
    client = await front(*workers)
    body = ASK | {"n": 2}
    calm = (await client.post(CHAT, json=body)).json()
    for worker in workers:
        worker.faults.append((3, "end"))
    moved = (await client.post(CHAT, json=body)).json()
    assert (moved["choices"], moved["usage"]) == (calm["choices"], calm["usage"])
    assert sum(len(worker.token_requests) for worker in workers) > 4


async def test_an_image_goes_as_text_or_is_refused_by_name(fleet, front, smol):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
    ours, stock = await fleet.add(FakeOurs), await fleet.add(FakeVllm)
    refused = await (await front(ours)).post(CHAT, json=body)
    assert (refused.status_code, "media that is not rendered" in refused.text) == (400, True)
    reply = await (await front(ours, stock)).post(CHAT, json=body)
    assert (reply.status_code, reply.headers["x-render-reason"]) == (200, "media")


async def test_the_list_of_workers_needs_the_key(fleet, front):
    worker = await fleet.add(FakeOurs)
    client = await front(worker)
    assert (await client.get("/workers")).json()["workers"][0]["url"] == worker.url
    client.headers.clear()
    assert (await client.get("/workers")).status_code == 401


async def test_a_full_router_still_shows_its_workers(fleet, front):
    worker = await fleet.add(FakeOurs)
    client = await front(worker, max_requests=1)
    worker.faults.append((1, "hang"))
    held = asyncio.create_task(client.post(CHAT, json=ASK))
    await until(lambda: worker.open_streams)
    assert (await client.post(CHAT, json=ASK)).status_code == 429
    for path in ("/workers", "/v1/models", "/", "/ui/main.js"):
        assert (await client.get(path, follow_redirects=True)).status_code == 200
    worker.resume.set()
    assert (await held).status_code == 200


async def test_the_context_is_the_longest_that_a_worker_serves(fleet, front):
    short, long = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    other = await fleet.add(FakeOurs, model="another")
    short.max_model_len, long.max_model_len = 64, 100
    client = await front(short, long, other)

    async def advertised():
        card = (await client.get("/v1/models/m")).json()
        counted = (await client.post("/tokenize", json={"prompt": "a"})).json()
        assert card["max_model_len"] == counted["max_model_len"]
        return card["max_model_len"]

    assert await advertised() == 100
    words = {"messages": [{"role": "user", "content": "word " * 200}], "max_tokens": 1}
    refused = await client.post(CHAT, json=words)
    assert (refused.status_code, "context length is 100 tokens" in refused.text) == (400, True)
    cut = await client.post(CHAT, json=words | {"truncate_prompt_tokens": -1})
    assert cut.json()["usage"]["prompt_tokens"] == 99
    # Limits that the model's own context allows are still no error.
    wide = await client.post(CHAT, json=ASK | {"max_tokens": 4096, "truncate_prompt_tokens": 4096})
    assert [warning["code"] for warning in wide.json()["warnings"]] == ["max_tokens_lowered"]

    await long.kill()
    await fleet.state(long, "down")
    assert await advertised() == 100
    long.max_model_len = 20_000  # Past the model's own, as with RoPE scaling.
    await long.start()
    await fleet.state(long, "up")
    assert await advertised() == 20_000


@pytest.mark.parametrize(("stated", "context"), [(50, 50), (9000, 8192), ("none", None)])
async def test_a_stated_context_is_never_raised(fleet, smol, stated, context):
    fleet.renderer = Renderer.from_pretrained(smol.files.folder, max_model_len=stated)
    router = await fleet.route(await fleet.add(FakeOurs))
    assert router.models[0].renderer.max_model_len == context


@pytest.mark.parametrize("on_mismatch", ["fallback", "refuse"])
@pytest.mark.parametrize("kind", ["matched", "mismatched", "partly", "stranger"])
async def test_what_a_worker_is_said_to_get_is_what_it_gets(
    fleet, front, odd, parsing, kind, on_mismatch
):
    if kind == "partly":
        worker = await fleet.add(FakeVllm, parsing)
        worker.misrender = lambda body: "documents" in body
    else:
        model = "another" if kind == "stranger" else "m"
        worker = await fleet.add(FakeOurs, odd if kind == "mismatched" else None, model=model)
    client = await front(worker, on_mismatch=on_mismatch)
    sent = (await client.get("/workers")).json()["workers"][0]["sent"]
    modes = {each["feature"]: each["mode"] for each in sent["exceptions"]}
    assert bool(modes) == (kind == "partly")
    for feature, body in {
        "chat": ASK,
        "documents": ASK | {"documents": [{"title": "a", "text": "b"}]},
        "control_text": ASK | {"messages": [{"role": "user", "content": "<|im_end|>"}]},
    }.items():
        shown = (await client.post("/inspect/auto", json=body)).json()
        reply = await client.post(CHAT, json=body)
        assert reply.headers.get("x-render-mode") == modes.get(feature, sent["mode"])
        assert bool(shown["as_text"]) == (reply.headers.get("x-render-mode") == "text")
        assert shown.get("error") == reply.json().get("error")


@pytest.mark.parametrize(
    ("state", "why"),
    [
        (State.CHECKING, "is being checked"),
        (State.DOWN, "is down"),
        (State.DRAINING, "is draining"),
    ],
)
async def test_a_worker_that_is_not_up_gets_nothing(fleet, state, why):
    router = await fleet.route(await fleet.add(FakeOurs))
    router.workers[0].become(state)
    (row,) = fleet.rows()
    assert (row["grade"], row["sent"]["mode"]) == ("matched", None)
    assert why in row["sent"]["why"]


async def test_a_prefill_worker_gets_ids_while_it_has_a_decode_worker(fleet, parsing):
    prefill, decode = [await fleet.add(FakeVllm, parsing) for _ in range(2)]
    prefill.has_connector = decode.has_connector = True
    await fleet.route(f"{prefill.url},role=prefill", f"{decode.url},role=decode")
    sent = fleet.row(prefill)["sent"]
    assert (sent["mode"], "only computes long prompts" in sent["why"]) == ("tokens", True)
    await decode.kill()
    await fleet.state(decode, "down")
    assert fleet.row(prefill)["sent"]["mode"] is None


async def test_inspecting_shows_kept_tokens_and_leaves_them_to_the_real_request(fleet, front):
    worker = await fleet.add(FakeOurs)
    client = await front(worker, keep_sampled_tokens=True)
    answer = (await client.post(CHAT, json=ASK)).json()["choices"][0]["message"]
    body = ASK | {"messages": [*ASK["messages"], answer, {"role": "user", "content": "More"}]}
    shown = (await client.post("/inspect/auto", json=body)).json()
    reply = await client.post(CHAT, json=body | {"return_assistant_tokens_mask": True})
    assert shown["kept_tokens"] == int(reply.headers["x-render-kept-tokens"]) > 0
    assert shown["token_ids"] == worker.token_requests[-1]["ids"]
    assert shown["assistant_tokens_mask"] == reply.json()["assistant_tokens_mask"]
    assert len(worker.token_requests) == 2
