"""Decides which tokens of which sequences run in the next step."""

import math
from bisect import insort
from collections import Counter, deque
from itertools import count
from operator import attrgetter

from render_serve.engine_worker.core.block_pool import BlockPool, Prefix
from render_serve.engine_worker.core.image_encoder import ImageEncoder
from render_serve.engine_worker.core.job import Chunk, Job
from render_serve.engine_worker.core.step_timer import StepTimer

_RANK = attrgetter("rank")
# A sequence that holds a seat this long while it waits for masks gives way to all others.
_STALL_SECONDS = 1.0


class Scheduler:
    """Every decoding sequence gets its token, and prompts share the rest of the budget by rank.

    A sequence starts only when its whole prompt fits, so a long prompt is never half computed
    and then dropped for lack of room that it could have foreseen.

    With a `StepTimer`, a step is also bounded in time while any sequence decodes.

    A prompt runs only as far as its images are encoded, and others pass it meanwhile. While the
    vision tower has work, it gets half of the prompts' share, and whatever they leave.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        token_budget: int,
        timer: StepTimer | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.pool = pool
        self.timer = timer
        self.encoder = encoder
        self.spare = (0.0, 0.0)  # The tokens and seconds that the last plan left for the tower.
        self.max_num_seqs = min(max_num_seqs, token_budget)
        self.token_budget = token_budget
        self.running: list[Job] = []  # Both lists are in order of rank.
        self.waiting: list[Job] = []
        self.preemptions = 0
        self._arrivals = count()

    def add(self, job: Job) -> None:
        job.rank = (job.request.priority, False, next(self._arrivals))
        insort(self.waiting, job, key=_RANK)

    def remove(self, job: Job) -> None:
        """Frees the job's blocks. Does nothing for a job that has ended."""
        if job.sampling.grammar:
            job.sampling.grammar.close()
        if job.table.blocks:
            self.running.remove(job)
            self.pool.release(job.table)
        elif job in self.waiting:
            self.waiting.remove(job)

    def plan(self) -> list[Chunk]:
        """The next step: sequences whose token is being drawn, others that decode, then prompts.

        The caller must run it, then `complete` it.
        """
        self._yield_to_priority()
        chunks: list[Chunk] = []
        others: list[Chunk] = []
        prefilling: deque[Job] = deque()
        block_size = self.pool.block_size
        for job in self.running:  # Preemption only takes jobs that this loop has not passed.
            computed = job.computed
            if job.row is not None and computed + 1 >= job.max_len:
                continue  # The token that is being drawn is its last.
            if computed % block_size == 0 and not self._grow(job):
                break
            if job.row is not None:
                chunks.append(Chunk(job, computed, computed + 1))
            elif job.images_end <= computed == len(job.table.tokens) - 1:
                others.append(Chunk(job, computed, computed + 1))
            elif job.hidden is None:
                prefilling.append(job)
            elif not job.mask_pending:
                others.append(Chunk(job, computed, computed))
        chunks += others
        decoding = chunks or any(job.hidden is not None for job in self.running)
        timer, seconds = self.timer if decoding else None, math.inf
        if timer:
            chunks, spent = _in_time(chunks, timer)
            seconds = max(timer.step_seconds - spent, timer.step_seconds / 2)
        budget = self.token_budget - len(chunks)
        kept_tokens, kept_seconds = 0, 0.0
        if self.encoder and self.encoder.busy:
            kept_tokens, kept_seconds = budget // 2, seconds / 2
            budget, seconds = budget - kept_tokens, seconds / 2
        while budget > 0 and seconds > 0 and (chosen := self._next_prefill(prefilling)):
            end = len(chosen.table.tokens)
            if self.encoder and chosen.computed < chosen.images_end:
                self._catch_up(chosen)
                if (end := self.encoder.reach(chosen)) <= chosen.computed:
                    continue
            chunk = Chunk(chosen, chosen.computed, min(end, chosen.computed + budget))
            if timer:
                whole, chunk = chunk, timer.cut(chunk, seconds)
                seconds -= timer.seconds(whole)
            chunks.append(chunk := chunk._replace(end=self.pool.cover(chosen.table, chunk.end)))
            budget -= chunk.end - chunk.start
            # Each layer writes all of a step's keys before it reads any, so a burst with one
            # prefix can share these blocks within this very step.
            self.pool.share(chosen.table, chunk.end, computed=False)
        if self.encoder:
            seconds = kept_seconds + max(seconds, 0)
            most = timer.tower_tokens(seconds) if timer else math.inf
            self.spare = (min(kept_tokens + budget, most), seconds)
        return chunks

    def complete(self, chunks: list[Chunk]) -> None:
        """Passes over the jobs that have ended since the plan."""
        block_size = self.pool.block_size
        for job, start, end in chunks:
            job.computed = end
            if start // block_size < end // block_size and job.table.blocks:
                self.pool.share(job.table, end, computed=True)
                self.pool.slide(job.table, end)

    def elapse(self, seconds: float) -> None:
        """Call it after each step, with the step's time."""
        for job in [job for job in self.running if job.stalled_seconds or job.hidden is not None]:
            if job.hidden is None:
                job.stalled_seconds = max(0.0, job.stalled_seconds - seconds)
            else:
                job.stalled_seconds += seconds
                if job.stalled_seconds > _STALL_SECONDS and not job.rank[1]:
                    job.rank = (job.request.priority, True, job.rank[2])
                    self.running.sort(key=_RANK)

    def _yield_to_priority(self) -> None:
        while (
            self.waiting
            and self.running
            and self.waiting[0].rank[:2] < self.running[-1].rank[:2]
            and self._room_for(self.waiting[0]) is None
        ):
            self._preempt()

    def _grow(self, job: Job) -> bool:
        """Finds room for the job's next token. False: the job itself had to give way."""
        end = min(job.computed + 1, len(job.table.tokens))
        while not (self.pool.grow(job.table) and self.pool.cover(job.table, end) == end):
            if self._preempt() is job:
                return False
        return True

    def _preempt(self) -> Job:
        job = self.running.pop()
        self.pool.release(job.table)
        job.computed, job.hidden = 0, None
        if job.sampling.grammar:
            job.sampling.grammar.pause()
        insort(self.waiting, job, key=_RANK)
        self.preemptions += 1
        return job

    def _next_prefill(self, prefilling: deque[Job]) -> Job | None:
        if self.waiting and (not prefilling or self.waiting[0].rank < prefilling[0].rank):
            prefix = self._room_for(self.waiting[0])
            if prefix is not None:
                return self._start(self.waiting.pop(0), prefix)
        return prefilling.popleft() if prefilling else None

    def _room_for(self, job: Job) -> Prefix | None:
        """The job's cached prefix, or None if it cannot start now."""
        # One that has just been preempted may still lack its last token.
        if len(self.running) >= self.max_num_seqs or job.row is not None:
            return None
        prefix = self.pool.match(job.table, job.reusable)
        # A spare block for each running job keeps a newcomer from being preempted at once.
        return prefix if self.pool.fits(job.table, prefix, len(self.running)) else None

    def _start(self, job: Job, prefix: Prefix) -> Job:
        self.pool.acquire(job.table, prefix)
        self.pool.grow(job.table)
        job.computed = len(prefix) * self.pool.block_size
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        insort(self.running, job, key=_RANK)
        return job

    def _catch_up(self, job: Job) -> None:
        """Takes the blocks that others have computed while the job waited for the same image."""
        prefix = self.pool.match(job.table, job.reusable)
        if (gain := len(prefix) * self.pool.block_size - job.computed) <= 0:
            return
        self.pool.release(job.table)
        self.pool.acquire(job.table, prefix)
        self.pool.grow(job.table)  # It needs no more blocks than it has just freed.
        job.computed += gain
        job.cached_tokens = min((job.cached_tokens or 0) + gain, job.computed)


def _in_time(chunks: list[Chunk], timer: StepTimer) -> tuple[list[Chunk], float]:
    """The decoding chunks that fit in a step, and their time.

    Each prompt gets one before any gets a second, so a request with a large `n` delays itself.
    Among prompts the cheap go first, but waiting makes a chunk cheaper, so none starves.
    """
    costs = {chunk.job: timer.seconds(chunk) for chunk in chunks}
    seen: Counter[int] = Counter()
    places = {}
    for job in sorted(costs, key=attrgetter("skipped"), reverse=True):
        seen[job.prompt_hash] += 1
        places[job] = (seen[job.prompt_hash], costs[job] / (1 + job.skipped))
    spent, limit = 0.0, timer.step_seconds
    for job in sorted(places, key=places.__getitem__):
        if spent and spent + costs[job] > limit:
            job.skipped += 1
        else:
            job.skipped = 0
            spent += costs[job]
    return [chunk for chunk in chunks if not chunk.job.skipped], spent
