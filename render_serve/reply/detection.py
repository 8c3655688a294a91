"""Reads from prompts how a model writes calls and reasoning."""

import json
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Message, ToolCall
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer
from render_serve.reply.parsing import families
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import ParserState
from render_serve.reply.parsing.families import CALL_FORMATS, REASONING_FORMATS, CallFormat
from render_serve.reply.parsing.parser import Parser, compile_table
from render_serve.reply.parsing.reply_table import reply_table
from render_serve.reply.parsing.syntax import ReasoningFormat

# Gives a conversation's prompt, or None if the model's own format cannot show all of it.
Render: TypeAlias = Callable[[Conversation], str | None]

_NAME, _ARGUMENTS = "look_up", {"place": "Oslo"}
_SCHEMA = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where."}},
    "required": ["place"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "Finds.", "parameters": _SCHEMA},
    }
]
_QUESTION = Message("user", "Where is it, probe?")
_THOUGHT = "Let me see, probe."


class Found(NamedTuple):
    name: str
    in_prompts: bool  # False if only the vocabulary points to it.


def _turn(render: Render, answer: Message | None) -> str:
    """What follows the user's words in the prompt."""
    conversation = Conversation(
        messages=[_QUESTION] if answer is None else [_QUESTION, answer],
        tools=_TOOLS if answer and answer.tool_calls else (),
        add_generation_prompt=answer is None,
        thinking=None if answer and answer.tool_calls else True,
    )
    return (render(conversation) or "").rpartition(str(_QUESTION.content))[2]


def _leftover(name: str, text: str) -> int | None:
    """How much of `text` this format leaves unread, if it finds the known call in it."""
    call_format = CALL_FORMATS[name]
    if not any(marker in text for marker in call_format.openers or [call_format.token or ""]):
        return None
    machine = compile_table(reply_table(None, call_format, "any"))
    parser = Parser(machine, ArgumentWriter(ParserState("content"), {_NAME: _SCHEMA}, {}, {}))
    events = parser.feed(text) + parser.finish()
    arguments = "".join(event.text for event in events if isinstance(event, ArgumentsDelta))
    try:
        if (
            sum(isinstance(e, CallStart) for e in events) == 1
            and json.loads(arguments) == _ARGUMENTS
        ):
            return sum(len(event.text) for event in events if isinstance(event, ContentDelta))
    except ValueError:
        pass
    return None


def detect_calls(render: Render, source: str, tokens: Collection[str]) -> str | None:
    """`source` is the text of the model's templates, and `tokens` its added tokens."""
    call = ToolCall(f"functions.{_NAME}:0", _NAME, json.dumps(_ARGUMENTS))
    text = _turn(render, Message("assistant", "", (call,)))
    fits = {name: n for name in CALL_FORMATS if (n := _leftover(name, text)) is not None}
    if fits:
        return min(fits, key=fits.__getitem__)
    marked = [(name, form.token) for name, form in CALL_FORMATS.items() if form.token]
    named = [name for name, token in marked if token in source]
    named += [name for name, token in marked if token in tokens]
    return named[0] if named else None


def detect_reasoning(render: Render, source: str, tokens: Collection[str]) -> Found | None:
    shown = _turn(render, Message("assistant", "Here.", reasoning=_THOUGHT)) + _turn(render, None)
    for name, form in REASONING_FORMATS.items():
        answer = form.answer + form.answer_end
        if (form.open in shown or form.close in source) and answer in shown + source:
            return Found(name, in_prompts=True)
    for name, form in REASONING_FORMATS.items():
        if form.close in tokens and not form.answer:
            return Found(name, in_prompts=False)
    return None


class Parsers(NamedTuple):
    calls: str | None
    reasoning: str | None
    call_format: CallFormat | None
    reasoning_format: ReasoningFormat | None
    expects_reasoning: bool  # False if only the vocabulary suggests that the model reasons.
    taught_hermes: bool  # The template cannot write calls, so prompts show them in Hermes tags.
    faults: tuple[str, ...] = ()  # What the parser fails to read back from the template.


def choose_parsers(renderer: PromptRenderer) -> Parsers:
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
    calls = families.CALL_ALIASES.get(calls, calls)
    expected = True
    if (reasoning := options.reasoning_parser) == "auto":
        reasoning, expected = detect_reasoning(render, source, tokens) or ("none", False)
    reasoning = families.REASONING_ALIASES.get(reasoning, reasoning)
    if calls == "openai":  # Harmony's calls cannot be read without its channels.
        reasoning, expected = "openai_gptoss", True
    return Parsers(
        calls if calls in CALL_FORMATS else None,
        reasoning if reasoning in REASONING_FORMATS else None,
        CALL_FORMATS.get(calls),
        REASONING_FORMATS.get(reasoning),
        expected,
        taught_hermes,
    )


def check_parser_names(options: RenderOptions) -> None:
    """For a server. The library reads no reply, so it lets a pasted name pass."""
    calls = {*CALL_FORMATS, *families.CALL_ALIASES}
    reasoning = {*REASONING_FORMATS, *families.REASONING_ALIASES}
    for flag, name, known in (
        ("--tool-call-parser", options.tool_call_parser, calls),
        ("--reasoning-parser", options.reasoning_parser, reasoning),
    ):
        if name not in ("auto", "none", *known):
            raise SetupError(
                f"{flag} must be auto, none or one of {', '.join(sorted(known))}; not {name!r}"
            )
