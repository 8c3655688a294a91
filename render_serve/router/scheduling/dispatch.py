"""Gives each request a worker: gate, score, book. Requests that must wait for one queue here."""

import asyncio
import bisect
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from typing import TypeAlias

from render_serve.backends.profile import KV_TRANSFER
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import Overloaded
from render_serve.router import metrics
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.worker import Inspected, State, Worker
from render_serve.router.router_options import RouterOptions
from render_serve.router.scheduling.gate import Decision, Needs, decide, decide_each, fits, refusal
from render_serve.router.scheduling.lease import Lease
from render_serve.router.scheduling.policy import COSTS, Candidate, choose

_Choice: TypeAlias = tuple[Worker, Inspected, Decision]
_KINDS = 64  # Of request, whose decisions are kept.
_TRANSFERS_PER_TOKEN = 16  # Moving a token's KV takes about this much less than computing it.
_PATIENCE_S, _SLOWEST_TOKENS_PER_S = 30.0, 1000  # For a prefill leg.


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
        self.differ: Callable[[Worker, Worker], bool] = lambda a, b: False  # In their weights.
        self._can_split = False
        self._index = index
        self._options = options
        self._fallback = options.on_mismatch == "fallback"
        self._cost = COSTS[options.policy]
        self._turns = count(1)
        self._context: dict[Worker, int] = {}  # The lengths of its requests' prompts, unless 0.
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

    def prefiller(
        self, request: TokenRequest, needs: Needs, decode: Lease, avoid: Collection[Worker] = ()
    ) -> Lease | None:
        """A worker to compute the prompt for `decode`, if that is worth it and one has room now.

        It is none of `avoid`.
        """
        if not self._splits(decode.worker) or decode.decision.mode != "tokens":
            return None
        if decode.new_tokens + decode.awaited < self._options.split_min_tokens:
            return None
        # It writes one token, which is dropped, so of the sampling it needs to support nothing.
        capabilities = needs.capabilities & {"cache_salt"} | {KV_TRANSFER}
        first_leg = replace(
            needs,
            capabilities=capabilities,
            has_text=False,
            early_grammar=False,
            weights=None,
            prefill=True,
            like=decode.worker,
        )
        if (lease := self._place(_Ticket(request, first_leg, (), avoid))) is not None:
            decode.prefill_elsewhere()
        return lease

    def patience_s(self, prefill: Lease) -> float:
        """How long a prefill leg may take. It can be short, as decode is there to do the work."""
        least = max(_PATIENCE_S, self._options.worker_timeout / 20)
        return least + prefill.keys.length / _SLOWEST_TOKENS_PER_S

    def release(self, lease: Lease) -> None:
        """A second call does nothing."""
        if lease.released:
            return
        worker, computed = lease.worker, lease.prefilled
        lease.first_output()
        lease.released = True
        worker.requests -= 1
        if context := self._context.pop(worker, 0) - lease.keys.length:
            self._context[worker] = context
        self._index.release(worker.cache, lease.keys, computed)
        if self._has_room(worker) and worker.requests + 1 >= self._options.max_worker_requests:
            self._serve_queue()

    def pool_changed(self) -> None:
        self._decided.cache_clear()
        self._can_split = any(w.state is State.UP and w.acts_as("prefill") for w in self._workers)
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
        """For a request in the queue, where no prefill leg waits."""
        is_open = worker.state is State.UP and worker.target.role != "prefill"
        return is_open and worker.requests < self._options.max_worker_requests

    def _splits(self, worker: Worker) -> bool:
        return self._can_split and worker.acts_as("decode")

    def _place(self, ticket: _Ticket) -> Lease | None:
        if not (choices := self._choices(ticket)):
            return None
        request, as_text = ticket.request, choices[0][2].mode == "text"
        keys = PromptKeys(
            request.token_ids,
            request.cache_salt,
            as_text,
            request.segments,
            request.adapter,
            request.images,
        )
        workers = [worker for worker, _, _ in choices]
        overlaps, credits = self._index.weigh(keys, [worker.cache for worker in workers])
        best = self._choose(keys, workers, credits) if len(workers) > 1 else 0
        lease = Lease(*choices[best], keys, overlaps[best])
        worker = lease.worker
        worker.requests += 1
        self._context[worker] = self._context.get(worker, 0) + keys.length
        worker.last_used = next(self._turns)
        lease.prefill_here()
        predictions = worker.cache.predictions(keys)
        if self._splits(worker):
            lease.awaited = min(predictions.underway(keys.marks), lease.overlap)
        self._index.book(worker.cache, keys)
        predictions.start_computing(keys.marks_past(lease.overlap))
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
            if not fits(needs, known.profile) or (needs.like and self.differ(needs.like, worker)):
                continue
            if (choice := decided.get(worker)) is None or choice[1] is not known:
                decision = decide(needs, known.profile, self._fallback)
                choice = decided[worker] = worker, known, decision
            if mode := choice[2].mode:
                tiers[2 * (worker in avoid) + (mode == "text")].append(choice)
        return tiers[0] or tiers[1] or tiers[2] or tiers[3]

    def _choose(self, keys: PromptKeys, workers: list[Worker], credits: list[int]) -> int:
        # A worker without requests has none that share the prompt, or compute any of it.
        busy = [worker.cache for worker in workers if worker.requests]
        sharers = self._index.sharers(keys, busy, max(credits))
        candidates = [
            Candidate(
                keys.length - credit,
                worker.prefill_tokens + worker.other_tokens,
                worker.requests + worker.other_requests,
                worker.requests and worker.cache.predictions(keys).underway(keys.marks),
                sharers,
                self._context.get(worker, 0),
            )
            for worker, credit in zip(workers, credits, strict=True)
        ]
        if self._can_split:
            candidates = [*map(self._as_split, workers, candidates)]
        return choose(self._cost, candidates, [worker.last_used for worker in workers])

    def _as_split(self, worker: Worker, candidate: Candidate) -> Candidate:
        """A decode worker fetches what it lacks. At full price, a hot prefix would never spread."""
        least = self._options.split_min_tokens
        if candidate.new_tokens <= least or not self._splits(worker):
            return candidate
        fetched = (candidate.new_tokens - least) // _TRANSFERS_PER_TOKEN
        return candidate._replace(new_tokens=least + fetched)

    def _time_left(self, ticket: _Ticket, waited_s: float) -> float:
        """How much longer the request may wait. Raises `ServeError` if that is no time."""
        options, needs, limit, busy = self._options, ticket.needs, 0.0, False
        decisions = decide_each(needs, self._workers, self._fallback)
        for worker, decision in decisions.items():
            if worker.target.role == "prefill":  # Whatever its state, it is not waited for.
                continue
            if needs.like and self.differ(needs.like, worker):
                decision = decisions[worker] = Decision(None, "weights")
            usable = decision is None or decision.mode is not None
            if worker in ticket.full:
                busy = True
            elif worker.state is State.CHECKING or (usable and worker.state is State.UP):
                busy |= worker.state is State.UP
                limit = max(limit, options.queue_timeout)
            elif usable:
                limit = max(limit, options.outage_wait)
        if all(worker.target.role == "prefill" for worker in decisions):
            limit = options.outage_wait
        if waited_s < limit:
            return limit - waited_s
        reason, error = refusal(needs, decisions, busy)
        metrics.REFUSALS.labels(reason).inc()
        raise error


def _no_choices(kind: Hashable) -> dict[Worker, _Choice]:
    return {}


def _rank(ticket: _Ticket) -> tuple[bool, int]:
    return ticket.needs.weights is None, ticket.request.priority
