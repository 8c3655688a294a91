"""What a grammar's process does: it compiles one grammar, and computes its sequences' masks.

It reads a pickled `Source` and answers None. Then it reads `Work` after `Work`, and answers each
`Move` with a mask. In place of either answer, a string is llguidance's error.
"""

import json
import os
import pickle
import signal
import socket
import time
from typing import TYPE_CHECKING, Literal, NamedTuple

from render_serve.engine_worker.grammars.limits import Limits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COSTLY_MASK_SECONDS = 0.05
# Models write JSON compactly or indented. Unbounded white space would let a weak one ramble.
_JSON_WHITESPACE = r"[ ]|\n[ \t]{0,32}"


class Source(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # A schema or a list of choices is in JSON.


class Move(NamedTuple):
    sequence: int  # One that the process does not hold starts from the beginning.
    tokens: list[int]
    hold: bool  # Whether to keep its matcher for the next move.


class Work(NamedTuple):
    dropped: set[int]
    moves: list[Move]


def serve(channel: socket.socket, tokenizer: "LLTokenizer", limits: Limits) -> None:
    """Raises `EOFError` or `OSError` once the worker hangs up."""
    reader = channel.makefile("rb")
    source = pickle.load(reader)
    _allow(limits.compile_seconds)
    start = compile_source(source, tokenizer)
    channel.sendall(pickle.dumps(start if isinstance(start, str) else None))
    held: dict[int, LLMatcher] = {}
    while not isinstance(start, str):
        dropped, moves = pickle.load(reader)
        for sequence in dropped:
            del held[sequence]
        for sequence, tokens, hold in moves:
            _allow(limits.mask_seconds if len(tokens) <= 1 else limits.compile_seconds)
            matcher = held.pop(sequence, None) or (start.deep_copy() if tokens or hold else start)
            if hold:
                held[sequence] = matcher
            channel.sendall(pickle.dumps(_mask_after(matcher, tokens)))


def _allow(seconds: float) -> None:
    """SIGPROF has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _mask_after(matcher: "LLMatcher", tokens: list[int]) -> bytes | str:
    for token in tokens:
        matcher.consume_token(token)
    began = time.thread_time()
    mask = matcher.compute_bitmask()
    if time.thread_time() - began > _COSTLY_MASK_SECONDS:
        os.nice(19)  # From now on it gives way to other grammars too.
    return _one_line(matcher.get_error()) if matcher.is_error() else mask


def compile_source(source: Source, tokenizer: "LLTokenizer") -> "LLMatcher | str":
    from llguidance import LLMatcher, LLParserLimits

    try:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, _translate(source), log_level=0, limits=limits)
    except ValueError as error:
        return _one_line(str(error))
    # A grammar that matches nothing shows it at the first mask.
    matcher.compute_bitmask()
    return _one_line(matcher.get_error()) if matcher.is_error() else matcher


def _translate(source: Source) -> str:
    from llguidance import LLMatcher

    if source.kind == "regex":
        return LLMatcher.grammar_from_regex(source.text)
    if source.kind == "grammar":
        return LLMatcher.grammar_from_lark(source.text)
    if source.kind == "choice":
        if not (choices := json.loads(source.text)):
            raise ValueError("choice is empty")
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in choices)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    return LLMatcher.grammar_from_json_schema(
        source.text, defaults={"whitespace_pattern": _JSON_WHITESPACE}
    )


def _one_line(message: str) -> str:
    return " ".join(message.split())[:500]
