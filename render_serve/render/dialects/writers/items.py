"""The stream that Responses and Messages share: items that open, grow and close, one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, TypeAlias

from render_serve.protocol.conversation import Json
from render_serve.protocol.reply import CallStart, ContentDelta, ReasoningDelta, Step
from render_serve.render.dialects.writers.base import Reply, named_event
from render_serve.render.dialects.writers.broken_calls import broken_calls_as_text

Kind: TypeAlias = Literal["text", "reasoning", "call"]


class ItemWriter(ABC):
    """A whole reply is the stream with its events thrown away, but for calls that broke."""

    shows_cut_calls = True  # Whether a whole reply has a form for half a call.

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.events: list[Json] = []
        self.items: list[Json] = []
        self.kind: Kind | None = None  # Of the open item.
        self.last = Step(0, [], ())
        self._texts: list[str] = []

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
        for step in broken_calls_as_text(choices[0], self.reply, keep_cut=self.shows_cut_calls):
            self.read(step)
            self.events.clear()
        return self.body()

    def step(self, step: Step) -> bytes:
        self.read(step)
        return self.flush()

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
            self._close(cut=step.finish_reason != "stop")

    def flush(self) -> bytes:
        events, self.events = self.events, []
        return b"".join([named_event(event) for event in events])

    def _switch(self, kind: Kind, call: CallStart | None = None) -> None:
        self._close(cut=False)
        self.kind = kind
        self.open_item(call)

    def _close(self, *, cut: bool) -> None:
        if self.kind is not None:
            self.close_item("".join(self._texts), cut=cut)
            self.kind, self._texts = None, []
