"""Derives the syntax of a turn's calls."""

import re

from render_serve.protocol.conversation import Json
from render_serve.reply.learning.arguments import learn_arguments
from render_serve.reply.learning.frame import Frame
from render_serve.reply.learning.markup import Markup
from render_serve.reply.learning.probes import IDS, NAMES, TEXTS, Prober
from render_serve.reply.parsing.syntax import ARGUMENTS, ID, INDEX, NAME, CallSyntax

_SLOTS = dict.fromkeys(NAMES, NAME) | dict.fromkeys(IDS, ID)


def learn_calls(probes: Prober, markup: Markup, frame: Frame) -> tuple[CallSyntax, bool] | None:
    """The syntax, and whether a turn may hold several calls. None if it fits no `CallSyntax`."""

    def call(arguments: Json) -> str:
        known = probes.one_call if arguments is TEXTS else None
        return frame.calls(known or probes.turn(calls=[(NAMES[0], arguments)]).text)

    arguments = learn_arguments(markup, call)
    if arguments is None:
        return None

    def with_slots(text: str) -> str:
        for word, slot in {arguments.text: ARGUMENTS, **_SLOTS}.items():
            text = text.replace(word, slot)
        return text

    one = with_slots(call(TEXTS))
    if NAME not in one or one.count(ARGUMENTS) != 1:
        return None
    shown = probes.turn(calls=[(name, TEXTS) for name in NAMES])
    two = _with_indexes(with_slots(frame.calls(shown.text)))
    several = "parallel_calls_split" not in shown.codes and not any(map(two.count, frame.stops))
    syntax = _repeated(markup, two) if several else None
    several, syntax = syntax is not None, syntax or CallSyntax(one)
    return _with_prompt(syntax._replace(arguments=arguments.syntax), markup, frame), several


def _with_indexes(two: str) -> str:
    """A number is an index if the next one stands in the same place in the second call."""
    for first, second in ("01", "12"):
        for found in re.finditer(rf"(\D){first}(\D)", two):
            later = found[1] + second + found[2]
            if later in two[found.end() :]:
                slot = found[1] + INDEX + found[2]
                return two.replace(found[0], slot).replace(later, slot)
    return two


def _repeated(markup: Markup, two: str) -> CallSyntax | None:
    parts = CallSyntax(two).parts
    half = len(parts) // 2
    first, second = parts[1:half], parts[half + 1 : -1]
    if first != second or two.count(ARGUMENTS) != 2:
        return None
    lead, gap, tail = parts[0], parts[half], parts[-1]
    opener, closer, between = markup.split_repeat(lead, gap, tail)
    form = opener + "".join(first) + closer
    return CallSyntax(form, None, lead.removesuffix(opener), between, tail.removeprefix(closer))


def _with_prompt(syntax: CallSyntax, markup: Markup, frame: Frame) -> CallSyntax:
    """Sees whether the prompt has begun the call, so that an answer must opt out of it."""
    if (syntax.begin + syntax.parts[0]).strip() or not frame.answer:
        return syntax
    opener = markup.shared_end(frame.header, syntax.between).lstrip()
    return syntax._replace(
        form=opener + syntax.form,
        between=syntax.between.removesuffix(opener),
        in_prompt=True,
        no_call=frame.answer,
    )
