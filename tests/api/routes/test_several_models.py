"""Every route goes by the model that its request names."""

import asyncio
import dataclasses
import json
import random
from types import SimpleNamespace

import httpx
import pytest

from render_serve.api import bodies
from render_serve.api.app import create_app
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.dialects.tokens.writer import MODEL_HEADER
from render_serve.protocol.errors import RenderError
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import load, say, write_model
from tests.support.conversations import CHAT, PATHS, Talk, outcome, serve
from tests.support.scripted_engine import HANG, ScriptedEngine, request_with

MESSAGES = [say("system", "Be brief."), say("user", "Grüße!")]
OUTPUT = {"choices": [{"index": 0, "token_ids": [3000, 3001], "finish_reason": "length"}]}
ASKS = {
    CHAT: {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Grüße!"},
    "/v1/responses": {"input": MESSAGES},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 5},
}
BODIES = {
    **ASKS,
    **{f"{path}/render": body for path, body in ASKS.items()},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": [3000, 3001]},
    f"{CHAT}/derender": {"generate_response": OUTPUT},
    "/v1/completions/derender": {"generate_responses": [OUTPUT]},
    "/inference/v1/generate": {"token_ids": [7, 8], "output_mode": "text"},
    "/_resource_governor/truncate": {"messages": MESSAGES},
    f"/inspect{CHAT}": {"messages": MESSAGES},
}


def adapter_of(model, name):
    return dataclasses.replace(model, names=(name,), parent=model.base)


@pytest.fixture
def models(smol, granite):
    second = granite.with_context(999)
    second.sampling_defaults = {"temperature": 0.25}
    return [smol.served_as("smol"), second.served_as("org/granité", "g")]


def front(models, role="router", refresh=None, **options):
    engine = None if role == "renderer" else ScriptedEngine(respond=lambda _: [3000, 3001])
    service = Service(
        role=role,
        options=ServerOptions(**options),
        models=models,
        engine=engine,
        refresh_models=refresh,
    )
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)))

    def post(path, headers=None, **fields):
        return client.post(f"http://test{path}", json=BODIES[path] | fields, headers=headers)

    async def get(path):
        return (await client.get(f"http://test{path}")).json()

    return SimpleNamespace(post=post, get=get, engine=engine)


def steady(value):
    """Without what differs from one reply to the next."""
    if isinstance(value, dict):
        fleeting = ("id", "request_id", "created", "created_at", "completed_at")
        return {key: steady(item) for key, item in value.items() if key not in fleeting}
    return list(map(steady, value)) if isinstance(value, list) else value


async def test_each_route_answers_as_a_server_of_that_model_alone_does(models):
    async def seen(server, path, **fields):
        reply = await server.post(path, **fields)
        assert reply.status_code == 200, reply.text
        engine = server.engine
        sent = [(r.token_ids.tolist(), r.sampling, r.fingerprint, r.model) for r in engine.requests]
        result = (
            steady(reply.json())
            if reply.content
            else (engine.truncated_model, engine.truncations[-1])
        )
        engine.requests.clear()
        return result, sent

    both, first, second = front(models), front(models[:1]), front(models[1:])
    for path in BODIES:
        expected = await seen(first, path), await seen(second, path)
        assert expected[0] != expected[1]
        assert (await seen(both, path), await seen(both, path, model="org/granité")) == expected


async def test_an_unknown_name_is_404_in_each_apis_shape_but_not_for_a_lone_model(models):
    both, lone = front(models), front(models[:1])
    for path in BODIES:
        reply = await both.post(path, model="other")
        assert reply.status_code == 404
        assert reply.json()["error"]["message"].endswith("use smol, org/granité, g")
        assert (reply.json().get("type") == "error") == path.startswith("/v1/messages")
        assert (await both.post(path, model=["g"])).status_code == 400
        reaches_weights = path in ASKS or path.endswith(("generate", "truncate"))
        assert (await lone.post(path, model="other")).status_code == (
            404 if reaches_weights else 200
        )


async def test_derender_goes_by_the_request_inside_it(models, granite):
    reply = await front(models).post(f"{CHAT}/derender", chat_request={"model": "g", **ASKS[CHAT]})
    assert reply.json()["choices"][0]["message"]["content"] == granite.tokenizer.decode(
        [3000, 3001]
    )


@pytest.mark.parametrize(
    ("stated", "fields", "expected"),
    [
        ("org/granit%C3%A9", {"model": "acme"}, (1, "acme")),
        ("g", {"model": "smol"}, (1, "smol")),  # An adapter has another model's name.
        ("g", {}, (1, "org/granité")),
        ("g", {"model": "g:acme"}, (1, "acme")),
        ("unknown", {"model": "g"}, (1, "org/granité")),
        ("unknown", {"model": "acme"}, None),
        ("unknown", {}, None),
        ("", {"model": "g:acme"}, (1, "acme")),
        ("", {"model": "g", "lora_path": "acme"}, (1, "acme")),
    ],
)
async def test_the_render_service_takes_an_adapter_on_trust(models, stated, fields, expected):
    reply = await front(models, "renderer").post(f"{CHAT}/render", {MODEL_HEADER: stated}, **fields)
    if expected is None:
        assert reply.status_code == 404
    else:
        digest = models[expected[0]].manifest.digest
        assert (reply.json()["fingerprint"], reply.json()["model"]) == (digest, expected[1])


async def test_the_header_does_not_bind_a_lone_model_or_a_router(models):
    lone = await front(models[:1], "renderer").post(f"{CHAT}/render", {MODEL_HEADER: "unknown"})
    routed = await front(models).post(CHAT, {MODEL_HEADER: "g"}, model="smol")
    assert lone.json()["model"] == routed.json()["model"] == "smol"


async def test_every_way_to_name_an_adapter_reaches_it_or_is_refused(models):
    server = front([*models, adapter_of(models[1], "acme"), adapter_of(models[1], "b")])
    for path in (CHAT, "/inference/v1/generate"):
        for name, lora in (
            ("acme", None),
            ("g:acme", None),
            ("g", "acme"),
            (None, "acme"),
            ("acme", "acme"),
        ):
            assert (await server.post(path, model=name, lora_path=lora)).json()["model"] == "acme"
            sent = server.engine.requests.pop()
            assert (sent.model, sent.adapter) == ("org/granité", "acme")
        for fields, status, param in (
            ({"model": "smol:acme"}, 404, "model"),
            ({"model": "g:"}, 404, "model"),
            ({"model": "g:smol"}, 404, "model"),
            ({"model": "g", "lora_path": "none"}, 404, "lora_path"),
            ({"model": "b", "lora_path": "acme"}, 400, "lora_path"),
            ({"lora_path": ["acme"]}, 400, "lora_path"),
            ({"lora": [{"id": 0, "scale": 1}]}, 400, "lora"),
            ({"lora_request": {"lora_name": "acme"}}, 400, "lora_request"),
        ):
            reply = await server.post(path, **fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
        assert not server.engine.requests


async def test_a_render_says_that_it_drops_an_adapters_number(models):
    reply = await front(models).post(f"{CHAT}/render", lora=[{"id": 0, "scale": 1}])
    assert [warning["param"] for warning in reply.json()["warnings"]] == ["lora"]


async def test_the_workers_are_asked_once_before_a_404(models):
    loading = ["acme", "more", "card"]

    async def refresh():
        models.append(adapter_of(models[0], loading.pop(0)))

    server = front(models, refresh=refresh)
    assert (await server.post(CHAT, model="acme")).status_code == 200
    assert (await server.post(CHAT, model="acme")).status_code == 200
    assert (await server.post(CHAT, model="other")).status_code == 404
    assert loading == ["card"]
    assert (await server.get("/v1/models/card"))["parent"] == "smol"


async def test_the_status_routes_show_every_model(models):
    server = front([*models, adapter_of(models[1], "acme")])
    cards = (await server.get("/v1/models"))["data"]
    assert [(card["id"], card["parent"], card["max_model_len"]) for card in cards] == [
        ("smol", None, 8192),
        ("org/granité", None, 999),
        ("g", None, 999),
        ("acme", "org/granité", 999),
    ]
    listed = [(model.base, model.manifest.digest) for model in models]
    for query, expected in (("", listed[0]), ("?model=g", listed[1]), ("?model=acme", listed[1])):
        info = await server.get(f"/server_info{query}")
        assert (info["model"], info["render_fingerprint"]["digest"]) == expected
        assert [(each["model"], each["fingerprint"]) for each in info["models"]] == listed
    assert (await server.get("/server_info?model=other"))["error"]["code"] == 404


async def test_a_stalled_model_leaves_places_for_the_other(models):
    server = front([*models, adapter_of(models[0], "acme")], max_requests=8)
    server.engine.respond = lambda request: HANG if request.model == "smol" else [3000]
    stalled, refused = [], []
    for name in ("smol", "acme") * 5:
        call = asyncio.ensure_future(server.post(CHAT, model=name))
        while not call.done() and server.engine.waiting == len(stalled):
            await asyncio.sleep(0)
        (refused if call.done() else stalled).append(call)
    assert [call.result().status_code for call in refused] == [429] * 4
    assert (await server.post(CHAT, model="g")).status_code == 200
    for call in stalled:
        call.cancel()
    await asyncio.gather(*stalled, return_exceptions=True)
    server.engine.say([3000])
    assert (await server.post(CHAT, model="smol")).status_code == 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def one_try(monkeypatch):
    """A slow machine would start a render again, and the second try reuses the first's work."""

    async def at_once(work, is_slow=False):
        return work()

    for module in ("service", "bodies"):
        monkeypatch.setattr(f"render_serve.api.{module}.offload", at_once)


def naming(raw, name, style):
    """`decoy` has another model's name where a guess looks first."""
    field = b'"model": %b' % json.dumps(name).encode()
    if style == "last":
        return raw[:-1] + b"," + field + b"}"
    decoy = b'"metadata": {"model": "%b"},' % (b"b" if name == "a" else b"a")
    return raw.replace(b"{", b"{" + decoy * (style == "decoy") + field + b",", 1)


async def prepared_by(service, path, raw):
    try:
        return await service.prepare(request_with(raw), path, "render")
    except RenderError as error:
        return error


@pytest.mark.parametrize(
    "style", [pytest.param(s, marks=pytest.mark.slow) for s in ("first", "last")] + ["decoy"]
)
@pytest.mark.usefixtures("one_try")
async def test_one_conversation_sent_to_each_model_in_turn_is_exact_and_reused(folder, style):
    templates = {"uncached": "able", "a": "able", "b": "nine"}
    ours, plain = (
        {
            n: load(folder, TEMPLATES[t], cache=cache and n != "uncached")
            for n, t in templates.items()
        }
        for cache in (True, False)
    )
    models = [renderer.served_as(name) for name, renderer in ours.items()]
    service = Service(role="renderer", options=ServerOptions(max_json_depth=64), models=models)
    alone = {name: load(folder, TEMPLATES[templates[name]]) for name in "ab"}
    rng, reused = random.Random(style), 0
    for path in PATHS:
        talk, earlier = Talk(style, path), {}
        for _ in range(8):
            step = talk.step().replace(b'"model": "m",', b"").replace(b'"model":"m",', b"")
            for name in rng.sample(list(ours), 3):
                raw = naming(step, name, style)
                got = await prepared_by(service, path, raw)
                assert outcome(got) == outcome(serve(plain[name], path, raw))
                if name in alone and not isinstance(got, RenderError):
                    pair = got, serve(alone[name], path, raw)
                    items = [(p.body.json.get("messages") or p.body.json["input"])[0] for p in pair]
                    kept = [a is b for a, b in zip(items, earlier.get(name, (0, 0)), strict=True)]
                    assert kept[0] == kept[1]
                    assert (
                        got.rendered[0].stats.cached_tokens
                        == pair[1].rendered[0].stats.cached_tokens
                    )
                    earlier[name], reused = items, reused + kept[0]
    assert reused > 15


@pytest.mark.parametrize("style", ["first", "last"])
@pytest.mark.usefixtures("one_try")
async def test_a_body_is_parsed_once_where_clients_put_the_name(folder, monkeypatch, style):
    parses, parse = [], bodies.parse_body
    monkeypatch.setattr(bodies, "parse_body", lambda *args: parses.append(1) or parse(*args))
    models = [load(folder, TEMPLATES["able"]).served_as(name) for name in ("a", "é")]
    service = Service(role="renderer", options=ServerOptions(), models=models)
    body = {"messages": [say("user", 'Is "model": "a" JSON? ' * 500) | {"model": "gpt"}]}
    raw = naming(json.dumps(body).encode(), "é", style)
    assert (await prepared_by(service, CHAT, raw)).model is models[1]
    assert len(parses) == 1


async def test_a_lone_models_render_reply_keeps_an_unknown_name(models):
    """It may be an adapter's, and the reply may be posted to a router as it is."""
    reply = await front(models[:1], "renderer").post(f"{CHAT}/render", model="acme")
    assert (reply.json()["model"], reply.json()["fingerprint"]) == (
        "acme",
        models[0].manifest.digest,
    )
