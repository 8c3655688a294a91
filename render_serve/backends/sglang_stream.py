"""Reads the events of SGLang's `/generate`."""

from typing import Any, Generic, TypeAlias, TypeVar

import msgspec

from render_serve.backends.client import WorkerFault, error_of
from render_serve.backends.streams import Count, Event, EventDecoder, finish_reason, up_to_stop
from render_serve.protocol.engine import (
    IMPOSSIBLE,
    Logprob,
    PositionLogprobs,
    SamplingParams,
    TokenDelta,
)

T = TypeVar("T")
_Entry: TypeAlias = tuple[float | None, Count, Any]  # A logprob, its token's ID, and no text.
_Top: TypeAlias = list[_Entry] | None
_EMPTY = msgspec.Raw(b"[]")


class _Finish(msgspec.Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


# Each event may repeat all that came before, so lists stay unparsed until we know what is new.
class _Meta(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count = 0
    cached_tokens: Count | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: msgspec.Raw = _EMPTY
    output_top_logprobs: msgspec.Raw = _EMPTY
    input_token_logprobs: msgspec.Raw = _EMPTY
    input_top_logprobs: msgspec.Raw = _EMPTY


class _Event(Event, kw_only=True):
    meta_info: _Meta
    output_ids: msgspec.Raw = _EMPTY


_IDS = msgspec.json.Decoder(list[Count])
_ENTRIES = msgspec.json.Decoder(list[_Entry])
_TOPS = msgspec.json.Decoder(list[_Top])


class _Column(Generic[T]):
    """A list that has one item for each token of the output."""

    def __init__(self, decoder: msgspec.json.Decoder[list[T]], cumulative: bool) -> None:
        self._decode, self._cumulative = decoder.decode, cumulative
        self._parsed = b"["
        self._ahead: list[T] = []  # A cumulative list can run ahead of its event's count.

    def take(self, raw: msgspec.Raw, count: int) -> list[T]:
        if self._cumulative:
            data = bytes(raw)[:-1] + b","  # So that "[5" is no start of "[56".
            if not data.startswith(self._parsed):
                raise WorkerFault("broken", "an event does not go on from the one before it")
            if new := self._decode(b"[" + data[len(self._parsed) : -1] + b"]"):
                self._parsed, self._ahead = data, self._ahead + new
            items, self._ahead = self._ahead[:count], self._ahead[count:]
        else:  # Older releases do not say which way they stream. The new items come last in both.
            items = self._decode(raw)[-count:] if count else []
        if len(items) != count:
            raise WorkerFault("failed", "it streams too few token IDs or logprobs: is it too old?")
        return items


class Decoder(EventDecoder[_Event]):
    def __init__(self, sampling: SamplingParams, cumulative: bool) -> None:
        super().__init__(_Event)
        self._sampling = sampling
        self._seen = 0
        self._ids = _Column(_IDS, cumulative)
        self._chosen = _Column(_ENTRIES, cumulative)
        self._tops = _Column(_TOPS, cumulative)

    def read(self, event: _Event | None) -> TokenDelta | None:
        if event is None:
            return None
        meta, finish, sampling = event.meta_info, event.meta_info.finish_reason, self._sampling
        if finish is not None and finish.type == "abort":
            raise error_of(finish.status_code or 500, {"message": finish.message})
        self.saw_prompt(meta.prompt_tokens)
        is_first, new = not self._seen, meta.completion_tokens - self._seen
        if not new and finish is None:
            return None
        self._seen, self.done = meta.completion_tokens, finish is not None
        ids = self._ids.take(event.output_ids, new)
        reason, logprobs, of_prompt = finish_reason(finish.type if finish else None), None, None
        if (count := sampling.logprobs) is not None:
            chosen = self._chosen.take(meta.output_token_logprobs, new)
            tops = self._tops.take(meta.output_top_logprobs, new) if count else []
            logprobs = _positions(chosen, tops, count)
        if is_first and (count := sampling.prompt_logprobs) is not None:
            chosen = _ENTRIES.decode(meta.input_token_logprobs)
            of_prompt = [
                None,
                *_positions(chosen, _TOPS.decode(meta.input_top_logprobs), count)[1:],
            ]
            if self.expected is not None:  # Where an image lies, it scores token 0.
                pairs = zip(of_prompt, self.expected.tolist(), strict=False)
                of_prompt = [p if p and p.chosen.token_id == ours else None for p, ours in pairs]
        # With ignore_eos it passes over the request's own stop tokens too.
        delta = TokenDelta(ids, reason, None, logprobs, meta.cached_tokens, of_prompt)
        return up_to_stop(delta, sampling.stop_token_ids)


def _positions(chosen: list[_Entry], tops: list[_Top], count: int) -> list[PositionLogprobs]:
    positions = []
    for i, entry in enumerate(chosen):
        listed = tops[i] if i < len(tops) else None
        top = [_logprob(other, rank) for rank, other in enumerate(listed or (), 1)]
        # It gives no ranks, so that of a token which is not among the best is unknown.
        rank = next((other.rank for other in top if other.token_id == entry[1]), 0)
        positions.append(PositionLogprobs(_logprob(entry, rank), top[:count]))
    return positions


def _logprob(entry: _Entry, rank: int) -> Logprob:
    return Logprob(entry[1], IMPOSSIBLE if entry[0] is None else entry[0], rank)
