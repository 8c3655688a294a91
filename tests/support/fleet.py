"""A router in this process, in front of fake workers."""

import asyncio
import contextlib
import json

import numpy as np
from prometheus_client import REGISTRY

from render_serve.protocol.engine import Origin, SamplingParams, TokenRequest
from render_serve.router.pool.discovery import Discovery
from render_serve.router.router import Router
from render_serve.router.router_options import RouterOptions, parse_target


async def until(condition):
    async with asyncio.timeout(60):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"render_serve_router_{name}", labels) or 0


async def tokens_of(stream):
    try:
        return [token async for delta in stream for token in delta.token_ids]
    finally:
        await stream.aclose()


def ids_request(ids=(5, 6, 7), max_tokens=6, sampling=None, **fields):
    return TokenRequest(
        request_id="r",
        token_ids=np.array(ids, np.uint32),
        sampling=SamplingParams(max_tokens=max_tokens, **sampling or {}),
        **fields,
    )


class Fleet:
    def __init__(self, renderer):
        self.renderer = renderer
        self.cleanup = contextlib.AsyncExitStack()

    async def add(self, kind, renderer=None, **settings):
        worker = await kind(renderer or self.renderer, **settings).start()
        self.cleanup.push_async_callback(worker.kill)
        return worker

    async def route(self, *workers, names=("m", "alias"), added=(), **options):
        """Returns once each worker has been looked at. One may be given as the flag's text."""
        targets = tuple(parse_target(getattr(worker, "url", worker)) for worker in workers)
        defaults = {"health_interval": 0.02, "health_timeout": 60, "outage_wait": 0}
        defaults |= {"recheck_rate": 0, "spot_check_interval": 0}
        settings = RouterOptions(worker=targets, **defaults | options)
        model = self.renderer.served_as(*names)
        self.router = Router(model, settings, Discovery(settings), added)
        await self.router.start()
        self.cleanup.push_async_callback(self.router.stop)
        await until(lambda: all(row["state"] != "starting" for row in self.rows()))
        return self.router

    def rows(self):
        return self.router.report()["workers"]

    def row(self, worker):
        return next((row for row in self.rows() if row["url"] == worker.url), None)

    async def state(self, worker, state):
        await until(lambda: (self.row(worker) or {}).get("state") == state)

    async def set_timeout(self, seconds):
        """Returns once no check that began under the old timeout is left to wait it out."""
        self.router.transport.timeout_s = seconds
        for worker in self.router.workers:
            worker.wake.set()
            await until(lambda worker=worker: not worker.wake.is_set())

    def is_idle(self):
        loads = [(w.requests, w.prefill_tokens, len(w.exchanges)) for w in self.router.workers]
        return set(loads) <= {(0, 0, 0)} and not self.router.report()["queued"]

    def chat(self, content="Hello", sampling=None, **body):
        body = {"model": "m", "messages": [{"role": "user", "content": content}], **body}
        rendered = self.renderer.render(body)
        origin = Origin(
            path="/v1/chat/completions",
            body=json.dumps(body, indent=1).encode(),
            date=rendered.date,
            features=rendered.features,
            escaped=rendered.escaped,
        )
        return ids_request(
            rendered.ids, sampling=sampling, fingerprint=rendered.fingerprint, origin=origin
        )

    async def served_by(self, request):
        stream = await self.router.generate(request)
        await tokens_of(stream)
        return stream.headers["x-render-worker"]
