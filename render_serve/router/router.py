"""The router: a `TokenEngine` that has each request served by one of its workers."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import zmq.asyncio

from render_serve.backends.client import Transport
from render_serve.backends.connections import Connections
from render_serve.backends.profile import Profile
from render_serve.dialects.fields import check_vocabulary
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import Health, RelayedReply, TokenRequest, TokenStream
from render_serve.protocol.errors import FingerprintMismatch
from render_serve.protocol.rendered import TokenIds
from render_serve.router import metrics
from render_serve.router.forwarding.forward import Forwarder
from render_serve.router.forwarding.quarantine import Quarantine
from render_serve.router.forwarding.truncation import holders, truncate
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.discovery import Discovery
from render_serve.router.pool.inspection import Inspector
from render_serve.router.pool.monitor import Pool, PoolContext
from render_serve.router.pool.rechecks import Rechecks
from render_serve.router.pool.worker import State, Worker
from render_serve.router.router_options import RouterOptions
from render_serve.router.routes import describe_worker
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs, decide

log = logging.getLogger(__name__)

# Workers that are already up get this long to be inspected, before the first request can come.
_FIRST_LOOK_S = 2.0
_LONGEST_FIRST_LOOK_S = 30.0  # While none can serve: a prediction may have to load transformers.


class Router:
    def __init__(self, model: ServedModel, options: RouterOptions, discovery: Discovery) -> None:
        self._model = model
        self.models = [model]  # For the routes: with the context that the workers can serve.
        self._options = options
        self._discovery = discovery
        self._digest = model.renderer.digest
        self._cleanup = contextlib.AsyncExitStack()
        self.workers: list[Worker] = []
        self.index = KvIndex(options.max_index_blocks, options.prediction_ttl, time.monotonic)
        self.transport = Transport(options.worker_api_key, options.health_timeout)
        self._dispatcher = Dispatcher(self.workers, self.index, options)
        self.quarantine = Quarantine(self.workers, options.health_interval)

    async def start(self) -> None:
        options, cleanup, transport = self._options, self._cleanup, self.transport
        await cleanup.enter_async_context(transport)
        shared = PoolContext(
            options=options,
            transport=transport,
            inspector=Inspector(self._model, transport, options.strict_match),
            index=self.index,
            zmq=zmq.asyncio.Context(),
            on_change=self._pool_changed,
            has_other=lambda worker: any(w is not worker for w in self._serving()),
        )
        cleanup.callback(shared.zmq.destroy, linger=0)
        pool = Pool(self.workers, shared)
        cleanup.push_async_callback(pool.close)
        rechecks = Rechecks(self._model, options.recheck_rate)
        cleanup.push_async_callback(rechecks.close)
        cleanup.callback(self.quarantine.close)
        connections = Connections(transport)
        cleanup.callback(connections.close)
        self._forwarder = Forwarder(
            dispatcher=self._dispatcher,
            quarantine=self.quarantine,
            connections=connections,
            index=self.index,
            digest=self._digest,
            replies=self._model.replies,
            max_retries=options.max_retries,
            on_tokens=rechecks.consider,
        )
        metrics.QUEUE_DEPTH.set_function(lambda: self._dispatcher.queued)
        metrics.INDEX_BLOCKS.set_function(lambda: self.index.blocks)
        pool.reconcile(await self._discovery.targets())
        cleanup.callback(asyncio.create_task(self._discover(pool)).cancel)
        began = time.monotonic()
        while any(worker.state is State.STARTING for worker in self.workers):
            patience = _FIRST_LOOK_S if self._serving() else _LONGEST_FIRST_LOOK_S
            if time.monotonic() - began > patience:
                break
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        await self._cleanup.aclose()

    async def generate(self, request: TokenRequest) -> TokenStream | RelayedReply:
        if self._options.require_fingerprint and not (request.origin or request.fingerprint):
            raise FingerprintMismatch(
                "the token IDs carry no fingerprint, and this router has --require-fingerprint",
                param="fingerprint",
            )
        # An ID past the embeddings kills some stock engines.
        limit, sampling = self._model.renderer.id_limit, request.sampling
        if request.origin is None and request.token_ids.max(initial=0) >= limit:
            check_vocabulary(request.token_ids.tolist(), limit, "token_ids")
        if sampling.logit_bias or sampling.stop_token_ids:
            check_vocabulary([*sampling.logit_bias], limit, "logit_bias")
            check_vocabulary([*sampling.stop_token_ids], limit, "stop_token_ids")
        return await self._forwarder.forward(request)

    async def truncate_cache(self, token_ids: TokenIds, keep: int, cache_salt: str | None) -> None:
        workers = holders(self.workers, self.index, PromptKeys(token_ids, cache_salt), keep)
        key = self._options.worker_admin_key
        await truncate(workers, self.transport, key, token_ids, keep, cache_salt)

    def health(self) -> Health:
        if self._serving():
            return Health(alive=True, ready=True)
        return Health(alive=True, ready=False, detail="no worker can take requests: see /workers")

    def describe(self) -> Mapping[str, Any]:
        return {"router": {"policy": self._options.policy, "workers": len(self.workers)}}

    def report(self) -> Json:
        digest = self._model.manifest.digest
        return {
            "fingerprint": digest,
            "queued": self._dispatcher.queued,
            "workers": [describe_worker(worker, digest) for worker in self.workers],
        }

    def _serving(self) -> list[Worker]:
        return [w for w in self._suitable() if w.state in (State.UP, State.CHECKING)]

    def _suitable(self) -> dict[Worker, Profile]:
        """The workers that could take a plain request, when they are up."""
        plain = Needs(digest=self._digest, length=1, has_text=True)
        fallback = self._options.on_mismatch == "fallback"
        known = {w: w.known.profile for w in self.workers if w.known}
        return {w: profile for w, profile in known.items() if decide(plain, profile, fallback).mode}

    def _pool_changed(self) -> None:
        self._dispatcher.pool_changed()
        self._count_workers()
        self._fit_context()

    def _fit_context(self) -> None:
        """A worker that is down still counts: a prompt is not too long because it restarts."""
        renderer = self._model.renderer
        staying = (p for w, p in self._suitable().items() if w.state is not State.DRAINING)
        lengths = [profile.max_model_len or renderer.max_model_len or 0 for profile in staying]
        stated, context = renderer.options.max_model_len, max(lengths, default=0)
        if context and stated != "none":
            context = context if stated == "auto" else min(context, stated)
            if context != self.models[0].renderer.max_model_len:
                log.info("the context length is %d tokens, which the workers can serve", context)
                fitted = renderer.with_context(context)
                self.models[0] = dataclasses.replace(self._model, renderer=fitted)

    def _count_workers(self) -> None:
        counts = Counter((w.state, w.known.profile.grade if w.known else "") for w in self.workers)
        metrics.WORKERS.clear()
        for labels, count in counts.items():
            metrics.WORKERS.labels(*labels).set(count)

    async def _discover(self, pool: Pool) -> None:
        while True:
            self._count_workers()
            await asyncio.sleep(self._options.health_interval)
            pool.reconcile(await self._discovery.targets())
