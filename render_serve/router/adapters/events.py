"""Server-sent events from stock engines."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

import msgspec
import orjson

from render_serve.protocol.engine import FinishReason, TokenDelta
from render_serve.router.adapters.base import malformed
from render_serve.router.transport import WorkerFault, error_of

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
E = TypeVar("E")

_MAX_LINE = 1 << 26


def finish_reason(name: str | None) -> FinishReason | None:
    known: dict[str | None, FinishReason | None] = {None: None, "stop": "stop", "length": "length"}
    return known.get(name, "abort")


class EventDecoder(ABC, Generic[E]):
    def __init__(self, shape: type[E]) -> None:
        self._shape = shape
        self._pending = bytearray()
        self.done = False

    @abstractmethod
    def read(self, event: E | None) -> TokenDelta | None:
        """None stands for `[DONE]`."""

    def feed(self, data: bytes) -> list[TokenDelta]:
        self._pending += data
        if b"\n" not in data:
            if len(self._pending) > _MAX_LINE:
                raise WorkerFault("broken", "an event is too large")
            return []
        *lines, self._pending = self._pending.split(b"\n")
        deltas = []
        for line in lines:
            name, _, value = bytes(line).partition(b":")
            if name in (b"data", b"error") and (delta := self._read(name, value.strip())):
                deltas.append(delta)
                if delta.finish_reason is not None:
                    break
        return deltas

    def _read(self, name: bytes, value: bytes) -> TokenDelta | None:
        if value == b"[DONE]":
            return self.read(None)
        try:
            event: Any = orjson.loads(value)
            fields = msgspec.convert(event, dict[str, Any])
            if name == b"data" and not fields.get("error") and fields.get("object") != "error":
                return self.read(msgspec.convert(event, self._shape))
        except (orjson.JSONDecodeError, msgspec.ValidationError) as error:
            raise malformed("an event", error) from error
        inner = fields.get("error")
        code = (inner if isinstance(inner, dict) else fields).get("code")
        raise error_of(code if isinstance(code, int) else 500, fields)


class _Choice(msgspec.Struct):
    text: str = ""
    token_ids: list[Count] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None


class CompletionsDecoder(EventDecoder[_Chunk]):
    """For `/v1/completions` with token IDs in each choice. Usage comes after the last of them."""

    def __init__(self) -> None:
        super().__init__(_Chunk)
        self._last: TokenDelta | None = None
        self._cached: int | None = None

    def read(self, event: _Chunk | None) -> TokenDelta | None:
        if event is None:
            self.done = self._last is not None
            return self._last and self._last._replace(cached_tokens=self._cached)
        if event.usage and event.usage.prompt_tokens_details:
            self._cached = event.usage.prompt_tokens_details.cached_tokens
        if not event.choices:
            return None
        choice = event.choices[0]
        if choice.token_ids is None and choice.text:
            raise WorkerFault("failed", "it streams text without token IDs: it may be too old")
        stop = choice.stop_reason if isinstance(choice.stop_reason, int) else None
        delta = TokenDelta(choice.token_ids or [], finish_reason(choice.finish_reason), stop)
        if delta.finish_reason is None:
            return delta if delta.token_ids else None
        self._last = delta
        return None
