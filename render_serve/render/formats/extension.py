"""The interface of a prompt format that is defined in code."""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, Json, Notice
from render_serve.protocol.rendered import TokenIds


class Draft(NamedTuple):
    """A prompt that an extension built."""

    text: str
    # Set by a format that encodes for itself, and so keeps control-token text as text itself.
    ids: TokenIds | None = None
    warnings: Sequence[Notice] = ()


class Extension:
    """Override what differs. The defaults leave everything to the model's chat template."""

    name = "none"
    version = 1  # Raise it whenever the output changes: it is part of the fingerprint.
    model_types: tuple[str, ...] = ()  # Values of `model_type` in config.json that select it.
    builds_prompt = False  # True: `build` writes every prompt, and no template is needed.
    encodes_prompt = False  # True: `build` also sets `ids`.
    uncounted_tokens = 0  # Trailing prompt tokens that usage leaves out.

    def edit(self, conversation: Conversation) -> Conversation:
        """Returns the conversation to render. Must not change its argument."""
        return conversation

    def serialize_tool(self, tool: Json) -> Json:
        return tool

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        """Called only if `builds_prompt` is set. Media is gone by then."""
        raise NotImplementedError(f"{self.name} does not build prompts")
