"""Carries a request to a worker, and to another when that one fails."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.profile import Profile
from render_serve.backends.streams import EventDecoder, Misexpanded, next_delta
from render_serve.pipeline.generation import Tappable, Weighted
from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import (
    Origin,
    RelayedReply,
    TokenDelta,
    TokenRequest,
    TokenStream,
)
from render_serve.protocol.errors import (
    NotFound,
    Overloaded,
    Quarantined,
    RenderError,
    ServeError,
    Unavailable,
)
from render_serve.reply.reply_format import ReplyFormat
from render_serve.router import metrics
from render_serve.router.forwarding import legs
from render_serve.router.forwarding.attempt import Attempt, relay
from render_serve.router.forwarding.prefill import DecodeAttempt, PausedPairs
from render_serve.router.forwarding.quarantine import Quarantine, SequenceGroup
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, Worker
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs, capabilities_for, decide, needs_of
from render_serve.router.scheduling.lease import Lease


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forwarder:
    dispatcher: Dispatcher
    quarantine: Quarantine
    connections: Connections
    index: KvIndex
    digest: str | None  # None: the router's own fingerprint is incomplete.
    max_retries: int
    fallback: bool  # A worker that does not match may have the text.
    on_tokens: Callable[[Worker, Inspected, Origin | None], None]  # A worker has accepted IDs.
    replies: ReplyFormat
    paused: PausedPairs = dataclasses.field(default_factory=PausedPairs)

    async def forward(self, request: TokenRequest) -> TokenStream | RelayedReply:
        needs, sampling = self._needs(request), request.sampling
        # The reply may have to go on from where the engine stopped, which would reset a constraint.
        may_stop = legs.can_pause(sampling) and sampling.structured_outputs is None
        hints = request.stop_hints if may_stop else ()
        if (needs.digest, hints) != (request.fingerprint, request.stop_hints):
            request = dataclasses.replace(request, fingerprint=needs.digest, stop_hints=hints)
        tries = _Retries(self, self.quarantine.group_of(request))
        try:
            return await self._start(request, needs, tries)
        except RenderError as error:
            for at, image in enumerate(request.images):
                if error.param == (part := f"content_parts[{at}]"):  # Its place in our own body.
                    message = error.message.replace(part, image.param)
                    raise type(error)(message, param=image.param) from error
            raise

    async def _start(
        self, request: TokenRequest, needs: Needs, tries: "_Retries"
    ) -> TokenStream | RelayedReply:
        while True:
            started = await tries.start(request, needs)
            if isinstance(started, RelayedReply):
                return started
            stream = _Stream(self, request, needs, tries, *started)
            if not request.images:
                return stream
            try:
                await stream.read_ahead()
                return stream
            except Misexpanded:
                needs = tries.after_misexpansion(stream.attempt, needs)

    def _needs(self, request: TokenRequest) -> Needs:
        needs, shape = needs_of(request, self.digest), request.sampling.structured_outputs
        if shape is None:
            return needs
        if legs.reasoning_end(request.sampling) is not None:
            return dataclasses.replace(needs, capabilities=needs.capabilities - {legs.DELAYED})
        ended = self.replies.reasoning_ended(request.token_ids)
        if ended is False and "::=" in (shape.grammar or ""):
            # GBNF cannot say that reasoning comes first, so the engine would have to know.
            needs = dataclasses.replace(needs, capabilities=needs.capabilities | {legs.DELAYED})
        return dataclasses.replace(needs, early_grammar=not ended)

    def attempt_at(self, lease: Lease, group: SequenceGroup) -> Attempt:
        group.workers.add(lease.worker)
        if lease.worker.target.role == "decode":
            return DecodeAttempt(lease, group, self.dispatcher, self.connections, self.paused)
        return Attempt(lease, group, self.dispatcher, self.connections)

    async def begin(self, attempt: Attempt, request: TokenRequest) -> EventDecoder[Any]:
        """Sends the grammar in own syntax if the worker takes it, and else the portable form."""
        attempt.own_syntax = self._takes_own_syntax(attempt.lease.known.profile, request)
        if attempt.own_syntax:
            try:
                return await self.send(attempt, request.with_one_constraint(True))
            except RenderError:
                attempt.own_syntax = False
                attempt.exchange.close()
        return await self.send(attempt, request.with_one_constraint(False))

    def _takes_own_syntax(self, profile: Profile, request: TokenRequest) -> bool:
        if (own := request.sampling.own_syntax) is None:
            return False
        sampling = request.with_one_constraint(True).sampling
        lacking = set(capabilities_for(sampling, None) - profile.capabilities)
        if own.structural_tag and "structural_tag" in profile.capabilities:
            lacking.discard("grammar")
        if legs.reasoning_end(sampling) is not None:
            lacking.discard(legs.DELAYED)
        elif profile.waits_for_reasoning and not self.replies.reasoning_ended(request.token_ids):
            return False
        return not lacking

    async def send(self, attempt: Attempt, request: TokenRequest) -> EventDecoder[Any]:
        """Returns once the worker has accepted the request, or the first leg of it."""
        known = attempt.lease.known
        leg = legs.first_leg(request, known.profile.capabilities)
        try:
            call = known.backend.call(leg, not self.index.wants_reports(attempt.worker.cache))
        except TypeError as error:  # Such as an integer in a schema that is too large for JSON.
            raise RenderError(f"the request cannot be written for the worker: {error}") from error
        if leg.images and not known.profile.ours:
            call.decoder.expected = leg.token_ids
        await attempt.send(call.path, call.body, request.trace_headers)
        if attempt.exchange.status == 200:
            return call.decoder
        if await attempt.recovers_from(refusal := await attempt.exchange.error()):
            return await self.send(attempt, request)
        raise refusal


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
            attempt = forwarder.attempt_at(lease, group)
            try:
                if lease.decision.mode == "text":
                    return await relay(attempt, request)
                if isinstance(attempt, DecodeAttempt) and not await attempt.prefill(
                    request, needs, forwarder.index
                ):
                    attempt.close()
                    continue
                decoder = await forwarder.begin(attempt, request)
                attempt.accepted()
                forwarder.on_tokens(attempt.worker, lease.known, request.origin)
                return attempt, decoder
            except WorkerFault as fault:
                self.count(attempt, fault)
            except BaseException:
                attempt.close()
                raise

    def after_misexpansion(self, attempt: Attempt, needs: Needs) -> Needs:
        """Its peers are likely to do the same, so they get the IDs only if text will not do."""
        last = dataclasses.replace(needs, misexpanded=True)
        as_text = decide(last, attempt.lease.known.profile, self._forwarder.fallback).mode
        was_last = (
            attempt.worker in self._failed or len(self._failed) >= self._forwarder.max_retries
        )
        if as_text or was_last:
            return last
        self._failed.add(attempt.worker)
        return needs

    def count(self, attempt: Attempt, fault: WorkerFault) -> None:
        """Ends the attempt. Raises `ServeError` if it was the last one allowed."""
        said, fault = fault, attempt.excused(fault)
        if fault is not said and attempt.lease.known.backend.blames_request(fault.message):
            attempt.close()
            raise RenderError(fault.message)
        attempt.fail(fault)
        # A rollout can take away or change many workers at once, and such a try costs nothing.
        gone = fault.kind == "unreachable" or fault.status == 409
        counts = not gone or attempt.worker in self._failed
        (self._full if fault.status == 429 else self._failed).add(attempt.worker)
        self._in_a_row += counts
        if self._in_a_row > self._forwarder.max_retries:
            metrics.REFUSALS.labels("retries").inc()
            kind = Overloaded if fault.status == 429 else Unavailable
            raise kind(f"no worker could serve the request (--max-retries); the last: {said}")


@dataclasses.dataclass(eq=False)
class _Stream(Tappable, Weighted):
    _forwarder: Forwarder
    _request: TokenRequest
    _needs: Needs
    _tries: _Retries
    _attempt: Attempt
    _decoder: EventDecoder[Any]
    _resumed = _closed = _counted = _past_first_leg = False
    _flows = False  # This attempt has given a token, so a later one changes only the output.

    def __post_init__(self) -> None:
        self.headers = self._attempt.headers
        self._output: list[int] = []
        self._before_leg = 0  # How much of the output there was when the latest leg was sent.
        self._read_ahead: AsyncIterator[TokenDelta] | None = None

    @property
    def warnings(self) -> Sequence[Notice]:
        return () if self._attempt.own_syntax else self._request.sampling.fallback_warnings

    def weights(self) -> tuple[str | None, str | None]:
        profile, adapter = self._attempt.lease.known.profile, self._request.adapter
        return profile.weights, profile.adapters.get(adapter) if adapter else None

    @property
    def attempt(self) -> Attempt:
        return self._attempt

    async def read_ahead(self) -> None:
        """Waits for the first delta, before which an engine tells what it made of the images."""
        deltas = self._deltas()
        try:
            self._read_ahead = _chained(await anext(deltas), deltas)
        except BaseException:
            self._attempt.close()
            raise
        self.headers = self._attempt.headers

    def __aiter__(self) -> AsyncIterator[TokenDelta]:
        return self._read_ahead or self._deltas()

    async def _deltas(self) -> AsyncIterator[TokenDelta]:
        is_due = False  # Whether a leg is yet to be sent.
        while True:
            attempt = self._attempt
            try:
                if is_due:
                    is_due = False
                    attempt.exchange.close()
                    self._before_leg = len(self._output)
                    leg = legs.next_leg(self._as_sent(), self._output, self._limit())
                    self._decoder = await self._forwarder.send(attempt, leg)
                    if self._closed:
                        attempt.close()
                tap = self._pass_on if self.tap and self._flows else None
                delta = await next_delta(attempt.exchange, self._decoder, tap)
            except WorkerFault as fault:
                if self._closed:
                    return
                if self._is_full():
                    attempt.fail(attempt.excused(fault))
                    yield TokenDelta([], "length")
                    return
                if not (is_due := await attempt.recovers_from(fault)):
                    await self._fail_over(fault)
                continue
            except Misexpanded as error:
                attempt.misexpanded(error)
                raise
            except RenderError as error:
                await attempt.recovers_from(error)
                # SGLang refuses a grammar in its stream, and a delayed one is sent only now.
                if self._closed or not attempt.own_syntax or len(self._output) > self._before_leg:
                    raise
                attempt.own_syntax, is_due = False, True
                continue
            delta = self._record(delta)
            if self._ends_only_leg(delta):
                if not self._is_full():
                    yield delta._replace(finish_reason=None, stop_reason=None)
                    self._past_first_leg = is_due = True
                    continue
                delta = delta._replace(finish_reason="length", stop_reason=None)
            if delta.finish_reason is not None:
                attempt.close()
                self._tries.group.served()
                yield delta
                return
            yield delta

    async def aclose(self) -> None:
        self._closed = True
        self._attempt.close()

    def _pass_on(self, delta: TokenDelta) -> bool:
        assert self.tap is not None
        if delta.cached_tokens is not None:
            return self.tap(self._record(delta))
        self._output += delta.token_ids
        return self.tap(delta)

    def _record(self, delta: TokenDelta) -> TokenDelta:
        request, attempt = self._request, self._attempt
        if not attempt.lease.prefilled:
            attempt.first_output()
        if delta.token_ids:
            self._output += delta.token_ids
            self._tries.made_progress()
            self._flows = True
        if request.sampling.prompt_logprobs is not None:  # They are on the first delta, if on any.
            sampling = dataclasses.replace(request.sampling, prompt_logprobs=None)
            self._request = dataclasses.replace(request, sampling=sampling)
        if (cached := delta.cached_tokens) is None:
            return delta
        # A later leg would count what the first has cached.
        if self._past_first_leg or (cached := attempt.cached_tokens(cached)) is None:
            return delta._replace(cached_tokens=None)
        if self._resumed:  # The new worker's prompt held earlier output too.
            return delta._replace(cached_tokens=min(cached, len(request.token_ids)))
        if not self._counted:
            self._counted = True
            attempt.count_hit(cached)
        return delta if cached == delta.cached_tokens else delta._replace(cached_tokens=cached)

    def _ends_only_leg(self, delta: TokenDelta) -> bool:
        if delta.finish_reason is None:
            return False
        capabilities = self._attempt.lease.known.profile.capabilities
        return self._decoder.pauses or (
            legs.DELAYED not in capabilities
            and legs.ends_reasoning(self._as_sent().sampling, self._output)
        )

    def _as_sent(self) -> TokenRequest:
        return self._request.with_one_constraint(self._attempt.own_syntax)

    def _limit(self) -> int | None:
        return self._attempt.lease.known.backend.max_tokens(self._request)

    def _is_full(self) -> bool:
        """Whether the output has reached its limit, so that nothing is left to ask for."""
        done, context = len(self._output), self._attempt.lease.known.profile.max_model_len
        limits = (self._request.sampling.max_tokens, self._limit())
        return done > 0 and (done in limits or len(self._request.token_ids) + done == context)

    async def _fail_over(self, fault: WorkerFault) -> None:
        was_full = not self._output and self._attempt.excused(fault).status == 429
        self._tries.count(self._attempt, fault)
        request = legs.remainder(self._request, self._output)
        weights = self._attempt.lease.known.profile.weights
        try:
            if self._output and weights is None:
                raise Unavailable("its engine does not say which weights it has")
            needs = dataclasses.replace(
                needs_of(request, self._needs.digest) if self._output else self._needs,
                has_text=False,
                weights=weights if self._output else None,
                like=self._attempt.worker if self._output else None,
            )
            started = await self._tries.start(request, needs)
        except ServeError as error:
            if was_full or isinstance(error, Quarantined | NotFound):
                raise
            why = f"mid-stream failover failed: {error.message}"
            raise Unavailable(f"the worker failed ({fault}), and {why}") from error
        assert not isinstance(started, RelayedReply)
        self._attempt, self._decoder = started
        self._resumed, self._flows = bool(self._output), False
        metrics.FAILOVERS.inc()
        if self._closed:
            self._attempt.close()


async def _chained(first: TokenDelta, rest: AsyncIterator[TokenDelta]) -> AsyncIterator[TokenDelta]:
    yield first
    async for delta in rest:
        yield delta
