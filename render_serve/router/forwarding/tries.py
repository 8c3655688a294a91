"""Tries workers until one accepts a request."""

import dataclasses
from collections.abc import Callable
from typing import Any

from render_serve.api.timeline import current_timeline
from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.profile import Profile
from render_serve.backends.streams import EventDecoder
from render_serve.protocol.engine import Origin, RelayedReply, TokenRequest
from render_serve.protocol.errors import Overloaded, RenderError, Unavailable
from render_serve.reply.reply_format import ReplyFormat
from render_serve.router import metrics
from render_serve.router.forwarding import legs
from render_serve.router.forwarding.attempt import Attempt, relay
from render_serve.router.forwarding.prefill import DecodeAttempt, PausedPairs
from render_serve.router.forwarding.quarantine import SequenceGroup
from render_serve.router.kv.index import KvIndex
from render_serve.router.pool.worker import Inspected, Worker
from render_serve.router.scheduling.dispatch import Dispatcher
from render_serve.router.scheduling.gate import Needs, capabilities_for, decide
from render_serve.router.scheduling.lease import Lease


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sender:
    """What all of a model's requests share."""

    dispatcher: Dispatcher
    connections: Connections
    index: KvIndex
    max_retries: int
    fallback: bool = True  # A worker that does not match may have the text.
    on_tokens: Callable[[Worker, Inspected, Origin | None], None]  # A worker has accepted IDs.
    replies: ReplyFormat
    paused: PausedPairs = dataclasses.field(default_factory=PausedPairs)

    def attempt_at(self, lease: Lease, group: SequenceGroup, sequence: str) -> Attempt:
        group.workers.add(lease.worker)
        visit = current_timeline().visit("try", lease.worker.url, sequence)
        if lease.worker.target.role == "decode":
            return DecodeAttempt(
                lease, visit, group, self.dispatcher, self.connections, self.paused
            )
        return Attempt(lease, visit, group, self.dispatcher, self.connections)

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


class Tries:
    """One request's tries, and the workers that failed it."""

    lease: Lease  # The latest try's.

    def __init__(self, sender: Sender, group: SequenceGroup) -> None:
        self.group = group
        self.sender = sender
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
        sender = self.sender
        while True:
            self.lease = lease = await self._acquire(request, needs)
            attempt = sender.attempt_at(lease, self.group, request.request_id)
            try:
                if lease.decision.mode == "text":
                    return await relay(attempt, request)
                if isinstance(attempt, DecodeAttempt) and not await attempt.prefill(
                    request, needs, sender.index
                ):
                    attempt.close()
                    continue
                decoder = await sender.begin(attempt, request)
                attempt.accepted()
                sender.on_tokens(attempt.worker, lease.known, request.origin)
                return attempt, decoder
            except WorkerFault as fault:
                self.count(attempt, fault)
            except BaseException:
                attempt.close()
                raise

    async def _acquire(self, request: TokenRequest, needs: Needs) -> Lease:
        dispatcher, group = self.sender.dispatcher, self.group
        wait = current_timeline().begin("queue", request.request_id)
        try:
            while True:
                await group.admit()
                avoid = group.last_resorts(self._failed)
                lease = await dispatcher.acquire(request, needs, avoid, self._full)
                if not group.is_held():  # Since it joined the queue.
                    return lease
                dispatcher.release(lease)
        finally:
            wait.finish()
            metrics.QUEUE_SECONDS.observe(wait.end - wait.start)

    def after_misexpansion(self, attempt: Attempt, needs: Needs) -> Needs:
        """Its peers are likely to do the same, so they get the IDs only if text will not do."""
        last = dataclasses.replace(needs, misexpanded=True)
        as_text = decide(last, attempt.lease.known.profile, self.sender.fallback).mode
        was_last = attempt.worker in self._failed or len(self._failed) >= self.sender.max_retries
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
        if self._in_a_row > self.sender.max_retries:
            metrics.REFUSALS.labels("retries").inc()
            kind = Overloaded if fault.status == 429 else Unavailable
            raise kind(f"no worker could serve the request (--max-retries); the last: {said}")
