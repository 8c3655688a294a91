"""What sampling remembers about one sequence."""

import secrets
from array import array
from bisect import bisect_left
from collections.abc import Collection
from functools import cached_property

import numpy as np
import numpy.typing as npt

from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.rendered import TokenIds

# Dividing by less would only overflow.
_LOWEST_TEMPERATURE = 1e-5
_IDS_PER_PASS = 10_000


def _distinct(tokens: TokenIds | npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Sorted. On a whole vocabulary, `np.unique` takes milliseconds."""
    return np.flatnonzero(np.bincount(tokens))


class TokenCounts:
    """The tokens that penalties apply to, and how often each one is in the output."""

    def __init__(self, prompt: TokenIds) -> None:
        self.tokens = array("q", _distinct(prompt).tobytes())
        self.counts = array("f", [0.0]) * len(self.tokens)
        self._sorted = len(self.tokens)  # The prompt's tokens are found by bisection.
        self._later: dict[int, int] = {}

    def add(self, token: int) -> None:
        index = bisect_left(self.tokens, token, hi=self._sorted)
        if index == self._sorted or self.tokens[index] != token:
            index = self._later.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0.0)
        self.counts[index] += 1


class SamplingState:
    """Arrays are made on first use, so that a sequence which waits its turn holds none."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: TokenIds,
        eos_token_ids: Collection[int],
        grammar: Grammar | None = None,
    ) -> None:
        """`grammar` must not have seen the resumed tokens yet."""
        self.params = params
        self.grammar = grammar
        self.greedy = params.temperature < _LOWEST_TEMPERATURE
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % (1 << 64)
        self.position = len(prompt) - params.resumed_tokens  # Of the next token.
        self.min_len = len(prompt) + params.min_tokens
        # A finished grammar allows nothing but the end, so `ignore_eos` yields to it.
        self._ignore_eos = params.ignore_eos and grammar is None
        self._eos_token_ids = eos_token_ids
        self.seen: TokenCounts | None = None
        if params.repetition_penalty != 1:
            self.seen = TokenCounts(prompt)
        elif params.presence_penalty or params.frequency_penalty:
            self.seen = TokenCounts(prompt[:0])
        self._adjusted = bool(self.seen or grammar or params.logit_bias)
        for token in prompt[self.position :].tolist():
            self.advance(token)

    @cached_property
    def bias(self) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float32]]:
        bias = self.params.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    @cached_property
    def stop_ids(self) -> npt.NDArray[np.int64]:
        ends = () if self._ignore_eos else self._eos_token_ids
        return _distinct(np.fromiter((*self.params.stop_token_ids, *ends), np.int64))

    def stops_at(self, token: int) -> bool:
        index = self.stop_ids.searchsorted(token)
        return bool(index < len(self.stop_ids) and self.stop_ids[index] == token)

    @property
    def too_early(self) -> npt.NDArray[np.int64]:
        """The tokens that would end the sequence before `min_tokens` or before its grammar."""
        if self.position < self.min_len:
            return self.stop_ids
        delayed = self.grammar and not self.grammar.active
        return np.fromiter(self._eos_token_ids if delayed else (), np.int64)

    @property
    def passes(self) -> float:
        """Roughly what a token costs to sample, where a greedy one with its logits is 1."""
        params = self.params
        filtered = params.top_p < 1 or params.top_k > 0
        drawing = 0 if self.greedy else 3 if filtered else 1
        scoring = 0 if params.logprobs is None else 2
        ids = len(params.logit_bias) + len(params.stop_token_ids)
        ids += len(self.seen.tokens) if self.seen else 0
        return 1 + drawing + scoring + bool(self.grammar) + ids / _IDS_PER_PASS

    @property
    def adjusts_logits(self) -> bool:
        return self._adjusted or self.position < self.min_len

    def advance(self, token: int) -> None:
        self.position += 1
        if self.seen:
            self.seen.add(token)
        if self.grammar:
            self.grammar.record(token)
