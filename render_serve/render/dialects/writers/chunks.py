"""The stream that chat, completions and the token route share: chunks of one choice each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from render_serve.protocol.conversation import Json
from render_serve.protocol.reply import Step
from render_serve.render.dialects.writers.base import (
    DONE,
    Reply,
    data_event,
    join_steps,
    write_usage,
)


@dataclass(slots=True)
class Progress:
    """How far one choice has been written. Derender hands it to the caller between chunks."""

    started: bool = False
    called: bool = False
    text_offset: int = 0


class ChunkWriter(ABC):
    def __init__(self, reply: Reply, head: Json) -> None:
        """`head` holds the keys that start every chunk."""
        self.reply = reply
        self.head = head
        self.progress: dict[int, Progress] = {}

    @abstractmethod
    def chunk(self, step: Step, progress: Progress) -> Json | None:
        """None if the step has nothing to show."""

    @abstractmethod
    def body(self, steps: Sequence[Step]) -> Json:
        """The whole reply, from one joined step for each choice."""

    def whole(self, choices: Sequence[Sequence[Step]]) -> Json:
        return self.reply.with_warnings(self.body([*map(join_steps, choices)]))

    def open(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        first = not self.progress
        progress = self.progress.get(step.index)
        if progress is None:
            progress = self.progress[step.index] = Progress()
        chunk = self.chunk(step, progress)
        progress.started = True
        if chunk is None:
            return b""
        options = self.reply.call.reply
        if options.include_usage and options.continuous_usage:
            chunk["usage"] = write_usage(self.reply.usage)
        return data_event(self.reply.with_warnings(chunk) if first else chunk)

    def close(self) -> bytes:
        if not self.reply.call.reply.include_usage:
            return DONE
        usage = write_usage(self.reply.usage)
        return data_event({**self.head, "choices": [], "usage": usage}) + DONE

    def fail(self, error: Json) -> bytes:
        return data_event(error) + DONE
