"""The renderer's settings. They are flags, and keywords of `Renderer.from_pretrained`."""

import datetime
from dataclasses import dataclass
from typing import Literal

from render_serve.protocol.options import byte_size, option


def _context_length(text: str) -> int | str:
    if text in ("auto", "none"):
        return text
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"{text!r} is not a token count, 'auto' or 'none'")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class RenderOptions:
    revision: str | None = option(
        None, "The hub branch, tag or commit to load.", shapes_prompt=False
    )
    chat_template: str | None = option(
        None, "A chat template, as a file or as text, in place of the model's.", shapes_prompt=True
    )
    date: datetime.date | None = option(
        None,
        "Pin the date that templates see. By default it is today in UTC.",
        parse=datetime.date.fromisoformat,
        metavar="YYYY-MM-DD",
        shapes_prompt=True,
    )
    control_tokens: Literal["escape", "parse", "reject"] = option(
        "escape", "What to do with control-token text from users and tools.", shapes_prompt=True
    )
    max_model_len: int | Literal["auto", "none"] = option(
        "auto",
        "The context length in tokens: 'auto' reads the model's, 'none' turns the check off.",
        parse=_context_length,
        metavar="N",
        shapes_prompt=False,
    )
    encoder: Literal["auto", "tokenizers"] = option(
        "auto", "'auto' uses fastokens where it is known to be exact.", shapes_prompt=False
    )
    cache: bool = option(True, "Keep the IDs of text that was seen before.", shapes_prompt=False)
    cache_size: int = option(
        256 << 20, "Memory for that cache.", parse=byte_size, metavar="SIZE", shapes_prompt=False
    )
    template_timeout: float = option(
        10.0, "Seconds that a template may run for one request.", shapes_prompt=False
    )
    max_prompt_size: int = option(
        64 << 20,
        "Characters that a template may write for one request.",
        parse=byte_size,
        metavar="SIZE",
        shapes_prompt=False,
    )
    tool_call_parser: str = option(
        "auto", "How to read tool calls: a parser's name, 'auto' or 'none'.", shapes_prompt=False
    )
    reasoning_parser: str = option(
        "auto", "How to read reasoning: a parser's name, 'auto' or 'none'.", shapes_prompt=False
    )
