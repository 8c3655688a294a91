"""Gives each request a worker: gate, score, book. Requests that must wait for one queue here."""

import asyncio
import bisect
import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import TypeAlias

from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import Overloaded
from render_serve.router import metrics
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions
from render_serve.router.scheduling.gate import Decision, Needs, decide, fits, refusal
from render_serve.router.scheduling.policy import COSTS, Candidate, choose

_Choice: TypeAlias = tuple[Worker, Inspected, Decision]
_KINDS = 64  # Of request, whose decisions are kept.


@dataclass(slots=True, eq=False)
class Lease:
    """A request's place on a worker. Its load and blocks are booked until it is released."""

    worker: Worker
    known: Inspected  # As it was when the decision was made.
    decision: Decision
    keys: PromptKeys
    overlap: int
    prefilled: bool = False
    released: bool = False

    @property
    def new_tokens(self) -> int:
        return self.keys.length - self.overlap

    def first_output(self) -> None:
        if not (self.prefilled or self.released):
            self.prefilled = True
            self.worker.prefill_tokens -= self.new_tokens
            predictions = self.worker.cache.predictions(self.keys)
            predictions.stop_computing(self.keys.marks_past(self.overlap))


@dataclass(slots=True, eq=False)
class _Ticket:
    request: TokenRequest
    needs: Needs
    avoid: Collection[Worker]
    full: Collection[Worker]
    changed: asyncio.Event = field(init=False)  # Once it is queued.
    lease: Lease | None = None


class Dispatcher:
    def __init__(self, workers: Sequence[Worker], index: KvIndex, options: RouterOptions) -> None:
        """`workers` is the pool's own list, which changes as workers join and leave."""
        self._workers = workers
        self._index = index
        self._options = options
        self._fallback = options.on_mismatch == "fallback"
        self._cost = COSTS[options.policy]
        self._turns = count(1)
        self._queue: list[_Ticket] = []
        self._decided = lru_cache(_KINDS)(_no_choices)

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def acquire(
        self,
        request: TokenRequest,
        needs: Needs,
        avoid: Collection[Worker] = (),
        full: Collection[Worker] = (),
    ) -> Lease:
        """Workers in `avoid` are the last resort, and those in `full` are none.

        Raises `ServeError` if no worker can be had in time.
        """
        ticket = _Ticket(request, needs, avoid, full)
        if (lease := self._place(ticket)) is not None:
            return lease
        start = time.monotonic()
        self._time_left(ticket, 0.0)
        # A stream that fails over was admitted long ago, and must not be lost to newcomers.
        if self.queued >= self._options.max_queue and needs.weights is None:
            metrics.REFUSALS.labels("queue_full").inc()
            raise Overloaded("every worker is busy and the queue is full (--max-queue)")
        ticket.changed = asyncio.Event()
        bisect.insort(self._queue, ticket, key=_rank)
        try:
            while ticket.lease is None:
                left_s = self._time_left(ticket, time.monotonic() - start)
                ticket.changed.clear()
                timer = asyncio.get_running_loop().call_later(left_s, ticket.changed.set)
                try:
                    await ticket.changed.wait()
                finally:
                    timer.cancel()
        except BaseException:
            if ticket.lease is None:
                self._queue.remove(ticket)
            else:
                self.release(ticket.lease)
            raise
        return ticket.lease

    def release(self, lease: Lease) -> None:
        """A second call does nothing."""
        if lease.released:
            return
        worker, computed = lease.worker, lease.prefilled
        lease.first_output()
        lease.released = True
        worker.requests -= 1
        self._index.release(worker.cache, lease.keys, computed)
        if self._has_room(worker) and worker.requests + 1 >= self._options.max_worker_requests:
            self._serve_queue()

    def pool_changed(self) -> None:
        self._decided.cache_clear()
        self._serve_queue()
        for ticket in self._queue:
            ticket.changed.set()

    def _serve_queue(self) -> None:
        for ticket in list(self._queue):
            if not any(map(self._has_room, self._workers)):
                return
            if (lease := self._place(ticket)) is not None:
                self._queue.remove(ticket)
                ticket.lease = lease
                ticket.changed.set()

    def _has_room(self, worker: Worker) -> bool:
        return worker.state is State.UP and worker.requests < self._options.max_worker_requests

    def _place(self, ticket: _Ticket) -> Lease | None:
        if not (choices := self._choices(ticket)):
            return None
        request, as_text = ticket.request, choices[0][2].mode == "text"
        keys = PromptKeys(request.token_ids, request.cache_salt, as_text, request.segments)
        workers = [worker for worker, _, _ in choices]
        overlaps = self._index.hits(keys, [worker.cache for worker in workers])
        best = self._choose(keys, workers, overlaps) if len(workers) > 1 else 0
        lease = Lease(*choices[best], keys, overlaps[best])
        worker = lease.worker
        worker.requests += 1
        worker.prefill_tokens += lease.new_tokens
        worker.last_used = next(self._turns)
        self._index.book(worker.cache, keys)
        worker.cache.predictions(keys).start_computing(keys.marks_past(lease.overlap))
        return lease

    def _choices(self, ticket: _Ticket) -> list[_Choice]:
        """First workers that have not failed this request, and then token IDs before text."""
        needs, avoid, full = ticket.needs, ticket.avoid, ticket.full
        decided, room, up = self._decided(needs.kind), self._options.max_worker_requests, State.UP
        tiers: list[list[_Choice]] = [[], [], [], []]
        for worker in self._workers:
            known = worker.known
            if not known or worker.state is not up or worker.requests >= room or worker in full:
                continue
            if not fits(needs, known.profile):
                continue
            if (choice := decided.get(worker)) is None or choice[1] is not known:
                decision = decide(needs, known.profile, self._fallback)
                choice = decided[worker] = worker, known, decision
            if mode := choice[2].mode:
                tiers[2 * (worker in avoid) + (mode == "text")].append(choice)
        return tiers[0] or tiers[1] or tiers[2] or tiers[3]

    def _choose(self, keys: PromptKeys, workers: list[Worker], overlaps: list[int]) -> int:
        # A worker without requests has none that share the prompt, or compute any of it.
        busy = [worker.cache for worker in workers if worker.requests]
        sharers = self._index.sharers(keys, busy, max(overlaps))
        candidates = [
            Candidate(
                keys.length - overlap,
                worker.prefill_tokens + worker.other_tokens,
                worker.requests + worker.other_requests,
                worker.requests and worker.cache.predictions(keys).underway(keys.marks),
                sharers,
            )
            for worker, overlap in zip(workers, overlaps, strict=True)
        ]
        return choose(self._cost, candidates, [worker.last_used for worker in workers])

    def _time_left(self, ticket: _Ticket, waited_s: float) -> float:
        """How much longer the request may wait. Raises `ServeError` if that is no time."""
        options, limit, busy = self._options, 0.0, False
        decisions = {}
        for worker in self._workers:
            if worker.state is State.DRAINING:
                continue
            decision = worker.known and decide(ticket.needs, worker.known.profile, self._fallback)
            decisions[worker] = decision
            usable = decision is None or decision.mode is not None
            if worker in ticket.full:
                busy = True
            elif worker.state is State.CHECKING or (usable and worker.state is State.UP):
                busy |= worker.state is State.UP
                limit = max(limit, options.queue_timeout)
            elif usable:
                limit = max(limit, options.outage_wait)
        if not decisions:
            limit = options.outage_wait
        if waited_s < limit:
            return limit - waited_s
        reason, error = refusal(ticket.needs, decisions, busy)
        metrics.REFUSALS.labels(reason).inc()
        raise error


def _no_choices(kind: Hashable) -> dict[Worker, _Choice]:
    return {}


def _rank(ticket: _Ticket) -> tuple[bool, int]:
    return ticket.needs.weights is None, ticket.request.priority
