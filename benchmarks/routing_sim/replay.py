"""Replays requests through the real index and one formula."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.routing_sim import worker as model
from benchmarks.routing_sim.formulas import Formula, View
from benchmarks.routing_sim.worker import Job, ModelWorker
from benchmarks.routing_sim.workloads import BLOCK, Request
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.scheduling.policy import Candidate
from tests.support.kv_events import check_index

WARM_UP = 0.25  # The share of requests that is left out of the figures.


class Result(NamedTuple):
    mean_ttft: float
    p90_ttft: float
    mean_latency: float
    hit_rate: float


class Setting:
    """Requests, timed so that workers would be this busy if every possible hit were a hit."""

    def __init__(self, requests: Sequence[Request], workers: int, load: float) -> None:
        self.workers = workers
        seen: set[int] = set()
        work = 0.0
        for request in requests:
            new = request.length - BLOCK * sum(block in seen for block in request.blocks[:-1])
            seen.update(request.blocks)
            share = model.STEP_S / (model.CACHE_BLOCKS * BLOCK)
            work += new * model.PREFILL_S + request.output * request.length * (
                model.CONTEXT_S + share
            )
        scale = work / (workers * load) / requests[-1].time
        self.arrivals = []
        for request in requests:
            ids = np.repeat(np.array(request.blocks, np.uint32), BLOCK)[: request.length]
            self.arrivals.append((request, ids, PromptKeys(ids, None), request.time * scale))


class _Seat:
    """A modelled worker, and what a router has booked on it."""

    def __init__(self, index: KvIndex) -> None:
        self.index, self.cache = index, index.add()
        self.cache.following = True
        self.engine = ModelWorker(lambda e: index.apply(self.cache, e), self._started, self._ended)
        self.requests = self.queued = self.context = self.last_used = 0
        self.active: Counter[int] = Counter()

    def view(self, job: Job, overlap: int, sharers: int) -> View:
        blocks, active, shared = job.request.blocks, self.active, 0
        while shared < len(blocks) and blocks[shared] in active:
            shared += 1
        underway = self.cache.sent.underway(job.keys.marks)
        new = job.request.length - overlap
        return View(
            overlap,
            Candidate(new, self.queued, self.requests, underway, sharers, self.context),
            (len(active) + len(blocks) - shared) * BLOCK,
            len(self.engine.waiting),
            self.engine.used / model.CACHE_BLOCKS,
        )

    def take(self, job: Job, new_tokens: int) -> None:
        job.booked, self.last_used = new_tokens, job.number + 1
        self.requests += 1
        self.context += job.request.length
        self.queued += new_tokens
        self.active.update(job.request.blocks)
        self.index.book(self.cache, job.keys)
        self.cache.sent.start_computing(job.keys.marks_past(job.request.length - new_tokens))
        self.engine.waiting.append(job)

    def _started(self, job: Job) -> None:
        self.queued -= job.booked
        self.cache.sent.stop_computing(job.keys.marks_past(job.request.length - job.booked))

    def _ended(self, job: Job) -> None:
        self.requests -= 1
        self.context -= job.request.length
        for block in job.request.blocks:
            self.active[block] -= 1
            if not self.active[block]:
                del self.active[block]
        # Events do not lag here, so there is nothing to remember.
        self.index.release(self.cache, job.keys, computed=False)


def replay(setting: Setting, formula: Formula) -> Result:
    jobs = [Job(number, *arrival) for number, arrival in enumerate(setting.arrivals)]
    now = 0.0
    index = KvIndex(1 << 30, 600.0, lambda: now)
    seats = [_Seat(index) for _ in range(setting.workers)]
    caches = [seat.cache for seat in seats]
    for job in jobs:
        if job.arrival > now:
            now = job.arrival
            for seat in seats:
                seat.engine.advance(now)
        overlaps = index.hits(job.keys, caches)
        sharers = index.sharers(job.keys, caches, max(overlaps))
        views = [seat.view(job, n, sharers) for seat, n in zip(seats, overlaps, strict=True)]
        chosen = formula(views, [seat.last_used for seat in seats])
        seats[chosen].take(job, views[chosen].offer.new_tokens)
    for seat in seats:
        seat.engine.advance(math.inf)
    check_index(index)
    jobs = jobs[int(WARM_UP * len(jobs)) :]
    ttft = np.array([job.first_token - job.arrival for job in jobs])
    return Result(
        float(ttft.mean()),
        float(np.percentile(ttft, 90)),
        float(np.mean([job.end - job.arrival for job in jobs])),
        sum(job.cached for job in jobs) / sum(job.request.length for job in jobs),
    )
