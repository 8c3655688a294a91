"""Carries a request to a worker, and to another when that one fails."""

import dataclasses
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from render_serve.backends.client import Transport, WorkerFault
from render_serve.backends.streams import EventDecoder, next_delta
from render_serve.protocol.engine import (
    Origin,
    RelayedReply,
    TokenDelta,
    TokenRequest,
    TokenStream,
)
from render_serve.protocol.errors import (
    Overloaded,
    Quarantined,
    RenderError,
    ServeError,
    Unavailable,
)
from render_serve.router import metrics
from render_serve.router.forwarding.attempt import Attempt, relay
from render_serve.router.forwarding.quarantine import Quarantine, SequenceGroup
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, Worker
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs, needs_of

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forwarder:
    dispatcher: Dispatcher
    quarantine: Quarantine
    transport: Transport
    index: KvIndex
    digest: str | None  # None: the router's own fingerprint is incomplete.
    max_retries: int
    on_tokens: Callable[[Worker, Inspected, Origin | None], None]  # A worker has accepted IDs.

    async def forward(self, request: TokenRequest) -> TokenStream | RelayedReply:
        needs = needs_of(request, self.digest)
        request = dataclasses.replace(request, fingerprint=needs.digest)
        tries = _Retries(self, self.quarantine.group_of(request))
        started = await tries.start(request, needs)
        if isinstance(started, RelayedReply):
            return started
        return _Stream(request, needs, tries, *started)


class _Retries:
    """One request's tries, and the workers that failed it."""

    def __init__(self, forwarder: Forwarder, group: SequenceGroup) -> None:
        self.group = group
        self._forwarder = forwarder
        self._failed: set[Worker] = set()
        self._full: set[Worker] = set()
        self._in_a_row = 0

    def made_progress(self) -> None:
        """Earlier failures no longer count, and a worker that was full may have room by now."""
        self._in_a_row = 0
        self._full.clear()

    async def start(
        self, request: TokenRequest, needs: Needs
    ) -> tuple[Attempt, EventDecoder[Any]] | RelayedReply:
        """Returns once a worker has accepted the request. Raises `ServeError`."""
        forwarder, group = self._forwarder, self.group
        while True:
            await group.admit()
            avoid = group.last_resorts(self._failed)
            lease = await forwarder.dispatcher.acquire(request, needs, avoid, self._full)
            if group.is_held():  # Since it joined the queue.
                forwarder.dispatcher.release(lease)
                continue
            attempt = Attempt(lease, group, forwarder.dispatcher, forwarder.transport)
            try:
                if lease.decision.mode == "text":
                    return await relay(attempt, request)
                return attempt, await self._send_tokens(attempt, request)
            except WorkerFault as fault:
                self.count(attempt, fault)
            except BaseException:
                attempt.close()
                raise

    async def _send_tokens(self, attempt: Attempt, request: TokenRequest) -> EventDecoder[Any]:
        whole_cache = self._forwarder.index.is_precise(attempt.worker.cache)
        try:
            call = attempt.lease.known.backend.call(request, whole_cache)
        except TypeError as error:  # Such as an integer in a schema that is too large for JSON.
            raise RenderError(f"the request cannot be written for the worker: {error}") from error
        await attempt.send(call.path, call.body, request.trace_headers)
        if attempt.exchange.status != 200:
            raise await attempt.exchange.error()
        attempt.accepted()
        self._forwarder.on_tokens(attempt.worker, attempt.lease.known, request.origin)
        return call.decoder

    def count(self, attempt: Attempt, fault: WorkerFault) -> None:
        """Ends the attempt. Raises `ServeError` if it was the last one allowed."""
        log.info("worker %s failed a request: %s", attempt.worker.url, fault.summary)
        attempt.fail(fault)
        # A rollout can take away or change many workers at once, and such a try costs nothing.
        gone = fault.kind == "unreachable" or fault.status == 409
        counts = not gone or attempt.worker in self._failed
        (self._full if fault.status == 429 else self._failed).add(attempt.worker)
        self._in_a_row += counts
        if self._in_a_row > self._forwarder.max_retries:
            metrics.REFUSALS.labels("retries").inc()
            kind = Overloaded if fault.status == 429 else Unavailable
            raise kind(f"no worker could serve the request (--max-retries); the last: {fault}")


@dataclasses.dataclass(eq=False)
class _Stream:
    _request: TokenRequest
    _needs: Needs
    _tries: _Retries
    _attempt: Attempt
    _decoder: EventDecoder[Any]
    _resumed = _closed = False

    def __post_init__(self) -> None:
        self.headers = self._attempt.headers
        self._output: list[int] = []

    async def __aiter__(self) -> AsyncIterator[TokenDelta]:
        counted = False
        while True:
            attempt = self._attempt
            try:
                delta = await next_delta(attempt.exchange, self._decoder)
            except WorkerFault as fault:
                if self._closed:
                    return
                if self._is_full():
                    attempt.fail(fault)
                    yield TokenDelta([], "length")
                    return
                await self._fail_over(fault)
                continue
            attempt.lease.first_output()
            if delta.token_ids:
                self._output += delta.token_ids
                self._tries.made_progress()
            if (cached := delta.cached_tokens) is not None:
                if self._resumed:  # The new worker's prompt held earlier output too.
                    cached = min(cached, len(self._request.token_ids))
                    delta = delta._replace(cached_tokens=cached)
                elif not counted:
                    counted = True
                    attempt.count_hit(cached)
            if delta.finish_reason is not None:
                attempt.close()
                self._tries.group.served()
                yield delta
                return
            yield delta

    async def aclose(self) -> None:
        self._closed = True
        self._attempt.close()

    def _is_full(self) -> bool:
        """Whether the output has reached its limit, so that only the finish reason was lost."""
        done, limit = len(self._output), self._request.sampling.max_tokens
        context = self._attempt.lease.known.profile.max_model_len
        return done > 0 and (done == limit or len(self._request.token_ids) + done == context)

    async def _fail_over(self, fault: WorkerFault) -> None:
        self._tries.count(self._attempt, fault)
        request, weights = self._remainder(), self._attempt.lease.known.profile.weights
        try:
            if self._output and weights is None:
                raise Unavailable("its engine does not say which weights it has")
            needs = dataclasses.replace(
                needs_of(request, self._needs.digest),
                has_text=False,
                weights=weights if self._output else None,
            )
            started = await self._tries.start(request, needs)
        except Quarantined:
            raise
        except ServeError as error:
            why = f"mid-stream failover failed: {error.message}"
            raise Unavailable(f"the worker failed ({fault}), and {why}") from error
        assert not isinstance(started, RelayedReply)
        self._attempt, self._decoder = started
        self._resumed = bool(self._output)
        metrics.FAILOVERS.inc()
        if self._closed:
            self._attempt.close()

    def _remainder(self) -> TokenRequest:
        """The request for what is left, with the output so far as the end of its prompt."""
        request, done = self._request, len(self._output)
        if not done:
            return request
        before = request.sampling
        sampling = dataclasses.replace(
            before,
            max_tokens=before.max_tokens and before.max_tokens - done,
            min_tokens=max(before.min_tokens - done, 0),
            resumed_tokens=before.resumed_tokens + done,
            prompt_logprobs=None,
        )
        token_ids = np.concatenate([request.token_ids, np.array(self._output, np.uint32)])
        return dataclasses.replace(request, token_ids=token_ids, sampling=sampling)
