"""Constrained output. llguidance itself runs in other processes, and this one never imports it."""

import json
import weakref
from array import array
from collections.abc import Collection
from concurrent.futures import Future
from itertools import count

from render_serve.engine_worker.grammars.fork_server import Setup
from render_serve.engine_worker.grammars.limits import Limits
from render_serve.engine_worker.grammars.matching import Source
from render_serve.engine_worker.grammars.processes import ForkServer
from render_serve.engine_worker.grammars.runner import Failure, Question, Runner, Runners
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import Overloaded, RenderError, ServeError, Unavailable

_PARAM = "structured_outputs"

_numbers = count()


class Grammar:
    """One sequence's place in its grammar. `record`, `ask`, `pause` and `close` never block."""

    def __init__(self, runner: Runner, after: tuple[int, ...], vocab_size: int) -> None:
        self._runner = runner
        self._number = next(_numbers)
        self._marker = array("I", after).tobytes()
        self._before = bytearray()
        self._tokens: list[int] = []  # Since the marker.
        self._question: Question | None = None
        self._mask_bytes = -(-vocab_size // 32) * 4
        self.active = not after
        weakref.finalize(self, runner.abandoned.append, self._number)

    def allowed(self) -> bytes:
        """A bit for each token, in words of 32. None is set if there is a `refusal`."""
        answer = self.ask().result()
        mask = b"" if isinstance(answer, Failure) else answer
        return mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0")

    def record(self, token: int) -> None:
        if self.active:
            self._tokens.append(token)
        else:
            self._before += array("I", [token])
            self.active = self._before.endswith(self._marker)

    def ask(self, *, running: bool = True) -> "Future[bytes | Failure]":
        """Starts on the mask that follows the recorded tokens, unless it has already."""
        if self._question is None or self._question.length < len(self._tokens):
            self._question = self._runner.ask(self._number, self._tokens, running=running)
        return self._question.answer

    def refusal(self, *, admitting: bool = False) -> ServeError | None:
        """Why the sequence cannot go on: a limit of the parser, or a token that does not fit."""
        answer = self.ask(running=not admitting).result()
        if not isinstance(answer, Failure):
            return None
        if answer.kind == "mismatch" and admitting:
            return RenderError(
                "the resumed tokens do not follow the output constraint", param="resumed_tokens"
            )
        if answer.kind == "invalid":
            return _invalid(answer.cause)
        error = {"evicted": Overloaded, "lost": Unavailable}.get(answer.kind, RenderError)
        return error(f"the output constraint failed: {answer.cause}", param=_PARAM)

    def pause(self) -> None:
        """Frees the matcher of a sequence that will not run for a while."""
        self._runner.pause(self._number)

    def close(self) -> None:
        self._runner.leave(self._number)
        self._question = None


class GrammarCompiler:
    """Safe to call from several threads."""

    def __init__(
        self,
        tokenizer_json: str,
        vocab_size: int,
        eos_token_ids: Collection[int],
        limits: Limits | None = None,
    ) -> None:
        """Takes up to a second, so it belongs to start-up. Raises `ValueError` or `OSError`."""
        limits = limits or Limits()
        server = ForkServer(Setup(tokenizer_json, vocab_size, list(eos_token_ids), limits))
        self._runners = Runners(server, limits)
        self._vocab_size = vocab_size

    def open(self, constraint: StructuredOutputs, cache_salt: str | None = None) -> Grammar:
        """A grammar that is compiled when it is first asked. Salts never share a process."""
        runner = self._runners.find(_source(constraint), cache_salt)
        return Grammar(runner, constraint.after_token_ids, self._vocab_size)

    def compile(self, constraint: StructuredOutputs) -> Grammar:
        """Raises `RenderError`, or another `ServeError` if the grammar is not at fault."""
        grammar = self.open(constraint)
        if error := grammar.refusal(admitting=True):
            grammar.close()
            raise error
        return grammar


def _source(constraint: StructuredOutputs) -> Source:
    if constraint.regex is not None:
        return Source("regex", constraint.regex)
    if constraint.grammar is not None:
        return Source("grammar", constraint.grammar)
    if constraint.choice is not None:
        return Source("choice", json.dumps(constraint.choice))
    try:
        return Source("json", json.dumps(constraint.schema or {}))
    except (ValueError, RecursionError) as error:
        raise _invalid(str(error)) from None


def _invalid(cause: str) -> RenderError:
    return RenderError(f"the output constraint cannot be used: {cause}", param=_PARAM)
