"""The router: a `TokenEngine` that has each request served by a worker of its model."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import zmq.asyncio

from render_serve.backends.client import Transport
from render_serve.backends.connections import Connections
from render_serve.fingerprint.differences import printable
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import Health, RelayedReply, TokenRequest, TokenStream
from render_serve.protocol.errors import FingerprintMismatch
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.router import metrics
from render_serve.router.breaks.watch import BreakWatch
from render_serve.router.forwarding.truncation import holders, truncate
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.model_router import ModelRouter
from render_serve.router.pool.discovery import Discovery
from render_serve.router.pool.inspection import Inspector
from render_serve.router.pool.monitor import Pool, PoolContext
from render_serve.router.pool.names import Names
from render_serve.router.pool.worker import State, Worker
from render_serve.router.rollouts.memory import SampledTokens
from render_serve.router.rollouts.recorder import Recorder
from render_serve.router.router_options import RouterOptions
from render_serve.router.routes import describe_worker

log = logging.getLogger(__name__)

# Workers that are already up get this long to be inspected, before the first request can come.
_FIRST_LOOK_S = 2.0
_LONGEST_FIRST_LOOK_S = 30.0  # While none can serve: a prediction may have to load transformers.


class Router:
    def __init__(
        self,
        model: ServedModel,
        options: RouterOptions,
        discovery: Discovery,
        added: Sequence[ServedModel] = (),
        recorder: Recorder | None = None,
    ) -> None:
        self.recorder = recorder
        keeps = options.keep_sampled_tokens or options.record is not None
        self.memory = SampledTokens(options.sampled_tokens_memory) if keeps else None
        self._bases = [model, *added]
        self.models = list(self._bases)  # For the routes. The workers' adapters follow these.
        self._options = options
        self._discovery = discovery
        self._cleanup = contextlib.AsyncExitStack()
        self.workers: list[Worker] = []
        self.index = KvIndex(options.max_index_blocks, options.prediction_ttl, time.monotonic)
        self.transport = Transport(options.worker_api_key, options.health_timeout)
        breaks = BreakWatch(self.workers, self.index, time.monotonic)
        self._routers = {m.base: ModelRouter(m, options, self.index, breaks) for m in self._bases}
        self._by_name = {name: self._routers[m.base] for m in self._bases for name in m.names}
        self._first = self._routers[model.base]
        self.quarantine = self._first.quarantine
        self._names = Names(self._bases, self.workers, options.health_interval, self._pool_changed)
        self._clashes: set[str] = set()

    async def start(self) -> None:
        options, cleanup, transport = self._options, self._cleanup, self.transport
        await cleanup.enter_async_context(transport)
        if self.recorder is not None:
            self.recorder.start()
            cleanup.push_async_callback(self.recorder.stop)
        first, *added = self._bases
        shared = PoolContext(
            options=options,
            transport=transport,
            inspector=Inspector(first, transport, options.strict_match, added),
            names=self._names,
            index=self.index,
            zmq=zmq.asyncio.Context(),
            on_change=self._pool_changed,
            has_other=self._has_other,
        )
        cleanup.callback(shared.zmq.destroy, linger=0)
        pool = Pool(self.workers, shared)
        cleanup.push_async_callback(pool.close)
        cleanup.push_async_callback(self._names.close)
        connections = Connections(transport)
        cleanup.callback(connections.close)
        for router in self._routers.values():
            router.start(connections, cleanup)
        metrics.QUEUE_DEPTH.set_function(self._queued)
        metrics.INDEX_BLOCKS.set_function(lambda: self.index.blocks)
        metrics.KEPT_BYTES.set_function(lambda: self.memory.tree.bytes if self.memory else 0)
        pool.reconcile(await self._discovery.targets())
        cleanup.callback(asyncio.create_task(self._discover(pool)).cancel)
        began = time.monotonic()
        while any(worker.state is State.STARTING for worker in self.workers):
            all_serve = all(router.serving() for router in self._routers.values())
            if time.monotonic() - began > (_FIRST_LOOK_S if all_serve else _LONGEST_FIRST_LOOK_S):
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
        router = self._first if request.model is None else self._by_name[request.model]
        return await router.generate(request)

    def forecast(self, request: TokenRequest) -> str | None:
        """Why `generate` would send it as text, if it would. Raises what that would raise."""
        return self._by_name[request.model or self._first.name].forecast(request)

    async def truncate_cache(
        self,
        token_ids: TokenIds,
        keep: int,
        cache_salt: str | None,
        model: str | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        named = next((each for each in self.models if model in each.names), None)
        if named is None and model is not None:
            return  # An adapter that has just gone.
        router, adapter = (
            (self._routers[named.base], named.adapter) if named else (self._first, None)
        )
        keys = PromptKeys(token_ids, cache_salt, adapter=adapter, images=images)
        workers = holders(router.workers, self.index, keys, keep)
        key = self._options.worker_admin_key
        await truncate(workers, self.transport, key, token_ids, keep, cache_salt, images, adapter)

    async def refresh_models(self) -> None:
        """Returns once `models` has the adapters that were loaded before the call."""
        await self._names.refresh()

    def health(self) -> Health:
        """One model's outage must not take the router away from the others."""
        if any(router.serving() for router in self._routers.values()):
            return Health(alive=True, ready=True)
        return Health(alive=True, ready=False, detail="no worker can take requests: see /workers")

    def describe(self) -> Mapping[str, Any]:
        facts: Json = {"policy": self._options.policy, "workers": len(self.workers)}
        if self.memory is not None:
            facts["sampled_tokens"] = self.memory.describe()
        if self.recorder is not None:
            facts["record"] = self.recorder.describe()
        return {"router": facts}

    def report(self) -> Json:
        return {
            "fingerprint": self._first.served.manifest.digest,
            "queued": self._queued(),
            "models": [
                {
                    "name": router.served.base,
                    "fingerprint": router.served.manifest.digest,
                    "ready": bool(router.serving()),
                    "queued": router.dispatcher.queued,
                }
                for router in self._routers.values()
            ],
            "workers": [self._describe(worker) for worker in self.workers],
        }

    def _describe(self, worker: Worker) -> Json:
        router = self._router_of(worker)
        row = describe_worker(worker, router.served.manifest.digest)
        row["sent"] = router.treatment(worker)
        model = worker.model and router.served.base
        return {**row, "model": model, "weights": router.weights.describe(worker)}

    def _router_of(self, worker: Worker) -> ModelRouter:
        return self._first if worker.model is None else self._routers[worker.model]

    def _queued(self) -> int:
        return sum(router.dispatcher.queued for router in self._routers.values())

    def _has_other(self, worker: Worker) -> bool:
        return any(other is not worker for other in self._router_of(worker).serving())

    def _pool_changed(self) -> None:
        for router in self._routers.values():
            router.pool_changed(self.workers)
        self._list_models()
        self._count_workers()

    def _list_models(self) -> None:
        """A name stands for one set of weights, so an adapter gives way to any earlier use."""
        models = [router.served for router in self._routers.values()]
        taken, clashes = {name for model in models for name in model.names}, set[str]()
        for router in self._routers.values():
            clashes |= taken & router.adapters.keys()
            models += [adapter for name, adapter in router.adapters.items() if name not in taken]
            taken.update(router.adapters)
        if new := clashes - self._clashes:
            log.warning(
                "these adapters have the name of another model, or of an earlier model's adapter, "
                "and get no requests until they are loaded under another: %s",
                printable(", ".join(sorted(new)[:20])),
            )
        self.models[:], self._clashes = models, clashes

    def _count_workers(self) -> None:
        counts = Counter((w.state, w.known.profile.grade if w.known else "") for w in self.workers)
        metrics.WORKERS.clear()
        for labels, count in counts.items():
            metrics.WORKERS.labels(*labels).set(count)
        profiles = [w.known.profile for w in self.workers if w.known and w.in_service]
        # One odd picture leaves an explanation too, on a worker that still has every feature.
        explained = [profile.features for profile in profiles if profile.explanation]
        metrics.MISMATCHED_WORKERS.set(sum([not all(f.values()) or not f for f in explained]))
        for name, router in self._routers.items():
            metrics.MODEL_WORKERS.labels(name).set(len(router.serving()))
            metrics.MODEL_QUEUE_DEPTH.labels(name).set(router.dispatcher.queued)

    async def _discover(self, pool: Pool) -> None:
        while True:
            self._count_workers()
            await asyncio.sleep(self._options.health_interval)
            pool.reconcile(await self._discovery.targets())
