"""Constrained output, through llguidance. An engine without a tokenizer never imports it."""

import json
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from render_serve.protocol.errors import RenderError
from render_serve.protocol.sampling import StructuredOutputs

if TYPE_CHECKING:
    from llguidance import LLMatcher

_PARAM = "structured_outputs"
# Models write JSON compactly or indented. Unbounded white space would let a weak one ramble.
_JSON_WHITESPACE = r"[ ]|\n[ \t]{0,32}"


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", after: tuple[int, ...], vocab_size: int) -> None:
        self._matcher = matcher
        self._after = after
        self._recent: deque[int] = deque(maxlen=len(after))
        self._vocab_size = vocab_size
        self.active = not after

    @property
    def error(self) -> str | None:
        """Why the sequence cannot go on: a limit of the parser, or a token that does not fit."""
        return _one_line(self._matcher.get_error()) if self._matcher.is_error() else None

    def allowed(self) -> npt.NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self.active:
            self._recent.append(token)
            self.active = tuple(self._recent) == self._after
        else:
            self._matcher.consume_token(token)


class GrammarCompiler:
    """Safe to call from several threads. Compiling can take a second, and releases the GIL."""

    def __init__(
        self, tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        """Holds the GIL for up to a second, so it belongs to start-up. Raises `ValueError`."""
        from llguidance import LLTokenizer

        self._vocab_size = vocab_size
        self._tokenizer = LLTokenizer(
            tokenizer_json, n_vocab=vocab_size, eos_token=list(eos_token_ids) or None
        )

    def compile(self, constraint: StructuredOutputs) -> Grammar:
        """Raises `RenderError`."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._tokenizer, _source(constraint), log_level=0, limits=limits)
        except ValueError as error:
            raise _invalid(str(error)) from error
        # A grammar that matches nothing shows it at the first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _invalid(matcher.get_error())
        return Grammar(matcher, constraint.after_token_ids, self._vocab_size)


def _source(constraint: StructuredOutputs) -> str:
    from llguidance import LLMatcher

    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.grammar is not None:
        return LLMatcher.grammar_from_lark(constraint.grammar)
    if constraint.choice is not None:
        if not constraint.choice:
            raise ValueError("choice is empty")
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in constraint.choice)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    schema = {"type": "object"} if constraint.json is None else dict(constraint.json)
    return LLMatcher.grammar_from_json_schema(
        json.dumps(schema), defaults={"whitespace_pattern": _JSON_WHITESPACE}
    )


def _invalid(cause: str) -> RenderError:
    return RenderError(f"the output constraint cannot be used: {_one_line(cause)}", param=_PARAM)


def _one_line(message: str) -> str:
    return " ".join(message.split())[:500]
