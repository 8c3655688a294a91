"""One model's part of the router: its workers, adapters, context length and queue."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable

from render_serve.backends.connections import Connections
from render_serve.backends.profile import Profile
from render_serve.dialects.fields import check_vocabulary
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import RelayedReply, TokenRequest, TokenStream
from render_serve.router.breaks.watch import BreakWatch
from render_serve.router.forwarding.forward import Forwarder
from render_serve.router.forwarding.quarantine import Quarantine
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.rechecks import Rechecks
from render_serve.router.pool.weights import WeightChecks
from render_serve.router.pool.worker import State, Worker
from render_serve.router.router_options import RouterOptions
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.forecast import forecast, treatment
from render_serve.router.scheduling.gate import Needs, decide

log = logging.getLogger(__name__)


class ModelRouter:
    def __init__(
        self, model: ServedModel, options: RouterOptions, index: KvIndex, breaks: BreakWatch
    ) -> None:
        self.name = model.base  # As in profiles. Callers see `served.base`, which may change.
        self.served = model  # For the routes: with the context that the workers can serve.
        self.adapters: dict[str, ServedModel] = {}
        # Those that serve it, and those that serve none of the router's models or are yet unknown.
        self.workers: list[Worker] = []
        self.dispatcher = Dispatcher(self.workers, index, options)
        self.quarantine = Quarantine(self.workers, options.health_interval)
        self._model = model
        self._options = options
        self._index = index
        self._breaks = breaks
        self._lacks_decode = False

    def start(self, connections: Connections, cleanup: contextlib.AsyncExitStack) -> None:
        self.weights = WeightChecks(self._model, self.workers, connections, self._options)
        cleanup.push_async_callback(self.weights.close)
        self.dispatcher.differ = self.weights.differ
        rechecks = Rechecks(self._model, self._options.recheck_rate)
        cleanup.push_async_callback(rechecks.close)
        cleanup.callback(self.quarantine.close)
        self._forwarder = Forwarder(
            dispatcher=self.dispatcher,
            quarantine=self.quarantine,
            breaks=self._breaks,
            connections=connections,
            index=self._index,
            digest=self._model.renderer.digest,
            replies=self._model.replies,
            max_retries=self._options.max_retries,
            on_tokens=rechecks.consider,
            fallback=self._options.on_mismatch == "fallback",
        )

    async def generate(self, request: TokenRequest) -> TokenStream | RelayedReply:
        self._check_ids(request)
        return await self._forwarder.forward(request)

    def forecast(self, request: TokenRequest) -> str | None:
        self._check_ids(request)
        return forecast(self._forwarder.needs(request), self.workers, self._forwarder.fallback)

    def treatment(self, worker: Worker) -> Json:
        return treatment(worker, self.workers, self._model, self._options.on_mismatch == "fallback")

    def _check_ids(self, request: TokenRequest) -> None:
        """An ID past the embeddings kills some stock engines."""
        limit, sampling = self._model.renderer.id_limit, request.sampling
        if request.origin is None and request.token_ids.max(initial=0) >= limit:
            check_vocabulary(request.token_ids.tolist(), limit, "token_ids")
        if sampling.logit_bias or sampling.stop_token_ids:
            check_vocabulary([*sampling.logit_bias], limit, "logit_bias")
            check_vocabulary([*sampling.stop_token_ids], limit, "stop_token_ids")

    def serving(self) -> list[Worker]:
        return [w for w in self._suitable() if w.in_service]

    def pool_changed(self, workers: Iterable[Worker]) -> None:
        self.workers[:] = [worker for worker in workers if worker.model in (None, self.name)]
        self.dispatcher.pool_changed()
        self.weights.pool_changed()
        self._check_roles()
        # A worker that is down still counts: a prompt is not too long, nor an adapter unknown,
        # because it restarts. With none left, what the last ones had still holds.
        if staying := [p for w, p in self._suitable().items() if w.state is not State.DRAINING]:
            self._fit_context(staying)
            self._list_adapters(staying)

    def _check_roles(self) -> None:
        roles = {worker.target.role for worker in self.workers if worker.model}
        may_come = any(w.target.role == "decode" and w.known is None for w in self.workers)
        lacks_decode = "prefill" in roles and "decode" not in roles and not may_come
        if lacks_decode and not self._lacks_decode:
            log.warning("the prefill workers of %s are idle: no worker has role=decode", self.name)
        self._lacks_decode = lacks_decode

    def _suitable(self) -> dict[Worker, Profile]:
        """The workers that could take a plain request, when they are up."""
        plain = Needs(digest=self._model.renderer.digest, length=1, has_text=True)
        fallback = self._options.on_mismatch == "fallback"
        known = {w: w.known.profile for w in self.workers if w.known}
        return {w: profile for w, profile in known.items() if decide(plain, profile, fallback).mode}

    def _fit_context(self, profiles: list[Profile]) -> None:
        renderer = self._model.renderer
        lengths = [profile.max_model_len or renderer.max_model_len or 0 for profile in profiles]
        stated, context = renderer.options.max_model_len, max(lengths)
        if context and stated != "none":
            context = context if stated == "auto" else min(context, stated)
            if context != self.served.renderer.max_model_len:
                log.info("the workers of %s can serve a context of %d tokens", self.name, context)
                fitted = renderer.with_context(context)
                self.served = dataclasses.replace(self.served, renderer=fitted)
                self.adapters = {}

    def _list_adapters(self, profiles: list[Profile]) -> None:
        names = set[str]().union(*(profile.adapters for profile in profiles))
        own = self.served.names
        left = [name for name in own if name not in names] or own[:1]
        if lost := [name for name in own if name not in left]:
            # For good: as an alias, the name would reach the base whenever the adapter is missing.
            log.warning("an adapter takes the name %s from %s", ", ".join(lost), left[0])
            self.served, self.adapters = dataclasses.replace(self.served, names=tuple(left)), {}
        self.adapters = {
            name: self.adapters.get(name)
            or dataclasses.replace(self.served, names=(name,), parent=self.served.base)
            for name in sorted(names.difference(left))
        }
