"""What sampling remembers about one sequence."""

import secrets
from array import array
from collections.abc import Collection

import numpy as np

from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.sampling import SamplingParams

# Dividing by less would only overflow.
_LOWEST_TEMPERATURE = 1e-5


class Usage:
    """The tokens that penalties apply to, and how often each one is in the output."""

    def __init__(self, prompt: list[int]) -> None:
        self._index = {token: index for index, token in enumerate(prompt)}
        self.tokens = array("q", prompt)
        self.counts = array("f", [0.0]) * len(prompt)

    def add(self, token: int) -> None:
        index = self._index.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0.0)
        self.counts[index] += 1


class SamplingState:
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
        ignore_eos = params.ignore_eos and grammar is None
        self.stop_ids = frozenset((*params.stop_token_ids, *(() if ignore_eos else eos_token_ids)))
        self._eos_token_ids = eos_token_ids
        self.biased_ids = array("q", params.logit_bias)
        self.biases = array("f", params.logit_bias.values())
        self.usage: Usage | None = None
        if params.repetition_penalty != 1:
            self.usage = Usage(np.unique(prompt).tolist())
        elif params.presence_penalty or params.frequency_penalty:
            self.usage = Usage([])
        self._adjusted = bool(self.usage or grammar or params.logit_bias)
        for token in prompt[self.position :].tolist():
            self.advance(token)

    @property
    def too_early(self) -> Collection[int]:
        """The tokens that would end the sequence before `min_tokens` or before its grammar."""
        if self.position < self.min_len:
            return self.stop_ids
        return self._eos_token_ids if self.grammar and not self.grammar.active else ()

    @property
    def adjusts_logits(self) -> bool:
        return self._adjusted or self.position < self.min_len

    def advance(self, token: int) -> None:
        self.position += 1
        if self.usage:
            self.usage.add(token)
        if self.grammar:
            self.grammar.record(token)
