"""Predicts how long a chunk takes, so that a step can be kept short while sequences stream.

Work is counted from the model's shape, and its speed is measured on the steps so far. A small
step is mostly overhead, so predictions err on the slow side and steps grow to their size.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

from render_serve.engine_worker.core.job import Chunk
from render_serve.engine_worker.models.config import ModelConfig

_STEP_SECONDS = 0.15
# On a model too slow for that, smaller steps would do little but read the weights.
_LEAST_STEP_TOKENS = 96
# Reading a sequence's keys and values costs about as much as this many more queries.
_CACHE_READ_QUERIES = 2
_SCORING_PASSES = 2


class StepTimer:
    def __init__(self, config: ModelConfig) -> None:
        # One query against one key in one layer, where a token's pass through the weights is 1.
        self._key_work = 2 * config.num_heads * config.head_dim / config.token_work
        self._windows = Counter(window or config.max_model_len for window in config.windows)
        self._token_seconds = 0.0
        self._pass_seconds = 0.0  # For one pass over one row of logits.
        self._least_seconds = math.inf

    @property
    def step_seconds(self) -> float:
        return max(_STEP_SECONDS, self._least_seconds)

    def tower_tokens(self, seconds: float) -> float:
        """The most work for the vision tower in this much of a step.

        A long step stands for a number of tokens. After nothing but small steps it is far too
        long, and the tower, which goes by the clock, would fill it.
        """
        least = self._least_seconds
        return _LEAST_STEP_TOKENS * seconds / least if least > _STEP_SECONDS else math.inf

    def seconds(self, chunk: Chunk) -> float:
        return self._tokens(chunk) * self._token_seconds + _passes(chunk) * self._pass_seconds

    def cut(self, chunk: Chunk, seconds: float) -> Chunk:
        """As much of the chunk as takes that long, but at least one token."""
        job, start, end = chunk
        ends = range(start + 2, end + 1)
        more = bisect_right(ends, seconds, key=lambda end: self.seconds(Chunk(job, start, end)))
        return Chunk(job, start, start + 1 + more)

    def measure(self, chunks: Iterable[Chunk]) -> tuple[float, float]:
        """The work of a step that has yet to run, for `learn`."""
        work = [(self._tokens(chunk), _passes(chunk)) for chunk in chunks]
        return sum(tokens for tokens, _ in work), sum(passes for _, passes in work)

    def learn(self, work: tuple[float, float], forward: float, rest: float) -> None:
        """Takes the seconds of the forward pass, and of the logits and all that is done to them."""
        tokens, passes = work
        if tokens:
            self._token_seconds = _follow(self._token_seconds, forward / tokens)
            # At the best speed so far, so that steps do shrink while the host is busy.
            least = _LEAST_STEP_TOKENS * self._token_seconds
            self._least_seconds = min(self._least_seconds, least)
        if passes:
            self._pass_seconds = _follow(self._pass_seconds, rest / passes)

    def _tokens(self, chunk: Chunk) -> float:
        _, start, end = chunk
        if start == end:
            return 0.0
        depth = (start + end) / 2
        keys = sum(min(window, depth) * layers for window, layers in self._windows.items())
        return end - start + (end - start + _CACHE_READ_QUERIES) * keys * self._key_work


def _passes(chunk: Chunk) -> float:
    job, start, end = chunk
    scoring = (end - start) * _SCORING_PASSES if job.scoring_prompt else 0
    return scoring + (job.sampling.passes if end == len(job.table.tokens) else 0)


def _follow(old: float, new: float) -> float:
    """A slowdown counts at once, and a speed-up by halves."""
    return max(new, (old + new) / 2)
