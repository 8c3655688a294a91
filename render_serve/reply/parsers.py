"""The formats by which one model's replies are read."""

from typing import NamedTuple

from render_serve.reply.parsing.families import CallFormat
from render_serve.reply.parsing.syntax import ReasoningFormat


class Parsers(NamedTuple):
    calls: str | None
    reasoning: str | None
    call_format: CallFormat | None
    reasoning_format: ReasoningFormat | None
    expects_reasoning: bool  # False if only the vocabulary suggests that the model reasons.
    taught_hermes: bool  # The template cannot write calls, so prompts show them in Hermes tags.
    faults: tuple[str, ...] = ()  # What the parser fails to read back from the template.
