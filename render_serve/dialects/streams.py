"""The two forms of stream: chunks of one choice each, and items that open, grow and close."""

import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import orjson

from render_serve.dialects.logprobs import chosen_logprobs
from render_serve.dialects.writing import (
    DONE,
    Reply,
    broken_calls_as_text,
    data_event,
    for_whole_reply,
    join_steps,
    named_event,
    write_usage,
    write_warnings,
)
from render_serve.protocol.conversation import Json
from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    Step,
)

Kind: TypeAlias = Literal["text", "reasoning", "call"]

# Most events differ from the one before only in their text. A mould is the bytes around that. It
# is cut from an event written in the usual way, with a text that no caller can know.
Mould: TypeAlias = list[bytes]
SLOT = secrets.token_hex(16)
_SLOT_JSON = orjson.dumps(SLOT)
_KINDS: dict[type, Kind] = {
    ContentDelta: "text",
    ReasoningDelta: "reasoning",
    ArgumentsDelta: "call",
}


def only_text(step: Step) -> ContentDelta | ReasoningDelta | ArgumentsDelta | None:
    """The step's event, if some text is all that it adds."""
    has_logprobs = step.logprobs is not None or step.prompt_logprobs is not None
    if len(step.events) == 1 and step.finish_reason is None and not has_logprobs:
        event = step.events[0]
        if not isinstance(event, CallStart) and event.text:
            return event
    return None


@dataclass(slots=True)
class Progress:
    """How far one choice has been written. Derender hands it to the caller between chunks."""

    started: bool = False
    called: bool = False
    text_offset: int = 0


class ChunkWriter(ABC):
    shows_ids = False  # Whether its chunks hold token IDs, asked for or not.

    def __init__(self, reply: Reply, head: Json) -> None:
        """`head` holds the keys that start every chunk."""
        self.reply = reply
        self.head = head
        self.progress: dict[int, Progress] = {}
        options = reply.call.reply
        self._counts = options.include_usage and options.continuous_usage
        self._uses_moulds = not (self.shows_ids or options.return_token_ids or self._counts)
        self._moulds: dict[int, tuple[type, Mould]] = {}  # By choice, for its kind of event.

    @abstractmethod
    def chunk(self, step: Step, progress: Progress) -> Json | None:
        """None if the step has nothing to show."""

    @abstractmethod
    def body(self, steps: Sequence[Step]) -> Json:
        """The whole reply, from one joined step for each choice."""

    def whole(self, choices: Sequence[Sequence[Step]]) -> Json:
        steps = [join_steps(for_whole_reply(steps, self.reply)) for steps in choices]
        return self.reply.with_warnings(self.body(steps))

    def open(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        if not self._uses_moulds or step.index not in self.progress:
            return self.write_step(step)
        if (event := only_text(step)) is None:
            if step.events:  # It may open another call.
                self._moulds.pop(step.index, None)
            return self.write_step(step)
        kind, mould = self._moulds.get(step.index) or (None, [])
        if kind is not type(event):
            model = self.write_step(Step(step.index, [dataclasses.replace(event, text=SLOT)], ()))
            kind, mould = self._moulds[step.index] = type(event), model.split(_SLOT_JSON)
        return orjson.dumps(event.text).join(mould)

    def write_step(self, step: Step) -> bytes:
        """The plain way, for any step."""
        first = not self.progress
        progress = self.progress.get(step.index)
        if progress is None:
            progress = self.progress[step.index] = Progress()
        chunk = self.chunk(step, progress)
        progress.started = True
        if chunk is None:
            return b""
        if self._counts:
            chunk["usage"] = write_usage(self.reply.usage)
        news = self.reply.note(step) if step.warnings else None
        if first:
            self.reply.with_warnings(chunk)
        elif news:
            chunk["warnings"] = write_warnings(news)
        return data_event(chunk)

    def close(self) -> bytes:
        if not self.reply.call.reply.include_usage:
            return DONE
        usage = write_usage(self.reply.usage)
        return data_event({**self.head, "choices": [], "usage": usage}) + DONE

    def fail(self, error: Json) -> bytes:
        return data_event(error) + DONE


class ItemWriter(ABC):
    """A whole reply is the stream with its events thrown away, but for calls that broke."""

    shows_cut_calls = True  # Whether a whole reply has a form for half a call.
    needs_item = False  # Whether a reply with no item would be missing from the next request.

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.events: list[Json] = []
        self.items: list[Json] = []
        self.kind: Kind | None = None  # Of the open item.
        self.last = Step(0, [], ())
        self._texts: list[str] = []
        self._mould: Mould | None = None  # For the open item.
        self._has_logprobs = False
        # Every token so far, if the caller asked: markers and the end token belong to no item.
        self.sampled: Json = {"token_ids": []} if reply.call.reply.return_token_ids else {}

    @abstractmethod
    def open_item(self, call: CallStart | None) -> None: ...

    @abstractmethod
    def extend_item(self, text: str) -> None: ...

    @abstractmethod
    def close_item(self, text: str, *, cut: bool) -> None:
        """`text` is all that the item was given. `cut`: a limit ended it."""

    @abstractmethod
    def body(self) -> Json:
        """The finished reply."""

    def whole(self, choices: Sequence[Sequence[Step]]) -> Json:
        for step in choices[0] if self.sampled else ():
            self._add_tokens(step)
        steps = for_whole_reply(choices[0], self.reply)
        for step in broken_calls_as_text(steps, self.reply, keep_cut=self.shows_cut_calls):
            self.read(step)
            self.events.clear()
        return self.body()

    def step(self, step: Step) -> bytes:
        if self.sampled:
            self._add_tokens(step)
        event = only_text(step)
        if event is None or _KINDS[type(event)] != self.kind or self._has_logprobs:
            self._has_logprobs |= step.logprobs is not None  # They may wait for later text.
            if step.warnings:
                self.reply.note(step)
            self.read(step)
            return self.flush()
        if self._mould is None:
            self._mould = self.make_mould()
        self._texts.append(event.text)
        return self.cast(self._mould, orjson.dumps(event.text))

    def make_mould(self) -> Mould:
        self.extend_item(SLOT)
        return self.flush().split(_SLOT_JSON)

    def cast(self, mould: Mould, text: bytes) -> bytes:
        """The event that `extend_item` would give. `text` is JSON."""
        return text.join(mould)

    def read(self, step: Step) -> None:
        self.last = step
        for event in step.events:
            if isinstance(event, CallStart):
                self._switch("call", event)
            elif event.text:
                if isinstance(event, ContentDelta) and self.kind != "text":
                    self._switch("text")
                elif isinstance(event, ReasoningDelta) and self.kind != "reasoning":
                    self._switch("reasoning")
                self._texts.append(event.text)
                self.extend_item(event.text)
        if step.finish_reason is not None:
            if self.needs_item and not self.items:
                self._switch("text")
            self._close(cut=step.finish_reason != "stop")

    def flush(self) -> bytes:
        events, self.events = self.events, []
        return b"".join([named_event(event) for event in events])

    def _add_tokens(self, step: Step) -> None:
        self.sampled["token_ids"] += step.token_ids
        if step.logprobs is not None:
            self.sampled.setdefault("token_logprobs", []).extend(chosen_logprobs(step.logprobs))

    def _switch(self, kind: Kind, call: CallStart | None = None) -> None:
        self._close(cut=False)
        self.kind = kind
        self.open_item(call)

    def _close(self, *, cut: bool) -> None:
        if self.kind is not None:
            self.close_item("".join(self._texts), cut=cut)
            self.kind, self._texts, self._mould = None, [], None
