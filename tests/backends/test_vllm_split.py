"""Prefill and decode on real `vllm serve` processes, with the real NixlConnector between them.

Each kind of server takes each role once. The last test kills one.
"""

import asyncio
import contextlib
import json
import re
import secrets
import zlib

import httpx
import pytest

from render_serve.backends.kv_transfer import read_transfer
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from tests.support.adapters import write_adapter
from tests.support.data import SMOL, model_folder
from tests.support.dialects import CHAT, COMPLETIONS
from tests.support.fleet import ids_request, metric, tokens_of
from tests.support.processes import Server, wait_until
from tests.support.stock_servers import vllm_serve_with_nixl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PAIRS = [("generate", "completions"), ("completions", "rust"), ("rust", "generate")]
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
GREEDY = {"temperature": 0}
BLOCK = 32
PATIENT = 20_000  # As --worker-timeout, since a loaded CPU can take minutes over a prefill leg.
READ_TRANSFER = "render_serve.router.forwarding.prefill.read_transfer"


@pytest.fixture(scope="module")
def folder():
    return model_folder(SMOL, weights=True)


@pytest.fixture(scope="module")
def first_server():
    """Closing it kills that server."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def servers(folder, first_server, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapters") / "acme", folder, seed=0)
    flags = ("--enable-prompt-tokens-details", "--enable-lora", f"--lora-modules=acme={adapter}")
    events = ("--enable-scale-out", "--kv-events-config", json.dumps(EVENTS))
    generate = first_server.enter_context(
        vllm_serve_with_nixl(folder, "kv_producer", *flags, *events)
    )
    with (
        vllm_serve_with_nixl(folder, "kv_consumer", *flags) as completions,
        vllm_serve_with_nixl(folder, "kv_consumer", *flags, *events, rust=True) as rust,
    ):
        yield {"generate": generate, "completions": completions, "rust": rust}


@pytest.fixture
def route(fleet, servers):
    async def route(prefill, decode):
        urls, stated = (servers[prefill], servers[decode]), f"digest={fleet.renderer.digest}"
        targets = f"{urls[0]},role=prefill,{stated}", f"{urls[1]},role=decode,{stated}"
        await fleet.route(*targets, split_min_tokens=64, health_interval=1, worker_timeout=PATIENT)
        return urls

    return route


@pytest.fixture
def prompt(smol, request):
    """Each test has its own, and what follows it depends on its start."""
    code = zlib.crc32(request.node.name.encode())
    text = f"The code is {code}. " + "Nothing else here matters much. " * 20 + "Again, the code is"
    return smol.encoder.encode(text, add_special_tokens=False).ids.tolist()


def gauge(url, name, label=""):
    pattern = rf"^vllm:{name}\{{[^}}]*{label}[^}}]*\}} (\S+)$"
    return sum(map(float, re.findall(pattern, httpx.get(url + "/metrics").text, re.MULTILINE)))


def pulled(url):
    return gauge(url, "prompt_tokens_by_source_total", "external_kv_transfer")


def computed(url):
    return gauge(url, "prompt_tokens_by_source_total", "local_compute")


def unsplit(url, ids, **body):
    """What this server makes of the prompt alone, with nothing cached."""
    body = {"model": "m", "prompt": ids, "max_tokens": 6, "return_token_ids": True, **body}
    body |= GREEDY | {"cache_salt": secrets.token_hex(8)}
    reply = httpx.post(url + COMPLETIONS, json=body, timeout=300).raise_for_status()
    return reply.json()["choices"][0]["token_ids"]


async def eventually(condition):
    await asyncio.to_thread(wait_until, condition, 120)


async def run(fleet, ids, sampling=GREEDY, **fields):
    """The output, and how much of the prompt is said to have been cached."""
    stream = await fleet.router.generate(ids_request(ids, sampling=sampling, **fields))
    deltas = [delta async for delta in stream]
    return [token for delta in deltas for token in delta.token_ids], deltas[-1].cached_tokens


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
async def test_decode_computes_none_of_the_prompt_and_the_output_is_the_same(
    fleet, route, prompt, pair
):
    prefill, decode = await route(*pair)
    before = pulled(decode), computed(decode)
    output, cached = await run(fleet, prompt, cache_salt="salt")
    await eventually(lambda: pulled(decode) == before[0] + len(prompt))
    assert (computed(decode), cached) == (before[1], 0)
    assert output == unsplit(decode, prompt)

    # The next turn finds the pulled blocks on the decode worker, and is not split.
    splits, held = metric("splits_total", outcome="transferred"), len(prompt) // BLOCK * BLOCK
    _, cached = await run(fleet, prompt + output, cache_salt="salt")
    assert cached >= held
    assert metric("splits_total", outcome="transferred") == splits

    # A long one is, and both workers use what they have.
    longer = prompt + prompt[::-1]
    assert await run(fleet, longer, cache_salt="salt") == (unsplit(prefill, longer), held)
    assert metric("splits_total", outcome="transferred") == splits + 1


async def test_the_output_does_rest_on_the_pulled_blocks(fleet, route, prompt, monkeypatch):
    """So the comparison above can fail."""
    _, decode = await route(*PAIRS[0])

    def misread(data):
        reply = json.loads(data)
        blocks = reply["kv_transfer_params"]["remote_block_ids"][0]
        blocks[0] = blocks[1]
        return read_transfer(json.dumps(reply).encode())

    monkeypatch.setattr(READ_TRANSFER, misread)
    assert (await run(fleet, prompt))[0] != unsplit(decode, prompt)


async def test_an_adapter_is_on_both_legs(fleet, route, prompt):
    prefill, decode = await route(*PAIRS[0])
    await run(fleet, prompt)
    before = pulled(decode)
    output, cached = await run(fleet, prompt, adapter="acme")
    await eventually(lambda: pulled(decode) >= before + len(prompt))
    assert (output, cached) == (unsplit(prefill, prompt, model="acme"), 0)
    assert output != unsplit(prefill, prompt)


async def test_one_token_and_a_constraint(fleet, route, prompt):
    _, decode = await route(*PAIRS[2])
    splits = metric("splits_total", outcome="transferred")
    assert (await run(fleet, prompt, max_tokens=1))[0] == unsplit(decode, prompt, max_tokens=1)
    sampling = GREEDY | {"structured_outputs": StructuredOutputs(regex="[xyz]{3}")}
    output, _ = await run(fleet, prompt[1:], sampling)
    assert output == unsplit(decode, prompt[1:], structured_outputs={"regex": "[xyz]{3}"})
    assert metric("splits_total", outcome="transferred") == splits + 2


async def test_blocks_that_decode_refuses_are_freed(fleet, route, prompt):
    prefill, _ = await route(*PAIRS[2])
    abandoned = metric("splits_total", outcome="abandoned")
    with pytest.raises(RenderError, match="logprobs"):
        await run(fleet, prompt, {"logprobs": 21})
    assert metric("splits_total", outcome="abandoned") == abandoned + 1
    # Its gauge moves only when it runs a step. The lease is longer than this waits.
    await eventually(lambda: unsplit(prefill, [5]) and not gauge(prefill, "kv_cache_usage_perc"))


def test_a_chat_through_the_routers_process_with_default_flags_but_timeouts(folder, servers, smol):
    prefill, decode = servers["generate"], servers["completions"]
    text = "Nothing here matters. " * 135 + "What is 2 + 2?"
    chat = {"messages": [{"role": "user", "content": text}]}
    ids = smol.render(chat).token_ids
    workers = f"--worker={prefill},role=prefill", f"--worker={decode},role=decode"
    timeouts = f"--worker-timeout={PATIENT}", "--health-timeout=120"
    with Server("router", folder, "--served-model-name=m", *workers, *timeouts) as router:

        def rows():
            return httpx.get(router.url + "/workers").json()["workers"]

        wait_until(lambda: all(row["state"] == "up" for row in rows()), 300)
        assert [row["grade"] for row in rows()] == ["compatible"] * 2
        before = pulled(decode)
        body = chat | GREEDY | {"max_tokens": 6, "n": 2, "return_token_ids": True}
        body["kv_transfer_params"] = {"do_remote_decode": True}
        reply = httpx.post(router.url + CHAT, json=body, timeout=300).raise_for_status()
    assert reply.headers["x-render-prefill-worker"] == prefill
    assert reply.headers["x-render-worker"] == decode
    assert [warning["param"] for warning in reply.json()["warnings"]] == ["kv_transfer_params"]
    assert [choice["token_ids"] for choice in reply.json()["choices"]] == [
        unsplit(prefill, ids)
    ] * 2
    wait_until(lambda: pulled(decode) >= before + len(ids), 120)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
async def test_after_a_failed_pull_decode_does_it_all(fleet, route, prompt, monkeypatch, pair):
    _, decode = await route(*pair)

    def misread(data):
        reply = json.loads(data)
        reply["kv_transfer_params"]["remote_engine_id"] = "one that has restarted since"
        return read_transfer(json.dumps(reply).encode())

    monkeypatch.setattr(READ_TRANSFER, misread)
    failed = metric("splits_total", outcome="pull_failed")
    assert (await run(fleet, prompt))[0] == unsplit(decode, prompt)
    assert metric("splits_total", outcome="pull_failed") == failed + 1
    assert [(worker.state, worker.failures) for worker in fleet.router.workers] == [("up", 0)] * 2


async def test_prefill_dies_between_the_legs(fleet, route, prompt, first_server, monkeypatch):
    _, decode = await route(*PAIRS[0])
    monkeypatch.setattr(READ_TRANSFER, lambda data: first_server.close() or read_transfer(data))
    failed = metric("splits_total", outcome="pull_failed")
    assert (await run(fleet, prompt))[0] == unsplit(decode, prompt)
    assert metric("splits_total", outcome="pull_failed") == failed + 1
    assert fleet.router.workers[1].failures == 0
    request = ids_request(prompt[1:], sampling=GREEDY)
    assert await tokens_of(await fleet.router.generate(request)) == unsplit(decode, prompt[1:])
