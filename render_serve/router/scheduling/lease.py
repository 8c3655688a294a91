"""What one request has booked on a worker."""

from dataclasses import dataclass

from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.worker import Inspected, Worker
from render_serve.router.scheduling.gate import Decision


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
    queued: int = 0  # What it adds to the worker's prefill load.
    # At a decode worker: how much of the overlap other requests have yet to bring there.
    awaited: int = 0

    @property
    def new_tokens(self) -> int:
        return self.keys.length - self.overlap

    def prefill_here(self) -> None:
        if not (self.prefilled or self.released):
            self.worker.prefill_tokens += self.new_tokens - self.queued
            self.queued = self.new_tokens

    def prefill_elsewhere(self) -> None:
        self.worker.prefill_tokens -= self.queued
        self.queued = 0

    def first_output(self) -> None:
        if not (self.prefilled or self.released):
            self.prefilled = True
            self.prefill_elsewhere()
            predictions = self.worker.cache.predictions(self.keys)
            predictions.stop_computing(self.keys.marks_past(self.overlap))
