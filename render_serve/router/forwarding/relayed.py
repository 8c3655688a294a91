"""Reads along in a reply that goes out as the worker wrote it, in any of the APIs."""

import contextlib
from typing import Any

import msgspec

from render_serve.api.timeline import Decode, Timeline
from render_serve.backends.client import WorkerFault, error_of
from render_serve.backends.streams import Event, EventDecoder
from render_serve.dialects.writing import ERROR_TYPES
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenDelta

_MOST_WHOLE_BYTES = 4 << 20  # It is read on the event loop, at about a millisecond for each MiB.
_MOST_CHOICES = 1024
# In the engines' own words. Any other reason is a way to say that the model ended its turn.
_FINISH_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("abort", "error", "cancelled", "failed"), "abort"),
    "incomplete": "length",
}


class _Choice(msgspec.Struct):
    index: int = 0
    text: Any = None
    delta: Any = None
    finish_reason: Any = None


class _AnyEvent(Event):
    """Also a whole reply."""

    type: Any = None
    code: Any = None
    message: Any = None
    response: Any = None
    choices: list[_Choice] | None = None
    delta: Any = None
    usage: Any = None
    stop_reason: Any = None
    status: Any = None


class RelayReader(EventDecoder[_AnyEvent]):
    """Notes a reply's times, counts and ending. `feed` raises at an error event.

    An event does not say how many tokens it holds, so each that has output stands for one.
    """

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(_AnyEvent)
        self._timeline = timeline
        self._decodes: dict[int, Decode] = {}
        self._outputs: dict[int, int] = {}  # By choice, in the data that is being fed.

    def feed(self, data: bytes) -> list[TokenDelta]:
        try:
            return super().feed(data)
        finally:
            while self._outputs:
                index, events = self._outputs.popitem()
                self._decode_of(index).heard(events)

    def read_whole(self, data: bytes) -> None:
        """It does not show when its tokens were made."""
        if len(data) <= _MOST_WHOLE_BYTES:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                reply = self._decode(data)
                self._read_openai(reply)
                self._finish(0, reply.stop_reason or reply.status)

    def read(self, event: _AnyEvent | None) -> None:
        if event is None:
            return
        kind, delta = event.type, event.delta
        if not isinstance(kind, str):
            self._read_openai(event)
        elif kind == "content_block_delta" or (kind.endswith(".delta") and delta):
            self._outputs[0] = self._outputs.get(0, 0) + 1
        elif kind == "message_start":  # Its zeros stand for what is not known yet.
            usage = _object(_object(event.message).get("usage"))
            self._count({name: count for name, count in usage.items() if "input" in name and count})
        elif kind == "message_delta":
            self._count(event.usage)
            self._finish(0, _object(delta).get("stop_reason"))
        elif kind in ("response.completed", "response.incomplete"):
            self._count(_object(event.response).get("usage"))
            self._finish(0, _object(event.response).get("status"))
        elif kind == "response.failed" and isinstance(event.response, dict):
            raise _failure(event.response.get("error"))
        elif kind == "error":
            raise _failure({"code": event.code, "message": event.message})

    def status_of(self, error: Json) -> int:
        """Whatever is not the worker's own fault is the caller's to deal with."""
        named = (status for status, kind in ERROR_TYPES.items() if kind == error.get("type"))
        return 500 if next(named, super().status_of(error)) >= 500 else 400

    def _read(self, name: bytes, value: bytes) -> None:
        try:
            super()._read(name, value)
        except WorkerFault as fault:
            if fault.kind != "broken":  # The client may well read an event that we cannot.
                raise

    def _read_openai(self, event: _AnyEvent) -> None:
        for choice in event.choices or ():
            index, delta = choice.index, _object(choice.delta)
            # A chat's first event has only the role, and may come before the prompt is computed.
            if choice.text or sum(map(bool, delta.values())) > bool(delta.get("role")):
                self._outputs[index] = self._outputs.get(index, 0) + 1
            if choice.finish_reason:
                self._finish(index, choice.finish_reason)
        if event.usage:
            self._count(event.usage)

    def _decode_of(self, index: int) -> Decode:
        if (index := index % _MOST_CHOICES) not in self._decodes:
            self._decodes[index] = self._timeline.decode()
        return self._decodes[index]

    def _finish(self, index: int, reason: object) -> None:
        if isinstance(reason, str):
            self._decode_of(index).finish_reason = _FINISH_REASONS.get(reason, "stop")

    def _count(self, usage: object) -> None:
        timeline, fields = self._timeline, _object(usage)
        details = fields.get("prompt_tokens_details") or fields.get("input_tokens_details")
        counts = {k: v for k, v in (fields | _object(details)).items() if type(v) is int}
        if (prompt := counts.get("prompt_tokens", counts.get("input_tokens"))) is not None:
            apart = ("cache_read_input_tokens", "cache_creation_input_tokens")  # For Anthropic.
            timeline.prompt_tokens = prompt + sum(counts.get(name, 0) for name in apart)
        if (
            cached := counts.get("cached_tokens", counts.get("cache_read_input_tokens"))
        ) is not None:
            timeline.cached_tokens = cached
        if (output := counts.get("completion_tokens", counts.get("output_tokens"))) is not None:
            timeline.output_tokens = output


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _failure(error: object) -> Exception:
    # The Responses API has one code for the server's own fault.
    code = _object(error).get("code")
    return error_of(500 if code in (None, "server_error") else 400, error)
