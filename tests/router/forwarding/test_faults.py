"""Real workers and a real router, disturbed under load."""

import asyncio
import contextlib
import json
import signal

import httpx
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Server

pytestmark = pytest.mark.slow

OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TOKENS = 150
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 1.5, "min_tokens": 100},
    {"temperature": 0, "repetition_penalty": 1.3, "logprobs": True},
    {"temperature": 0.05, "top_k": 4, "seed": 7},
    {"temperature": 0, "structured_outputs": {"regex": "([a-z]{2,9}, ){400}"}},
]


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    def start(self, role, *flags, port=None):
        if role == "worker":
            flags = ("--dtype=float32", "--threads=1", "--kv-cache-memory-bytes=64MiB", *flags)
        server = Server(role, self.folder, *flags, port=port)
        self.stack.callback(server.stop)
        return server

    def route(self, workers, *flags):
        self.router = self.start("router", *(f"--worker={w.url}" for w in workers), *flags).wait()
        self.client = httpx.AsyncClient(base_url=self.router.url, timeout=200)

    async def until(self, worker, condition):
        async with asyncio.timeout(200):
            while True:
                rows = (await self.client.get("/workers")).json()["workers"]
                if condition(row := next(row for row in rows if row["url"] == worker.url)):
                    return row
                await asyncio.sleep(0.02)

    async def failovers(self):
        lines = (await self.client.get("/metrics")).text.splitlines()
        return next(
            float(x.split()[1])
            for x in lines
            if x.startswith("render_serve_router_failovers_total")
        )

    async def chat(self, number, max_tokens=TOKENS, on_token=lambda worker: None):
        """The text, the usage and how it was served. Any error fails the test."""
        body = {
            "messages": [{"role": "user", "content": f"Question {number}"}],
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **SAMPLING[number % len(SAMPLING)],
        }
        text, chunk = "", None
        async with self.client.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert reply.status_code == 200, await reply.aread()
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    if words := "".join(c["delta"].get("content") or "" for c in chunk["choices"]):
                        text += words
                        on_token(reply.headers["x-render-worker"])
        usage = chunk["usage"]
        return (text, usage["prompt_tokens"], usage["completion_tokens"]), reply.headers


@pytest.fixture
async def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(write_checkpoint(tmp_path / "tiny", tokenizer=True), stack)
        yield cluster
        await cluster.client.aclose()


def is_up(row):
    return row["state"] == "up"


async def test_outputs_are_unchanged_when_workers_are_killed_frozen_and_restarted(cluster):
    first, second = cluster.start("worker"), cluster.start("worker")
    cluster.route([first, second], "--health-timeout=2", "--outage-wait=60", "--policy=round-robin")

    async def run(victim=None, sent=None):
        for worker in (first, second):
            await cluster.until(worker, is_up)
        moved, begun = await cluster.failovers(), set()

        def watch(number):
            def on_token(url):
                if victim and url == victim.url and number not in begun:
                    begun.add(number)
                    if len(begun) == len(SAMPLING):  # Each kind of sampling is under way there.
                        victim.process.send_signal(sent)

            return on_token

        replies = await asyncio.gather(*(cluster.chat(n, on_token=watch(n)) for n in range(10)))
        assert victim is None or await cluster.failovers() > moved
        return [output for output, _ in replies]

    expected = await run()
    assert {tokens for _, _, tokens in expected} == {TOKENS}
    assert await run(first, signal.SIGKILL) == expected
    first.stop()
    first = cluster.start("worker", port=first.port)
    assert await run(second, signal.SIGSTOP) == expected
    second.process.send_signal(signal.SIGCONT)
    assert await run(first, signal.SIGKILL) == expected
    row = await cluster.until(second, lambda row: not any(row["load"].values()))
    assert row["cache"]["source"] == "events"


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_worker_that_returns_with_another_template_serves_no_old_ids(cluster, noticed):
    """Unless it is `noticed`, the load pauses for the restart, and only a 409 can reveal it."""
    changing, steady = cluster.start("worker"), cluster.start("worker")
    cluster.route([changing, steady], "--health-interval=600", "--policy=round-robin")
    for worker in (changing, steady):
        await cluster.until(worker, is_up)
    served = []

    @contextlib.asynccontextmanager
    async def load():
        async def client(number):
            while running:
                output, headers = await cluster.chat(5 * number, 20)
                served.append((output[1], headers["x-render-worker"], headers["x-render-mode"]))
                await asyncio.sleep(0.2)

        running = True
        async with asyncio.TaskGroup() as clients:
            for number in range(4):
                clients.create_task(client(number))
            yield
            running = False

    async def more(count):
        goal = len(served) + count
        while len(served) < goal:
            await asyncio.sleep(0.05)

    async with load():
        await more(12)
    assert changing.url in {url for _, url, _ in served}
    async with load() if noticed else contextlib.nullcontext():
        await asyncio.sleep(0.1)
        changing.stop()
        flags = "--access-log", "--chat-template", OTHER_TEMPLATE
        changed = await asyncio.to_thread(cluster.start("worker", *flags, port=changing.port).wait)
    async with load():
        row = await cluster.until(changed, lambda row: row["grade"] == "mismatched" and is_up(row))
        await more(12)
        steady.process.terminate()
        await more(16)

    assert "templates" in row["explanation"]
    log = [line for line in changed.log().splitlines() if "/inference/v1/generate" in line]
    statuses = {json.loads(line)["status"] for line in log}
    assert statuses <= {409}
    assert statuses or noticed
    as_ids, as_text = ({n for n, _, mode in served if mode == m} for m in ("tokens", "text"))
    assert as_text
    assert as_ids.isdisjoint(as_text)


async def test_a_new_router_learns_the_caches_and_truncation_frees_them(cluster):
    workers = [cluster.start("worker"), cluster.start("worker")]
    question = {"role": "user", "content": "Count. " + "one two three " * 60}
    messages = [question, {"role": "assistant", "content": "four " * 90}, question]

    async def ask():
        reply = await cluster.client.post(
            "/v1/chat/completions", json={"messages": messages, "max_tokens": 1}
        )
        usage = reply.json()["usage"]
        return reply.headers["x-render-worker"], usage["prompt_tokens_details"]["cached_tokens"]

    cluster.route([workers[1]])
    await cluster.until(workers[1], is_up)
    assert await ask() == (workers[1].url, 0)
    await cluster.client.aclose()
    cluster.route(workers)
    await cluster.until(workers[0], is_up)
    held = await cluster.until(workers[1], lambda row: is_up(row) and row["cache"]["blocks"])
    home, whole = await ask()
    cache = (await cluster.until(workers[1], is_up))["cache"]
    assert (home, cache["hit_rate"]) == (workers[1].url, cache["predicted_hit_rate"])
    assert whole > 450

    body = {"messages": messages, "messages_to_retain": [question]}
    assert (await cluster.client.post("/_resource_governor/truncate", json=body)).is_success
    await cluster.until(workers[1], lambda row: row["cache"]["blocks"] < held["cache"]["blocks"])
    assert 180 < (await ask())[1] < 260
