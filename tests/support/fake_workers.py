"""Workers on loopback that speak each engine's wire format, and fail when told to.

Their one "model" makes each token from all before it, so a stream that moves goes on unchanged
only if the new worker was given exactly the old prompt and output.
"""

import asyncio
import base64
import contextlib
import json
import secrets
from collections import deque

import numpy as np
from aiohttp import web

from render_serve.protocol.errors import RenderError
from render_serve.render.renderer import utc_today
from tests.support.dialects import body_ids

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
DONE = b"data: [DONE]\n\n"
POISON = 0.666  # As a temperature.


def continuation(prompt, count):
    tokens, total = [], sum(map(int, prompt))
    for _ in range(count):
        tokens.append(1000 + total % 997)
        total += tokens[-1]
    return tokens


def event(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class FakeWorker:
    """`faults` holds one entry for each coming request that generates.

    An entry is a status, or `(events, what)`: after that many events, "cut" the connection,
    "end" the reply, "hang" until `resume` is set, or send these bytes. To "die" is to stop
    listening and cut every connection. To "fail" is to report an error and turn unhealthy, as a
    stock engine does when its core dies. With no events, both come before the reply's headers.

    `poison` is the entry for every request whose body holds `POISON`.
    """

    failed_status = 500

    def __init__(self, renderer, model="m", tls=None):
        self.renderer, self.model, self.tls = renderer, model, tls
        self.port = 0
        self.faults = deque()
        self.poison = None
        self.healthy = True
        self.stalled_path = None
        self._streaming = set()
        self.thawed = asyncio.Event()  # While it is clear, nothing is answered.
        self.thawed.set()
        self.resume = asyncio.Event()
        self.token_requests, self.text_requests, self.headers = [], [], []
        self.rendered = self.open_streams = self.other_load = 0
        self.max_model_len = 8192
        self.misrender = lambda body: False

    @property
    def url(self):
        return f"http{'s' if self.tls else ''}://127.0.0.1:{self.port}"

    async def start(self):
        self.boot_id = secrets.token_hex(4)
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        self.site = web.TCPSite(
            self._runner, "127.0.0.1", self.port, backlog=4096, ssl_context=self.tls
        )
        await self.site.start()
        self.port = self._runner.addresses[0][1]
        return self

    async def kill(self):
        if self._runner.server is not None:
            self._cut_all()
            await self._runner.cleanup()

    async def drain(self):
        """Refuses connections and closes the idle ones, as after SIGTERM."""
        await self.site.stop()
        for connection in self._runner.server.connections:
            if connection.transport and connection.transport not in self._streaming:
                connection.transport.close()

    def say(self, data):
        """Adds this to every open stream."""
        for transport in self._streaming:
            transport.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _cut_all(self):
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _succumb(self, what):
        if self.healthy and what == "die":
            self.healthy = False
            await self.site.stop()
            self._cut_all()
        self.healthy = False

    def status(self):
        """The JSON or text of each GET route."""
        raise NotImplementedError

    async def post(self, request, body):
        raise NotImplementedError

    async def _handle(self, request):
        await self.thawed.wait()
        if request.method == "POST":
            raw = await request.read()
            body = json.loads(raw)
            if request.path == CHAT or (
                request.path == COMPLETIONS and isinstance(body.get("prompt"), str)
            ):
                self.text_requests.append(raw)
                return await self.text(request, body)
            reply = await self.post(request, body)
            return error(404, "no such route") if reply is None else reply
        if request.path == self.stalled_path:
            await self.resume.wait()
        if request.path in ("/health", "/ready"):
            return web.Response() if self.healthy else error(503, "not ready")
        match self.status().get(request.path):
            case None:
                return error(404, "no such route")
            case str(text):
                return web.Response(text=text)
            case value:
                return web.json_response(value)

    async def text(self, request, body):
        if body.get("stream"):
            chunks = [event({"choices": [{"delta": {"content": word}}]}) for word in "abc"]
            return await self.stream(request, [*chunks, DONE])
        self.headers.append(request.headers)
        if self.faults:
            return error(self.faults.popleft(), "as scripted")
        return web.json_response({"choices": [{"message": {"content": "abc"}}]})

    def ids(self, path, body):
        self.rendered += 1
        return body_ids(self.renderer, path, body, utc_today()) + [7] * self.misrender(body)

    def render_reply(self, path, body, key):
        try:
            return web.json_response({key: self.ids(path, body)})
        except RenderError as refusal:
            return error(400, refusal.message)

    def output(self, body, prompt, limit):
        self.token_requests.append({**body, "ids": prompt})
        return continuation(prompt, limit)

    async def stream(self, request, events):
        self.headers.append(request.headers)
        if self.poison and str(POISON) in await request.text():
            fault = self.poison
        else:
            fault = self.faults.popleft() if self.faults else (None, None)
        if fault in ((0, "die"), (0, "fail")):
            await self._succumb(fault[1])
            fault = self.failed_status
        if isinstance(fault, int):
            return error(fault, "as scripted")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self.open_streams += 1
        self._streaming.add(transport := request.transport)
        try:
            for number, data in enumerate(events):
                what = fault[1] if number == fault[0] else None
                if what == "cut":
                    request.transport.close()
                if what in ("die", "fail"):
                    await asyncio.sleep(0.02)  # So that the events before it are read first.
                    await self._succumb(what)
                    with contextlib.suppress(ConnectionError):
                        await response.write(event({"error": {"message": "dead", "code": 500}}))
                if what in ("cut", "end", "die", "fail"):
                    break
                if what == "hang":
                    await self.resume.wait()
                await self.thawed.wait()
                with contextlib.suppress(ConnectionError):
                    await response.write(what if isinstance(what, bytes) else data)
        finally:
            self.open_streams -= 1
            self._streaming.discard(transport)
        return response

    async def choices(self, request, tokens, **more):
        """The stream of vLLM's generate route, and of completions with token IDs."""
        last = len(tokens) - 1
        events = [
            event(
                {
                    "choices": [
                        {"token_ids": [t], "finish_reason": "length" if n == last else None, **more}
                    ]
                }
            )
            for n, t in enumerate(tokens)
        ]
        usage = event({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}})
        return await self.stream(request, [*events, usage, DONE])


class FakeOurs(FakeWorker):
    capabilities = ("logprobs", "min_tokens", "resume", "something_newer")
    failed_status = 503

    def __init__(self, renderer, model="m", **info):
        super().__init__(renderer, model)
        self.info = info
        self.truncations = []

    def status(self):
        engine = {
            "boot_id": self.boot_id,
            "weights": "w",
            "accepted_digests": [self.renderer.fingerprint.digest],
            "accepts_text": True,
            "escapes_control_tokens": self.renderer.fingerprint.escapes,
            "capabilities": self.capabilities,
            "max_model_len": self.max_model_len,
            "vocab_size": 49152,
            "block_size": 16,
            "num_blocks": 30_000,
            "max_num_seqs": 256,
            "kernels": "none",
            "kv_events": None,
        }
        load = {"running": self.open_streams + self.other_load, "waiting": 0, "waiting_tokens": 0}
        return {
            "/server_info": {
                "role": "worker",
                "model_names": [self.model],
                "render_fingerprint": self.renderer.fingerprint.to_json(),
                "engine": engine | self.info,
            },
            "/load": {**load, "boot_id": self.boot_id, "kv_usage": 0.0, "next_event_seq": 0},
        }

    async def post(self, request, body):
        if request.path.endswith("/render"):
            return self.render_reply(request.path.removesuffix("/render"), body, "token_ids")
        if request.path == "/kv_cache/truncate":
            self.truncations.append((body, request.headers.get("authorization")))
            return web.json_response({})
        if request.path != GENERATE:
            return None
        if body["fingerprint"] != self.renderer.fingerprint.digest:
            return error(409, "another fingerprint")
        prompt = np.frombuffer(base64.b64decode(body["token_ids_b64"]), "<u4").tolist()
        tokens = self.output(body, prompt, body["sampling_params"]["max_tokens"])
        return await self.choices(request, tokens)
