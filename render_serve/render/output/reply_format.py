"""How one model writes its replies: what the routes need to know for the way back."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Conversation
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.reply import ContentDelta, ReplyEvent
from render_serve.protocol.sampling import StructuredOutputs
from render_serve.render.output.reader import ReadOptions, ReplyReader
from render_serve.render.renderer import Renderer


class ReplyFormat:
    """Built once for a renderer. Raises `SetupError` for an unknown parser."""

    def __init__(self, renderer: Renderer) -> None:
        self._tokenizer = renderer.tokenizer
        self.tool_call_parser: str | None = None
        self.reasoning_parser: str | None = None
        self.stop_token_ids: tuple[int, ...] = ()  # What ends a turn, beyond the model's EOS.

    def reader(
        self, prompt_ids: TokenIds, options: ReadOptions, state: str | None = None
    ) -> ReplyReader:
        """A reader for what follows `prompt_ids`, or one that goes on from a saved `state`."""
        return _WholeReader(self, options)

    def reasoning_ended(self, prompt_ids: TokenIds) -> bool | None:
        """Whether the prompt has closed the reasoning. None without a reasoning parser."""
        return None

    def constraint(
        self, conversation: Conversation, prompt_ids: TokenIds
    ) -> StructuredOutputs | None:
        """What enforces `tool_choice` and `response_format`. Raises `RenderError` if none can."""
        return None

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, as logprobs report it."""
        return self._tokenizer.decode([token_id]).encode()


class _WholeReader:
    """Decodes everything again for each delta."""

    stop_string = None

    def __init__(self, reply_format: ReplyFormat, options: ReadOptions) -> None:
        self._tokenizer = reply_format._tokenizer
        self._ids: list[int] = []
        self._sent = 0
        self.tokens_read = 0

    def feed(self, token_ids: Sequence[int], *, stopped: bool = False) -> list[ReplyEvent]:
        self.tokens_read += len(token_ids)
        self._ids += token_ids[:-1] if stopped else token_ids
        text = self._tokenizer.decode(self._ids, skip_special_tokens=True).rstrip("\ufffd")
        new, self._sent = text[self._sent :], len(text)
        return [ContentDelta(new)] if new else []

    def finish(self) -> list[ReplyEvent]:
        return []

    def save(self) -> str:
        raise NotImplementedError("saved state")
