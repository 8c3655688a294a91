"""A modelled engine: continuous batching, chunked prefill, and a finite prefix cache.

The constants are round figures for an 8B model on one H100. They were not measured.
"""

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.routing_sim.workloads import BLOCK, Request
from render_serve.protocol.rendered import TokenIds
from render_serve.router.kv.events import Event, Removed, Stored
from render_serve.router.kv.predictions import PromptKeys

STEP_S = 8e-3  # Reading the weights.
PREFILL_S = 50e-6  # For each prompt token.
CONTEXT_S = 44e-9  # For each cached token that a decoding sequence reads.
CHUNK = 2048
CACHE_BLOCKS = 880


@dataclass(eq=False)
class Job:
    number: int
    request: Request
    token_ids: TokenIds
    keys: PromptKeys
    arrival: float
    booked: int = 0
    cached: int = 0
    computed: int = 0
    first_token: float = math.nan
    end: float = math.nan

    @property
    def shared(self) -> tuple[int, ...]:
        return self.request.blocks[: self.request.length // BLOCK]

    @property
    def private(self) -> int:
        return -(-(self.request.length % BLOCK + self.request.output) // BLOCK)


class ModelWorker:
    def __init__(
        self,
        publish: Callable[[list[Event]], None],
        first_token: Callable[[Job], None],
        finish: Callable[[Job], None],
    ) -> None:
        self._publish, self._first_token, self._finish = publish, first_token, finish
        self.waiting: deque[Job] = deque()
        self.used = 0  # Blocks that admitted sequences hold.
        self._now = 0.0  # When the step in progress began.
        self._step: tuple[float, list[tuple[Job, int]]] | None = None
        self._prefilling: Job | None = None
        self._decoding: list[tuple[int, int, Job]] = []  # By the step at which each ends.
        self._steps = self._context = 0
        self._held: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    def advance(self, until: float) -> None:
        while True:
            if self._step is None:
                self._step = self._plan()
            duration, chunks = self._step
            if not chunks and not self._decoding:
                self._now, self._step = until, None
                return
            if self._now + duration > until:
                return
            steps = 1
            if not chunks and not self._admissible():  # Nothing changes until a sequence ends.
                left = self._decoding[0][0] - self._steps
                steps = int(min(left, (until - self._now) / duration)) or 1
            self._now, self._steps, self._step = (
                self._now + steps * duration,
                self._steps + steps,
                None,
            )
            self._end_step(chunks)

    def _plan(self) -> tuple[float, list[tuple[Job, int]]]:
        budget, chunks = CHUNK, []
        while budget and (job := self._prefilling or self._admit()):
            size = min(budget, job.request.length - job.computed)
            budget -= size
            job.computed += size
            chunks.append((job, size))
            self._prefilling = job if job.computed < job.request.length else None
        return STEP_S + (CHUNK - budget) * PREFILL_S + self._context * CONTEXT_S, chunks

    def _admissible(self) -> bool:
        if not self.waiting:
            return False
        job = self.waiting[0]
        needed = job.private + sum(block not in self._held for block in job.shared)
        return self.used + needed <= CACHE_BLOCKS

    def _admit(self) -> Job | None:
        """As in vLLM, blocks are cached and announced when they are scheduled."""
        if not self._admissible():
            return None
        job = self.waiting.popleft()
        shared, held, idle = job.shared, self._held, self._idle
        hit = next(
            (n for n, b in enumerate(shared) if b not in held and b not in idle), len(shared)
        )
        for block in shared:
            idle.pop(block, None)
            self.used += block not in held
            held[block] += 1
        self.used += job.private
        excess = max(self.used + len(idle) - CACHE_BLOCKS, 0)
        events: list[Event] = [Removed([idle.popitem(last=False)[0] for _ in range(excess)])]
        if hit < len(shared):
            tokens = job.token_ids[hit * BLOCK : len(shared) * BLOCK]
            events.append(Stored(shared[hit:], shared[hit - 1] if hit else None, tokens, BLOCK))
        self._publish(events)
        job.cached = job.computed = min(hit * BLOCK, job.request.length - 1)
        return job

    def _end_step(self, chunks: list[tuple[Job, int]]) -> None:
        for job, _ in chunks:
            if job is not self._prefilling:
                job.first_token = self._now
                self._first_token(job)
                self._context += job.request.length
                ends = self._steps + job.request.output - 1
                heapq.heappush(self._decoding, (ends, job.number, job))
        while self._decoding and self._decoding[0][0] <= self._steps:
            job = heapq.heappop(self._decoding)[2]
            job.end = self._now
            self._context -= job.request.length
            self.used -= job.private
            for block in reversed(job.shared):
                self._held[block] -= 1
                if not self._held[block]:
                    del self._held[block]
                    self._idle[block] = None
                    self.used -= 1
            self._finish(job)
