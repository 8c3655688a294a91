"""The messages that a reader has made so far, for APIs whose items are not chat messages."""

from typing import Self

from render_serve.protocol.conversation import Message


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.paths: list[str] = []  # Where each message is in the body.
        self.skipped: list[str] = []

    def append(self, message: Message, path: str) -> None:
        self.messages.append(message)
        self.paths.append(path)

    def copy(self) -> Self:
        """To read on from here, and leave this one for the conversation's next turn."""
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            setattr(twin, name, type(value)(value) if isinstance(value, list | dict) else value)
        return twin
