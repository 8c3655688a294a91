"""The interface of a prompt format that is defined in code."""

import copy
import datetime
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from render_serve.protocol.conversation import Conversation, Json, Notice

# Put it in a draft where no token may span. It is removed, and each side is encoded by itself.
SEAM = f"\0{secrets.token_hex(16)}"


class Draft(NamedTuple):
    """A prompt that an extension built."""

    text: str
    warnings: Sequence[Notice] = ()


class Extension:
    """Override what differs. The defaults leave everything to the model's chat template.

    The hooks run in the order below, and may raise `RenderError`. By then media is gone, and the
    server's kwargs and the aliases of `thinking` are resolved.
    """

    name = "none"
    version = 1  # Raise it whenever the output changes: it is part of the fingerprint.
    model_types: tuple[str, ...] = ()  # Values of `model_type` in config.json that select it.
    builds_prompt = False  # True: `build` writes every prompt, and no template is needed.
    control_tokens: tuple[str, ...] = ()  # Added tokens, not marked special, that bound turns.
    escapes_all_roles = False  # True: control-token text stays text in system and assistant turns.
    uncounted_tokens = 0  # Trailing prompt tokens that usage leaves out.
    efforts: tuple[str, ...] = ()  # If any are listed, another level becomes the nearest of them.
    like_vllm = False  # Set by `matching_vllm`.

    def matching_vllm(self) -> Self:
        """The copy that writes prompts under `--match vllm`."""
        twin = copy.copy(self)
        twin.like_vllm = True
        return twin

    def make_tokenizer(self, own: Tokenizer | None) -> Tokenizer | None:
        """A tokenizer to use in place of the model's own, which is None if it has no file."""
        return None

    def edit(self, conversation: Conversation) -> Conversation:
        """Returns the conversation to render. Must not change its argument."""
        return conversation

    def serialize_tool(self, tool: Json) -> Json:
        return tool

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        """Called only if `builds_prompt` is set.

        Copy the caller's text through without slicing it: control-token text in it carries a mark
        that is removed afterwards.
        """
        raise NotImplementedError(f"{self.name} does not build prompts")
