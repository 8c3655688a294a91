"""LoRA adapters before stand-ins. `test_real_adapters.py` has the real engines."""

import asyncio
import contextvars
import json
import logging

import pytest

from render_serve.backends.listing import MOST_CARDS, cards_in, read_listing
from render_serve.backends.llamacpp import LlamaCpp
from render_serve.backends.ours import Ours
from render_serve.backends.trtllm import Trtllm
from render_serve.router.pool import names as pool_names
from tests.support.fake_sglang import FakeSglang
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT, GENERATE, FakeOurs, continuation, error
from tests.support.fleet import ids_request, tokens_of, until

ASK = {"messages": [{"role": "user", "content": "Hello " * 40}], "max_tokens": 2}
NEVER = 3600  # As the health interval.


class WithAdapters:
    def __init__(self, renderer, model="m", adapters=()):
        super().__init__(renderer, model)
        self.adapters, self.listings = list(adapters), 0

    def status(self):
        routes = super().status()
        routes["/v1/models"]["data"] += [
            {"id": name, "root": f"/{name}", "parent": self.model} for name in self.adapters
        ]
        return routes

    async def _handle(self, request):
        self.listings += request.path == "/v1/models"
        return await super()._handle(request)


class Vllm(WithAdapters, FakeVllm):
    async def post(self, request, body):
        if body.get("model") not in (None, self.model, *self.adapters):
            return error(404, "The model does not exist.")
        return await super().post(request, body)


class Sglang(WithAdapters, FakeSglang):
    pass


def vouched(*workers):
    """As flags that spare the router its probes, which are most of a test's time."""
    return [f"{worker.url},digest={worker.renderer.digest}" for worker in workers]


async def listed(client):
    cards = (await client.get("/v1/models")).json()["data"]
    return {card["id"]: card.get("parent") for card in cards}


async def test_an_adapter_goes_as_ids_to_the_workers_that_have_it(fleet, front, smol):
    plain = await fleet.add(Vllm)
    vllm, sglang = [await fleet.add(kind, adapters=["acme"]) for kind in (Vllm, Sglang)]
    client = await front(*vouched(plain, vllm, sglang), policy="round-robin")
    assert await listed(client) == {"m": None, "alias": None, "acme": "m"}
    assert [row["adapters"] for row in fleet.rows()] == [[], ["acme"], ["acme"]]
    ids = smol.render(ASK).token_ids
    tokens = {"token_ids": ids, "sampling_params": {"max_tokens": 2}}
    for path, body in [(CHAT, ASK), (GENERATE, tokens)] * 2:
        reply = await client.post(path, json={"model": "acme", **body})
        assert reply.headers["x-render-mode"] == "tokens"
        assert path == GENERATE or reply.json()["model"] == "acme"
    assert not plain.token_requests
    assert [(sent["model"], sent["ids"]) for sent in vllm.token_requests] == [("acme", ids)] * 2
    assert [sent["lora_path"] for sent in sglang.token_requests] == ["acme"] * 2
    for _ in range(3):
        await client.post(CHAT, json={"model": "m", **ASK})
    assert vllm.token_requests[-1]["model"] == "m"
    assert "lora_path" not in sglang.token_requests[-1]


@pytest.mark.parametrize(("kind", "name"), [(Vllm, "acme"), (Sglang, "m:acme")])
async def test_text_names_the_adapter_as_the_engine_does(fleet, front, kind, name):
    worker = await fleet.add(kind, adapters=["acme"])
    client = await front(worker.url + ",digest=other")
    await client.post(CHAT, json={"model": "acme", **ASK})
    assert json.loads(worker.text_requests[-1])["model"] == name


async def test_text_for_an_unloaded_adapter_goes_to_a_worker_that_still_has_it(fleet, front):
    first, second = [await fleet.add(Vllm, adapters=["acme"]) for _ in range(2)]
    targets = (worker.url + ",digest=other" for worker in (first, second))
    client = await front(*targets, health_interval=NEVER, policy="round-robin")
    first.adapters = []
    first.faults.append(404)
    reply = await client.post(CHAT, json={"model": "acme", **ASK})
    assert (reply.status_code, reply.headers["x-render-worker"]) == (200, second.url)
    await until(lambda: fleet.row(first)["adapters"] == [])
    second.faults.append(404)  # As for a route that it lacks.
    reply = await client.post(CHAT, json={"model": "acme", **ASK})
    assert (reply.status_code, reply.headers["x-render-worker"]) == (404, second.url)


async def test_each_adapter_has_its_own_hits(fleet):
    worker = await fleet.add(Vllm, adapters=["a", "b"])
    router, hits = await fleet.route(*vouched(worker)), []
    for adapter in (None, "a", "b", "a", None):
        before = router.workers[0].hits.predicted
        await fleet.served_by(ids_request(range(100, 165), adapter=adapter))
        hits.append(router.workers[0].hits.predicted - before)
    assert hits == [0, 0, 0, 64, 64]


async def test_a_stream_fails_over_to_a_worker_with_its_adapter(fleet):
    first, second = [await fleet.add(Vllm, adapters=["acme"]) for _ in range(2)]
    plain = await fleet.add(Vllm)
    first.faults.append((2, "cut"))
    router = await fleet.route(*vouched(first, plain, second), policy="round-robin")
    tokens = await tokens_of(await router.generate(ids_request(adapter="acme")))
    assert tokens == continuation([5, 6, 7], 6)
    assert [sent["model"] for sent in second.token_requests] == ["acme"]


async def test_adapters_come_and_go_without_a_new_inspection(fleet, front):
    worker = await fleet.add(Vllm)
    client, router = await front(*vouched(worker)), fleet.router
    inspected = router.workers[0].known.backend
    worker.adapters = ["late"]
    await until(lambda: router.models[-1].adapter == "late")
    worker.adapters = []
    await until(lambda: len(router.models) == 1)
    assert (await client.post(CHAT, json={"model": "late", **ASK})).status_code == 404
    assert router.workers[0].known.backend is inspected


async def test_a_change_takes_effect_before_the_next_check(fleet, front):
    worker = await fleet.add(Vllm)
    client = await front(worker, health_interval=NEVER)
    probes, worker.adapters = worker.rendered, ["late"]
    assert (await client.post(CHAT, json={"model": "late", **ASK})).status_code == 200
    worker.adapters = []
    reply = await client.post(CHAT, json={"model": "late", **ASK})
    assert (reply.status_code, reply.json()["error"]["param"]) == (404, "model")
    assert worker.rendered == probes > 0


async def test_unknown_names_share_one_question_to_each_worker(fleet):
    worker = await fleet.add(Vllm)
    router = await fleet.route(*vouched(worker), health_interval=NEVER)
    before = worker.listings
    await asyncio.gather(*(router.refresh_models() for _ in range(50)))
    assert worker.listings == before + 1


async def test_the_shared_question_belongs_to_no_request(fleet):
    """Or the log would put one caller's request ID on every adapter that it finds."""
    caller, seen = contextvars.ContextVar("caller", default=None), []
    router = await fleet.route(*vouched(await fleet.add(Vllm)), health_interval=NEVER)

    async def listing():
        seen.append(caller.get())

    router.workers[0].known.backend.listing = listing
    caller.set("first")
    await router.refresh_models()
    assert seen == [None]


async def test_unknown_names_have_long_lists_read_less_often(fleet, monkeypatch):
    monkeypatch.setattr(pool_names, "_CARDS_PER_S", 1 / NEVER)
    worker = await fleet.add(Vllm, adapters=["a"])
    router = await fleet.route(*vouched(worker), health_interval=NEVER)
    before = worker.listings
    for _ in range(3):
        await router.refresh_models()
    assert worker.listings == before + 1


async def test_a_worker_that_is_being_checked_is_asked_too(fleet):
    worker = await fleet.add(Vllm)
    router = await fleet.route(*vouched(worker), health_interval=NEVER)
    worker.stalled_path, worker.adapters = "/health", ["late"]
    router.workers[0].doubt("a request failed")
    await router.refresh_models()
    assert router.models[-1].adapter == "late"


async def test_an_adapter_stays_listed_while_its_worker_is_down(fleet, front):
    plain, worker = await fleet.add(Vllm), await fleet.add(Vllm, adapters=["acme"])
    client = await front(*vouched(plain, worker))
    await worker.kill()
    await fleet.state(worker, "down")
    assert (await client.post(CHAT, json={"model": "acme", **ASK})).status_code == 503
    assert not plain.token_requests


async def test_an_adapter_shares_the_outage_of_a_model_that_has_no_worker(fleet, front, tmp_path):
    worker, file = await fleet.add(Vllm, adapters=["acme"]), tmp_path / "workers"
    file.write_text(*vouched(worker))
    client = await front(worker_file=str(file))
    file.write_text("none")  # As when the last pod leaves its Service.
    await until(lambda: not fleet.rows())
    assert (await client.post(CHAT, json={"model": "acme", **ASK})).status_code == 503
    worker.adapters = []
    file.write_text(*vouched(worker))
    await fleet.state(worker, "up")
    assert (await client.post(CHAT, json={"model": "acme", **ASK})).status_code == 404


@pytest.mark.parametrize("names", [("m", "alias"), ("alias", "m")])
async def test_an_alias_that_is_an_adapter_never_reaches_the_base_again(fleet, front, names):
    worker = await fleet.add(Vllm, adapters=["other"])
    client = await front(*vouched(worker), names=names)
    worker.adapters = ["alias", "other"]
    await until(lambda: len(fleet.row(worker)["adapters"]) == 2)
    for name in ("alias", "m", "other"):
        assert (await client.post(CHAT, json={"model": name, **ASK})).json()["model"] == name
        assert worker.token_requests[-1]["model"] == name
    assert await listed(client) == {"m": None, "alias": "m", "other": "m"}
    assert fleet.row(worker)["model"] == fleet.router.report()["models"][0]["name"] == "m"
    worker.adapters = []
    await until(lambda: len(fleet.router.models) == 1)
    assert (await client.post(CHAT, json={"model": "alias", **ASK})).status_code == 404


@pytest.mark.parametrize(("kind", "key"), [(Vllm, "model"), (Sglang, "lora_path")])
async def test_the_router_s_model_may_be_a_worker_s_adapter(fleet, kind, key):
    worker = await fleet.add(kind, model="base", adapters=["m", "other"])
    router = await fleet.route(*vouched(worker))
    await fleet.served_by(ids_request())
    assert worker.token_requests[-1][key] == "m"
    assert len(router.models) == 1
    worker.adapters = []
    await until(lambda: fleet.row(worker)["grade"] == "other_model")


async def test_a_name_that_two_models_have_stays_with_the_first(fleet, front, smol, caplog):
    first = await fleet.add(Vllm, adapters=["acme"])
    second = await fleet.add(Vllm, model="n", adapters=["acme"])
    with caplog.at_level(logging.WARNING):
        client = await front(*vouched(second, first), added=[smol.served_as("n")])
    assert await listed(client) == {"m": None, "alias": None, "n": None, "acme": "m"}
    assert "have the name of another model" in caplog.text
    for _ in range(2):
        reply = await client.post(CHAT, json={"model": "acme", **ASK})
        assert reply.headers["x-render-worker"] == first.url


async def test_sglang_keeps_its_place_and_its_evicted_adapters(fleet):
    worker = await fleet.add(Sglang, adapters=["a"])
    worker.info = {"max_host_loras": 1}
    await fleet.route(*vouched(worker))
    worker.model, worker.adapters = "/checkpoints/step-2", ["b"]  # As after an update of weights.
    await until(lambda: fleet.row(worker)["adapters"] == ["a", "b"])
    assert await fleet.served_by(ids_request(adapter="a")) == worker.url


@pytest.mark.parametrize(
    ("cards", "names", "adapters"),
    [
        ([{"id": "a", "parent": "m"}, {"id": "m"}], ("m",), {"a": None}),
        ([{"id": "m"}, {"id": "a", "parent": "org/base", "root": "/a"}], ("m",), {"a": "/a"}),
        ([{"id": "m"}, {"id": "m", "parent": "m"}], (), {"m": None}),
        ([{"id": "m"}, {"id": "n"}, {"id": "a", "parent": "n"}], ("m", "n", "a"), {}),
        ([{"id": "m"}, {"id": 1, "parent": "m"}, {"id": "x" * 2000, "parent": "m"}, 7], ("m",), {}),
    ],
)
def test_cards_are_read_as_a_base_and_its_adapters(cards, names, adapters):
    assert read_listing(cards_in({"data": cards})) == (names, adapters)


@pytest.mark.parametrize("kind", [LlamaCpp, Ours, Trtllm])
def test_an_engine_whose_calls_name_no_adapter_has_none(kind):
    backend = kind(None, "", {}, [{"id": "m"}, {"id": "a", "parent": "m"}])
    assert not backend.adapters


def test_a_listing_is_bounded():
    cards = [{"id": "m"}, *({"id": f"a{n}", "parent": "m"} for n in range(2 * MOST_CARDS))]
    assert len(read_listing(cards_in({"data": cards})).adapters) == MOST_CARDS - 1


async def test_only_our_workers_that_report_an_adapter_get_its_ids_and_truncations(fleet):
    older, tuned = await fleet.add(FakeOurs), await fleet.add(FakeOurs, adapters={"acme": "1f"})
    router = await fleet.route(older, tuned, policy="round-robin")
    asked = ids_request(adapter="acme")
    assert [await fleet.served_by(asked) for _ in range(2)] == [tuned.url] * 2
    assert [body["model"] for body in tuned.token_requests] == ["acme"] * 2
    for model in ("acme", "alias", "gone"):
        await router.truncate_cache(asked.token_ids, 0, None, model)
    freed = [[body.get("adapter") for body, _ in worker.truncations] for worker in (older, tuned)]
    assert freed == [[None], ["acme", None]]
