"""Fake workers for benchmarks, in a process of their own."""

import asyncio
import contextlib
import json
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import uvloop
from aiohttp import web

from render_serve import Renderer
from tests.support.fake_workers import DONE, FakeOurs, event

TOKENS = 8  # In each reply.


class Instant(FakeOurs):
    """Keeps nothing. `POST /hold` makes streams stop half way, until `POST /release`."""

    def __init__(self, renderer: Renderer) -> None:
        super().__init__(renderer)
        self.max_model_len = 1 << 20
        self.headers, self.text_requests = deque(maxlen=0), deque(maxlen=0)

    def status(self):
        card = {"id": "m", "object": "model", "owned_by": "vllm", "max_model_len": 1 << 20}
        return super().status() | {"/v1/models": {"object": "list", "data": [card]}}

    def output(self, body, prompt, limit):
        return [1000] * limit

    async def text(self, request, body):
        chunk = event({"choices": [{"index": 0, "delta": {"content": "word"}}]})
        return await self.stream(request, [*[chunk] * TOKENS, DONE])

    async def post(self, request, body):
        if request.path == "/hold":
            self.faults.extend([(TOKENS // 2, "hang")] * body["streams"])
        elif request.path == "/release":
            self.resume.set()
        else:
            return await super().post(request, body)
        return web.Response(text=json.dumps({}))


class Paced(Instant):
    """Its streams never end. Each gets `rate` tokens a second, in steps as from an engine."""

    def __init__(self, renderer: Renderer, rate: float) -> None:
        super().__init__(renderer)
        self._rate = rate
        self._transports: set[asyncio.Transport] = set()

    async def start(self):
        self._stepping = asyncio.create_task(self._step())
        return await super().start()

    def output(self, body, prompt, limit):
        return []

    async def stream(self, request, events):
        await web.StreamResponse(headers={"content-type": "text/event-stream"}).prepare(request)
        self._transports.add(transport := request.transport)
        try:
            await asyncio.Event().wait()
        finally:
            self._transports.discard(transport)

    async def _step(self) -> None:
        # Written past aiohttp, so that a token costs this process far less than it does a router.
        data = event({"choices": [{"token_ids": [1000], "finish_reason": None}]})
        chunk, due = b"%x\r\n%s\r\n" % (len(data), data), time.monotonic()
        while True:
            await asyncio.sleep(max(0.005, due - time.monotonic()))
            steps = 1 + int((time.monotonic() - due) * self._rate)
            due += steps / self._rate
            for transport in self._transports:
                if not (transport.is_closing() or transport.get_write_buffer_size()):
                    transport.write(chunk * steps)


def _serve(model: str, count: int, kind: Callable[[Renderer], Instant], pipe: Connection) -> None:
    async def serve() -> None:
        renderer = Renderer.from_pretrained(model)
        workers = [await kind(renderer).start() for _ in range(count)]
        pipe.send([worker.url for worker in workers])
        await asyncio.Event().wait()

    uvloop.run(serve())


@contextlib.contextmanager
def instant_workers(
    model: str, count: int, kind: Callable[[Renderer], Instant] = Instant
) -> Iterator[list[str]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(model, count, kind, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
