"""Chooses the formats by which a model's replies are read, and proves them on its template."""

from collections.abc import Collection
from functools import partial

from render_serve.protocol.conversation import Completion, Notice
from render_serve.protocol.errors import SetupError
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.reply import ReplyEvent
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer
from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.learning import proof
from render_serve.reply.learning.kinship import call_family, reasoning_family
from render_serve.reply.learning.lesson import Lesson, learn
from render_serve.reply.learning.probes import TOOLS
from render_serve.reply.parsers import Parsers
from render_serve.reply.parsing import families
from render_serve.reply.parsing.families import CALL_FORMATS, REASONING_FORMATS, CallFormat
from render_serve.reply.parsing.syntax import ReasoningFormat
from render_serve.reply.reader import ReadOptions
from render_serve.reply.readers import Readers

LEARNED = "template"  # The name of a format that no named family has.
_AUTOMATIC = ("auto", LEARNED)
_STOP_TOKENS = {token for family in CALL_FORMATS.values() for token in family.stop_tokens}
# The reasoning format without which a family's calls cannot be read.
_PARTNERS = {
    calls: reasoning
    for calls, family in CALL_FORMATS.items()
    for reasoning, form in REASONING_FORMATS.items()
    if families.MESSAGE_CALLS.get(form) is family
}


def choose_parsers(renderer: PromptRenderer) -> Parsers:
    options, vocabulary = renderer.options, Vocabulary(renderer.tokenizer)
    tokens = vocabulary.added_ids.keys()
    source = "\n".join(template.source for template in renderer.templates.values())
    ends = (vocabulary.added[i] for i in renderer.eos_token_ids if i in vocabulary.added)
    stops = sorted(_STOP_TOKENS.union(ends))
    lesson = learn(partial(renderer.render_prompt, check_length=False), source, tokens, stops)

    flag = options.tool_call_parser
    calls = families.CALL_ALIASES.get(flag, flag)
    asked = _asked_for(lesson)
    if flag in _AUTOMATIC:
        calls = asked or _own_calls(lesson) or _marked_calls(source, tokens) or "none"
    flag = options.reasoning_parser
    reasoning, expected = families.REASONING_ALIASES.get(flag, flag), True
    if flag in _AUTOMATIC:
        reasoning, expected = _reasoning(lesson, source, tokens)
    if calls in _PARTNERS:
        reasoning, expected = _PARTNERS[calls], True

    call_format = _call_format(calls, lesson)
    reasoning_format = _reasoning_format(reasoning, lesson)
    parsers = Parsers(
        calls if call_format else None,
        reasoning if reasoning_format else None,
        call_format,
        reasoning_format,
        expected,
        lesson.probes.taught_hermes,
    )
    calls_shown = bool(lesson.probes.one_call) and not asked and options.tool_call_parser != "none"
    return parsers._replace(faults=_faults(renderer, vocabulary, parsers, lesson, calls_shown))


def _asked_for(lesson: Lesson) -> str | None:
    """The family whose marker the prompt asks for, although history shows calls without one."""
    if lesson.calls is None or lesson.calls.begin.strip() or not lesson.calls.form.startswith("{"):
        return None
    return None if call_family(lesson.calls) else _marked_calls(lesson.probes.instructions, ())


def _own_calls(lesson: Lesson) -> str | None:
    if lesson.calls is None:
        return None
    reasoning = reasoning_family(lesson.reasoning, "") if lesson.reasoning else None
    partner = next((calls for calls in _PARTNERS if _PARTNERS[calls] == reasoning), None)
    return partner or call_family(lesson.calls) or LEARNED


def _marked_calls(source: str, tokens: Collection[str]) -> str | None:
    marked = [(name, form.token) for name, form in CALL_FORMATS.items() if form.token]
    named = [name for name, token in marked if token in source]
    named += [name for name, token in marked if token in tokens]
    return named[0] if named else None


def _call_format(name: str, lesson: Lesson) -> CallFormat | None:
    family, syntax = CALL_FORMATS.get(name), lesson.calls
    if syntax is None or name in _PARTNERS or name != _own_calls(lesson):
        return family
    if family is None:
        stop_tokens = tuple(token for token in lesson.frame.stops if token in _STOP_TOKENS)
        return families.of_syntax(syntax)._replace(stop_tokens=stop_tokens)
    if not lesson.several_calls:  # The model may write several all the same.
        syntax = syntax._replace(between=family.syntax.between)
    return family._replace(syntax=syntax)


def _reasoning(lesson: Lesson, source: str, tokens: Collection[str]) -> tuple[str, bool]:
    """The format's name, and whether prompts point to it rather than the vocabulary alone."""
    if lesson.reasoning:
        return reasoning_family(lesson.reasoning, source) or LEARNED, True
    for name, form in REASONING_FORMATS.items():
        shown = form.open in lesson.probes.prompt or form.close in source
        if shown and form.answer + form.answer_end in source:
            return name, True
    for name, form in REASONING_FORMATS.items():
        if form.close in tokens and not form.answer:
            return name, False
    return "none", False


def _reasoning_format(name: str, lesson: Lesson) -> ReasoningFormat | None:
    form = lesson.reasoning if name == LEARNED else REASONING_FORMATS.get(name)
    if form is None or form in families.MESSAGE_CALLS:
        return form
    return form._replace(turn_end=lesson.frame.turn_end)


def _faults(
    renderer: PromptRenderer, vocabulary: Vocabulary, parsers: Parsers, lesson: Lesson, calls: bool
) -> tuple[str, ...]:
    readers = Readers(vocabulary, parsers, calls_off=False)

    def encode(text: str) -> TokenIds:
        prompt = Completion(prompt=text, add_special_tokens=False)
        return renderer.render_prompt(prompt, check_length=False).ids

    def read(prompt: str, output: str) -> tuple[list[ReplyEvent], list[Notice]]:
        reader = readers.reader(encode(prompt), ReadOptions(tools=TOOLS))
        events = reader.feed(encode(output).tolist()) + reader.finish(chosen=True)
        return events, reader.warnings()

    prose = renderer.options.reasoning_parser != "none"
    faults = tuple(proof.faults(lesson, read, calls=calls, prose=prose))
    if calls and lesson.calls is None:
        faults = ("The syntax of the template's calls could not be learned.", *faults)
    if limit := lesson.probes.limit:
        faults = (f"The format of replies could not be checked, because {limit}.", *faults)
    return faults


def check_parser_names(options: RenderOptions) -> None:
    """For a server. The library reads no reply, so it lets a pasted name pass."""
    calls = {*CALL_FORMATS, *families.CALL_ALIASES}
    reasoning = {*REASONING_FORMATS, *families.REASONING_ALIASES}
    for flag, name, known in (
        ("--tool-call-parser", options.tool_call_parser, calls),
        ("--reasoning-parser", options.reasoning_parser, reasoning),
    ):
        if name not in (*_AUTOMATIC, "none", *known):
            raise SetupError(
                f"{flag} must be auto, none or one of {', '.join(sorted(known))}; not {name!r}"
            )
