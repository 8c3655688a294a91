"""Chooses a model's parsers: by flag, or else by what its prompts look like."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.render.output.detect import detect_calls, detect_reasoning
from render_serve.render.output.parsing import families
from render_serve.render.renderer import Renderer

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    calls: str | None
    reasoning: str | None
    expects_reasoning: bool  # False if only the vocabulary suggests that the model reasons.
    taught_hermes: bool  # The template cannot write calls, so prompts show them in Hermes tags.


def choose_parsers(renderer: Renderer) -> Choice:
    options = renderer.options
    tokens = {token.content for token in renderer.tokenizer.added_tokens.values()}
    source = "\n".join(template.source for template in renderer.templates.values())
    taught_hermes = False

    def render(conversation: Conversation) -> str | None:
        nonlocal taught_hermes
        try:
            rendered = renderer.render_prompt(conversation, check_length=False)
        except RenderError:
            return None
        # Calls that the renderer wrote for the template say nothing about the model's own format.
        if any(notice.code == "tool_calls_as_text" for notice in rendered.warnings):
            taught_hermes = True
            return None
        return rendered.text

    if (calls := options.tool_call_parser) == "auto":
        calls = detect_calls(render, source, tokens) or "none"
    calls = _known("--tool-call-parser", calls, families.CALL_FORMATS, families.CALL_ALIASES)
    expected = True
    if (reasoning := options.reasoning_parser) == "auto":
        reasoning, expected = detect_reasoning(render, source, tokens) or ("none", False)
    reasoning = _known(
        "--reasoning-parser", reasoning, families.REASONING_FORMATS, families.REASONING_ALIASES
    )
    if calls == "openai":  # Harmony's calls cannot be read without its channels.
        reasoning, expected = "openai_gptoss", True
    advice = " (set one with --tool-call-parser)" if calls == "none" else ""
    logger.info("tool-call parser: %s%s; reasoning parser: %s", calls, advice, reasoning)
    return Choice(
        None if calls == "none" else calls,
        None if reasoning == "none" else reasoning,
        expected,
        taught_hermes,
    )


def _known(flag: str, name: str, formats: Collection[str], aliases: Mapping[str, str]) -> str:
    if name != "none" and name not in formats and name not in aliases:
        names = ", ".join(sorted([*formats, *aliases]))
        raise SetupError(f"{flag} must be auto, none or one of {names}; not {name!r}")
    return aliases.get(name, name)
