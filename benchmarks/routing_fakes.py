"""Fake workers for benchmarks, in a process of their own."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pydoc_data.topics import topics

import orjson
import uvloop
from aiohttp import web

from render_serve import Renderer
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import DONE, FakeOurs, FakeWorker, event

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


class SteppingVllm(FakeVllm):
    """Gives every open stream one word in each step, in events shaped like vLLM's."""

    def __init__(self, renderer: Renderer, rate: float) -> None:
        super().__init__(renderer)
        self.max_model_len = 1 << 17
        self.text_requests = deque(maxlen=0)
        self._rate = rate
        self._stepped = asyncio.Event()
        # Each gives an event, as a token of white space or of half a character might not.
        encoded = self._tokenizer.encode(topics["execmodel"], add_special_tokens=False).ids
        words = ((token, self._tokenizer.decode([token])) for token in encoded)
        self._words = [(token, word) for token, word in words if word.strip().isalpha()]

    async def start(self):
        self._stepping = asyncio.create_task(self._step())
        return await super().start()

    async def _step(self) -> None:
        while True:
            await asyncio.sleep(1 / self._rate)
            self._stepped.set()
            self._stepped.clear()

    async def text(self, request, body):
        head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "object": "chat.completion.chunk"}
        head |= {"created": int(time.time()), "model": self.model}

        def chunk(delta, finish=None):
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
            return _compact(head | {"choices": [choice | {"token_ids": None}]})

        steps = [[chunk({"content": word}, end)] for _, word, end in self._reply(body)]
        steps[0].insert(0, chunk({"role": "assistant", "content": ""}))
        return await self._send(request, steps)

    async def _generate(self, request, body, prompt, params):
        if not body.get("stream"):
            return await super()._generate(request, body, prompt, params)
        head = {"request_id": f"generate-tokens-{secrets.token_hex(8)}", "output_mode": "tokens"}
        unused = dict.fromkeys(("stop_reason", "routed_experts", "sampling_mask", "logprobs"))

        def chunk(token, finish):
            choice = {"index": 0, "finish_reason": finish, "token_ids": [token], **unused}
            return _compact(head | {"usage": None, "choices": [choice]})

        steps = [[chunk(token, end)] for token, _, end in self._reply(params)]
        usage = {"prompt_tokens": len(prompt), "total_tokens": len(prompt) + len(steps)}
        usage |= {"completion_tokens": len(steps), "prompt_tokens_details": {"cached_tokens": 0}}
        steps[-1].append(_compact(head | {"usage": usage, "choices": []}))
        return await self._send(request, steps)

    def _reply(self, params):
        """Each token, its text and its finish reason."""
        ends = [*[None] * (params["max_tokens"] - 1), "length"]
        return [(*word, end) for word, end in zip(itertools.cycle(self._words), ends)]

    async def _send(self, request, steps):
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        steps[-1].append(DONE)
        for events in steps:
            await self._stepped.wait()
            for data in events:
                await response.write(data)
        return response


def _compact(value: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


def _serve(
    model: str, count: int, kind: Callable[[Renderer], FakeWorker], pipe: Connection
) -> None:
    async def serve() -> None:
        renderer = Renderer.from_pretrained(model)
        workers = [await kind(renderer).start() for _ in range(count)]
        pipe.send([worker.url for worker in workers])
        await asyncio.Event().wait()

    uvloop.run(serve())


@contextlib.contextmanager
def instant_workers(
    model: str, count: int, kind: Callable[[Renderer], FakeWorker] = Instant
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
