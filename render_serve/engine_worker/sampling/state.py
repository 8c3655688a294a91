"""What sampling remembers about one sequence."""

import secrets
import struct
from array import array
from bisect import bisect_left
from collections.abc import Collection
from functools import cached_property

import numpy as np
import numpy.typing as npt

from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.kernels.draws import pack_settings
from render_serve.kernels.edits import Edit, Words
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.rendered import TokenIds

# Dividing by less would only overflow.
_LOWEST_TEMPERATURE = 1e-5
_IDS_PER_PASS = 10_000


def _distinct(tokens: TokenIds | npt.NDArray[np.int64]) -> "array[int]":
    """Sorted. On a whole vocabulary, `np.unique` takes milliseconds."""
    return array("i", np.flatnonzero(np.bincount(tokens)).astype(np.int32).tobytes())


def _allows_others(mask: bytes, tokens: Words, vocab_size: int) -> bool:
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little")
    allowed[np.frombuffer(tokens, np.int32)] = 0
    return bool(allowed.any())


class TokenCounts:
    """The tokens that penalties apply to, and how often each one is in the output."""

    def __init__(self, prompt: TokenIds) -> None:
        self.tokens = _distinct(prompt)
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
        self.reports_processed = (
            params.logprobs is not None and params.logprobs_mode == "processed_logprobs"
        )
        self.settings = pack_settings(
            secrets.randbits(64) if params.seed is None else params.seed,
            0 if self.greedy else 1 / params.temperature,
            params.min_p,
            params.top_p,
            params.top_k,
            self.reports_processed,
        )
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
        self.adjusts_logits = self._adjusted or self.position < self.min_len
        for token in prompt[self.position :].tolist():
            self.advance(token)

    @cached_property
    def _bias(self) -> tuple[bytes, bytes]:
        bias = self.params.logit_bias
        tokens, values = np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)
        return tokens.tobytes(), values.tobytes()

    @cached_property
    def _penalties(self) -> bytes:
        params = self.params
        costs = (params.frequency_penalty, params.presence_penalty)
        return struct.pack("3f", params.repetition_penalty, *costs)

    @cached_property
    def _stop_ids(self) -> "array[int]":
        ends = () if self._ignore_eos else self._eos_token_ids
        return _distinct(np.fromiter((*self.params.stop_token_ids, *ends), np.int64))

    def stops_at(self, token: int) -> bool:
        ids = self._stop_ids
        index = bisect_left(ids, token)
        return index < len(ids) and ids[index] == token

    def edit(self, row: int, vocab_size: int) -> Edit:
        """Shares this state's arrays, so it holds only until `advance`."""
        params, grammar = self.params, self.grammar
        seen: Words = self.seen.tokens if self.seen else b""
        counted = params.frequency_penalty or params.presence_penalty
        counts: Words = self.seen.counts if self.seen and counted else b""
        # These would end the sequence before `min_tokens`, or before its grammar.
        banned: Words = b""
        if self.position < self.min_len:
            banned = self._stop_ids if len(self._stop_ids) < vocab_size else b""
        elif grammar and not grammar.active:
            banned = array("i", self._eos_token_ids)
        allowed = grammar.allowed() if grammar and grammar.active else b""
        if allowed and banned and not _allows_others(allowed, banned, vocab_size):
            banned = b""  # Where the grammar can only end, it wins over `min_tokens`.
        return Edit(row, *self._bias, seen, counts, banned, allowed, self._penalties)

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

    def advance(self, token: int) -> None:
        self.position += 1
        if not self.adjusts_logits:
            return
        self.adjusts_logits = self._adjusted or self.position < self.min_len
        if self.seen:
            self.seen.add(token)
        if self.grammar:
            self.grammar.record(token)
