"""Instant workers, in a process of their own."""

import asyncio
import contextlib
import json
import multiprocessing
from collections import deque
from collections.abc import Iterator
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


def _serve(model: str, count: int, pipe: Connection) -> None:
    async def serve() -> None:
        renderer = Renderer.from_pretrained(model)
        workers = [await Instant(renderer).start() for _ in range(count)]
        pipe.send([worker.url for worker in workers])
        await asyncio.Event().wait()

    uvloop.run(serve())


@contextlib.contextmanager
def instant_workers(model: str, count: int) -> Iterator[list[str]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(model, count, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
