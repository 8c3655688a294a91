"""Reads a worker's server-sent events as token deltas."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

import msgspec

from render_serve.api.offload import in_thread
from render_serve.backends.client import WorkerFault, error_of, loose_json
from render_serve.backends.exchange import Exchange
from render_serve.dialects.fields import Fields
from render_serve.dialects.logprobs import (
    read_completion_logprobs,
    read_prompt_logprobs,
    read_token_logprobs,
)
from render_serve.dialects.tokens.reader import FINISH_REASONS
from render_serve.fingerprint.differences import shared_prefix
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import FinishReason, SamplingParams, TokenDelta
from render_serve.protocol.errors import RenderError, ServeError, Unavailable, refuse
from render_serve.protocol.rendered import TokenIds

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
E = TypeVar("E", bound="Event")

_MAX_LINE = 1 << 26
# A prompt's logprobs come as one event, and this much of it takes some 10 ms to read.
_INLINE_BYTES = 1 << 17
_CALLERS_ERRORS = ("BadRequestError", "invalid_request_error")


def finish_reason(name: str | None) -> FinishReason | None:
    return None if name is None else FINISH_REASONS.get(name, "abort")


def up_to_stop(delta: TokenDelta, stops: Collection[int], ends: Collection[int] = ()) -> TokenDelta:
    """For an engine that goes on past a stop ID, until we hang up. `ends` are the model's own."""
    for count, token in enumerate(delta.token_ids, 1):
        if token in stops or token in ends:
            return delta._replace(
                token_ids=delta.token_ids[:count],
                finish_reason="stop",
                stop_reason=token if token in stops else None,
                logprobs=delta.logprobs and delta.logprobs[:count],
            )
    return delta


class Misexpanded(Unavailable):
    """An engine made other tokens of a prompt's images than we did."""


def check_expansion(ours: TokenIds, theirs: Sequence[int] | int) -> None:
    """`theirs` is the prompt that an engine says it runs, or only its length."""
    length = theirs if isinstance(theirs, int) else len(theirs)
    if length != len(ours):
        how = f"its prompt has {length} tokens, and ours {len(ours)}"
    elif not isinstance(theirs, int) and theirs != (ids := ours.tolist()):
        how = f"its prompt leaves ours at token {shared_prefix(ids, theirs)}"
    else:
        return
    raise Misexpanded(f"the worker expands an image another way: {how}")


class Event(msgspec.Struct):
    """The fields by which any engine's event shows that it is an error."""

    error: Any = None
    object: Any = None


@cache
def _json_decoder(shape: type[E]) -> msgspec.json.Decoder[E]:
    return msgspec.json.Decoder(shape)


class EventDecoder(ABC, Generic[E]):
    streams = True  # False: the reply is one JSON object, which stands for the only event.
    pauses = False  # The finish reason ends only this call, and another must carry on.
    expected: TokenIds | None = None  # Set where the engine expands the prompt's images itself.
    prompt_seen: Sequence[int] | int | None = None  # As first reported, if `expected` is set.

    def __init__(self, shape: type[E]) -> None:
        self._decode = _json_decoder(shape).decode
        self._pending = bytearray()
        self.done = False  # The worker has sent its last event.

    @abstractmethod
    def read(self, event: E | None) -> TokenDelta | None:
        """None stands for `[DONE]`."""

    def saw_prompt(self, reported: Sequence[int] | int | None) -> None:
        """For an event that has the expanded prompt's IDs, or its length. Raises `Misexpanded`."""
        if self.expected is not None and reported and self.prompt_seen is None:
            self.prompt_seen = reported
            check_expansion(self.expected, reported)

    def status_of(self, error: Json) -> int:
        """The HTTP status that an error event stands for. 400 blames the caller, 500 the worker."""
        if isinstance(code := error.get("code"), int):
            return code
        return 400 if error.get("type") in _CALLERS_ERRORS else 500

    def feed(self, data: bytes) -> list[TokenDelta]:
        """Raises `ServeError` or `WorkerFault`. No delta follows one with a finish reason."""
        *lines, rest = data.split(b"\n")
        if lines and self._pending:
            lines[0] = bytes(self._pending + lines[0])
            self._pending.clear()
        if rest:
            self._pending += rest
            if len(self._pending) > _MAX_LINE:
                raise WorkerFault("broken", "an event is too large")
        deltas = []
        for line in filter(None, lines):
            name, _, value = line.partition(b":")
            if name in (b"data", b"error") and (delta := self._read(name, value.strip())):
                deltas.append(delta)
                if delta.finish_reason is not None:
                    break
        return deltas

    def _read(self, name: bytes, value: bytes) -> TokenDelta | None:
        if value == b"[DONE]":
            return self.read(None)
        try:
            event = self._decode(value)
            if name == b"data" and not event.error and event.object != "error":
                return self.read(event)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._failure(name, value) or malformed("an event", error) from error
        raise self._failure(name, value) or WorkerFault("broken", "an error event makes no sense")

    def _failure(self, name: bytes, value: bytes) -> ServeError | WorkerFault | None:
        """What an error event says. It need not have the shape of the others."""
        fields = loose_json(value)
        if not isinstance(fields, dict):
            return None
        inner = fields.get("error")
        if name == b"data" and not inner and fields.get("object") != "error":
            return None
        status = self.status_of(inner if isinstance(inner, dict) else fields)
        # A 503 in a stream that has begun is a failure, not a sign of load.
        return error_of(500 if status == 503 else status, fields)


class _Choice(msgspec.Struct):
    text: str = ""
    token_ids: list[Count] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: dict[str, Any] | None = None
    prompt_logprobs: Any = None


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Event):
    choices: list[_Choice] = []
    usage: Usage | None = None
    prompt_logprobs: Any = None
    prompt_token_ids: list[Count] | None = None


class ChunkDecoder(EventDecoder[_Chunk]):
    """For vLLM's generate route, and for `/v1/completions` with token IDs in each choice.

    The delta that finishes the sequence is given out at `[DONE]`, since usage comes after it.
    """

    skims = True  # False: what `read` makes of an event depends on which token it holds.

    def __init__(self, sampling: SamplingParams, prompt: Sequence[int] = ()) -> None:
        super().__init__(_Chunk)
        self._sampling, self._prompt = sampling, prompt
        self._last: TokenDelta | None = None
        self._cached: int | None = None  # Reported, and not yet passed on.
        self._mould: tuple[bytes, bytes] | None = None  # Around the ID, if one is all that came.

    def feed(self, data: bytes) -> list[TokenDelta]:
        """An event that differs from the one before only in its token needs no parsing."""
        head, _, rest = data.partition(b'"token_ids":[')
        digits, _, tail = rest.partition(b"]")
        is_one_id = digits.isdigit() and digits >= b"1" and len(digits) < 10
        if is_one_id and (head, tail) == self._mould:
            return [TokenDelta([int(digits)])]
        is_one_line = not self._pending and data.endswith(b"\n") and b"\n" not in data.rstrip()
        self._mould, deltas = None, super().feed(data)
        is_plain = is_one_id and is_one_line and deltas == [TokenDelta([int(digits)])]
        # The ID is the choice's only if no other key, however it is spelt, has that name.
        if is_plain and self.skims and data.count(b'"token_ids"') == 1 and b"\\" not in data:
            self._mould = head, tail
        return deltas

    def read(self, event: _Chunk | None) -> TokenDelta | None:
        if event is None:
            delta, self._last = self._last, None
            self.done |= delta is not None
        else:
            if self.expected is not None:
                self.saw_prompt(event.prompt_token_ids or (event.usage or Usage()).prompt_tokens)
            if event.usage and event.usage.prompt_tokens_details:
                self._cached = event.usage.prompt_tokens_details.cached_tokens
            try:
                delta = self._delta(event) if event.choices else None
            except RenderError as error:
                raise malformed("an event", error) from error
            if delta and delta.finish_reason is not None:
                self._last, delta = delta, None
        if delta and self._cached is not None:
            delta, self._cached = delta._replace(cached_tokens=self._cached), None
        return delta

    def _delta(self, event: _Chunk) -> TokenDelta | None:
        choice, logprobs, of_prompt = event.choices[0], None, None
        if choice.token_ids is None and choice.text:
            raise WorkerFault("failed", "it streams text without token IDs: it may be too old")
        ids, finish = choice.token_ids or [], finish_reason(choice.finish_reason)
        if choice.logprobs and (count := self._sampling.logprobs) is not None:
            if "top_logprobs" in choice.logprobs:
                logprobs = read_completion_logprobs(Fields(choice.logprobs), ids, count)
            else:
                logprobs = read_token_logprobs(Fields(choice.logprobs), count)
            if len(logprobs) != len(ids):
                refuse("logprobs", "must have one entry for each token")
        if (scores := event.prompt_logprobs or choice.prompt_logprobs) is not None:
            fields = Fields({"prompt_logprobs": scores})
            of_prompt = read_prompt_logprobs(fields, self._sampling.prompt_logprobs, self._prompt)
        # It has found one of the `stop_hints`, and whether that ends the reply is for the routes.
        self.pauses |= finish == "stop" and isinstance(choice.stop_reason, str)
        stop = choice.stop_reason if isinstance(choice.stop_reason, int) else None
        return (
            TokenDelta(ids, finish, stop, logprobs, None, of_prompt)
            if ids or finish or of_prompt
            else None
        )


async def next_delta(
    exchange: Exchange, decoder: EventDecoder[Any], tap: Callable[[TokenDelta], bool] | None = None
) -> TokenDelta:
    """Raises `WorkerFault`, or `RenderError` if the worker blames the request.

    Events that arrive together become one delta, so a router that falls behind does less work.
    `tap` is as in `Tappable`.
    """
    deltas: Sequence[TokenDelta] = ()
    if tap is not None and decoder.streams:

        def take(data: bytes) -> bool:
            nonlocal deltas
            if not (deltas := decoder.feed(data)):
                return data.endswith(b"\n")  # A long event is left to the loop below.
            delta = deltas[0] if len(deltas) == 1 else TokenDelta.join(deltas)
            if delta.finish_reason or delta.logprobs or delta.prompt_logprobs is not None:
                return False
            deltas = ()
            if tap(delta):
                return True
            deltas = (TokenDelta([]),)
            return False

        await exchange.pour(take)
    received = 0
    while not deltas:
        if not (data := await (exchange.read() if decoder.streams else _as_events(exchange))):
            raise WorkerFault("broken", "the stream ended before the sequence did")
        received += len(data)
        if received > _INLINE_BYTES and b"\n" in data:
            deltas = await in_thread(partial(decoder.feed, data))
        else:
            deltas = decoder.feed(data)
    if deltas[-1].finish_reason == "abort":  # Not at the caller's wish, so a failure.
        raise WorkerFault("broken", "the worker aborted the sequence")
    if decoder.done:
        # Only a reply that was read to its end leaves a connection that can be used again.
        with contextlib.suppress(WorkerFault):
            await exchange.read_all()
    return TokenDelta.join(deltas)


async def _as_events(exchange: Exchange) -> bytes:
    reply = await exchange.read_all()
    return reply and b"data: %b\ndata: [DONE]\n" % reply.replace(b"\n", b" ")


def malformed(what: str, error: Exception) -> WorkerFault:
    return WorkerFault("broken", f"{what} makes no sense: {error}"[:200])
