"""A `TokenEngine` that says what a test tells it to, and a server around it on loopback."""

import asyncio
import contextlib
import dataclasses
import socket
import threading
from collections import deque

import uvloop
from fastapi import Request

from render_serve.api.app import create_app
from render_serve.api.server import Server
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.pipeline.model import ModelIdentity
from render_serve.protocol.engine import Health, Logprob, PositionLogprobs, RelayedReply, TokenDelta

HANG = object()  # In a script: wait here until the stream is closed.


def fake_logprobs(token_id, count):
    """The token at rank 1, followed by the next IDs."""
    top = [Logprob(token_id + rank, -0.25 - rank, rank + 1) for rank in range(count)]
    return PositionLogprobs(Logprob(token_id, -0.25, 1), top)


class ScriptedEngine:
    """Each request takes the next script, or what `respond(request)` returns when there is none.

    A script is one of:
    - text, which is encoded and followed by EOS;
    - a list of token IDs, text, `TokenDelta`s, exceptions to raise and `HANG`, followed by EOS;
    - an exception, which `generate` raises; a `RelayedReply`, which it returns; or `HANG`.
    `max_tokens`, `stop_token_ids` and the logprobs options are honoured.
    """

    def __init__(self, renderer=None, *scripts, respond=None, chunk=1, eos=None):
        self.renderer = renderer
        self.scripts = deque(scripts)
        self.respond = respond or (lambda request: "Hello there!" if renderer else [5, 6, 7])
        self.chunk = chunk  # Tokens in one delta.
        self.eos = eos if eos is not None else renderer.eos_token_ids[0] if renderer else 2
        self.cached_tokens = 0
        self.headers, self.warnings = {}, []
        self.info = {}
        self.requests = []
        self.streams = []
        self.truncations, self.truncated_model = [], None
        self.waiting = 0

    def say(self, *scripts):
        self.scripts.extend(scripts)

    def encode(self, text):
        return self.renderer.tokenizer.backend.encode(text, add_special_tokens=False).ids

    async def start(self):
        pass

    async def stop(self):
        pass

    async def generate(self, request):
        self.requests.append(request)
        script = self.scripts.popleft() if self.scripts else self.respond(request)
        if isinstance(script, Exception):
            raise script
        if isinstance(script, RelayedReply):
            return script
        if script is HANG:
            self.waiting += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting -= 1
        items = []
        for item in [script] if isinstance(script, str) else script:
            items += self.encode(item) if isinstance(item, str) else [item]
        self.streams.append(ScriptedStream(self, request, [*items, self.eos]))
        return self.streams[-1]

    async def truncate_cache(self, token_ids, keep, cache_salt, model=None, images=()):
        self.truncations.append((token_ids.tolist(), keep, cache_salt))
        self.truncated_model = model

    def health(self):
        return Health(alive=True, ready=True)

    def describe(self):
        return self.info


class ScriptedStream:
    def __init__(self, engine, request, items):
        self.headers, self.warnings = engine.headers, engine.warnings
        self.closed = False
        self.finished = False  # Closed but not finished means aborted.
        self._engine, self._request, self._items = engine, request, items
        self._first = True

    async def __aiter__(self):
        sampling, batch, count = self._request.sampling, [], 0
        for item in self._items:
            if isinstance(item, int):
                batch.append(item)
                count += 1
                if item == self._engine.eos or item in sampling.stop_token_ids:
                    yield self._delta(batch, "stop")
                    return
                if count == sampling.max_tokens:
                    yield self._delta(batch, "length")
                    return
                if len(batch) < self._engine.chunk:
                    continue
            if batch:
                yield self._delta(batch, None)
                batch = []
                await asyncio.sleep(0)
            if isinstance(item, TokenDelta):
                yield item
            elif isinstance(item, Exception):
                raise item
            elif item is HANG:
                await asyncio.Event().wait()

    def _delta(self, ids, finish):
        sampling, first = self._request.sampling, self._first
        self._first, self.finished = False, finish is not None
        logprobs = prompt_logprobs = None
        if sampling.logprobs is not None:
            logprobs = [fake_logprobs(token, sampling.logprobs) for token in ids]
        if first and sampling.prompt_logprobs is not None:
            later = self._request.token_ids[1:].tolist()
            prompt_logprobs = [None, *(fake_logprobs(t, sampling.prompt_logprobs) for t in later)]
        stop_reason = ids[-1] if finish and ids[-1] in sampling.stop_token_ids else None
        cached = self._engine.cached_tokens if first else None
        return TokenDelta(ids, finish, stop_reason, logprobs, cached, prompt_logprobs)

    async def aclose(self):
        self.closed = True


def make_service(renderer, engine=None, *, role=None, tokens_only=False, **options):
    """A service whose model is named `m`. Keywords are `ServerOptions`."""
    model = renderer.served_as(*options.get("served_model_name") or ("m",))
    return Service(
        role=role or ("renderer" if engine is None else "worker"),
        options=ServerOptions(**options),
        models=[ModelIdentity(model.names, model.manifest) if tokens_only else model],
        engine=engine,
    )


@contextlib.contextmanager
def serving(service, extra_routes=()):
    """Serves from a thread of this process, on a free port. Yields the base URL."""
    app = create_app(service, extra_routes)

    async def run():
        async with app.router.lifespan_context(app):
            await server.serve()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(app, listener, dataclasses.replace(service.options, drain_timeout=1))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=lambda: uvloop.run(run()), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.stop()
            thread.join()


def request_with(body):
    """What a route is handed for these bytes, from a client that then waits."""
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    return Request({"type": "http", "headers": []}, receive)
