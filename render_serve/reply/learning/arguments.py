"""Derives how a call's arguments are written."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.reply.learning.markup import Markup
from render_serve.reply.learning.probes import LAST_KEY, TEXTS, TYPED
from render_serve.reply.parsing.syntax import JSON_TYPES, Literals, Tags

_WORDS = [word for pair in TEXTS.items() for word in pair]
_PAIRS = re.compile("(.*?)".join(["", *_WORDS]) + "(.*)", re.DOTALL)
# Python's quotes are what a template gives that prints the object, and a model still writes JSON.
_OBJECT = re.compile(r"\s*".join(re.findall(r"\w+|\S", json.dumps(TEXTS))).replace('"', "[\"']"))
_SPELLINGS = {
    "number": r"4721",
    "boolean": r"true|True",
    "null": r"null|None|",
    "array": r"\[\s*4721\s*\]",
    "object": r"\{\s*\W?n\W?:\s*4721\s*\}",
}


class Arguments(NamedTuple):
    syntax: Tags | Literals | None
    text: str  # How `TEXTS` was written.


def learn_arguments(markup: Markup, call: Callable[[Json], str]) -> Arguments | None:
    """`call` writes one call with these arguments."""
    text = call(TEXTS)
    if found := _OBJECT.search(text):
        return Arguments(None, found[0])
    if (pairs := _PAIRS.match(text)) is None or any(text.count(word) > 1 for word in _WORDS):
        return None
    lead, assign, gap, _, tail = pairs.groups()
    inner = text[len(lead) : len(text) - len(tail)]
    if literals := _literals(lead, assign, gap, tail):
        opening, closing = literals.brackets[0], literals.brackets[1]
        before, behind = lead[lead.rindex(opening) :], tail[: tail.index(closing) + 1]
        return Arguments(literals, before + inner + behind)
    key, end, between = markup.split_repeat(lead, gap, tail)
    # A call without arguments shows whether the whitespace before a key comes and goes with it.
    spaced = markup.shared_end(lead, gap)
    spaced_end = markup.shared_start(gap.removesuffix(spaced), tail)
    empty = call({})
    if (
        empty != lead.removesuffix(key) + tail.removeprefix(end)
        and empty == lead.removesuffix(spaced) + tail.removeprefix(spaced_end)
        and spaced_end
    ):
        key, end, between = spaced, spaced_end, gap.removesuffix(spaced).removeprefix(spaced_end)
    if not (assign and gap):
        return None
    typed = call(dict(TYPED.values()) | {LAST_KEY: "last"})
    tags = Tags(key, _value_openers(typed, assign, gap), end, between, _raw_brackets(call, text))
    return Arguments(tags, key + inner + end)


def _literals(lead: str, assign: str, gap: str, tail: str) -> Literals | None:
    for cut in range(1, len(assign) + 1):
        quote = assign[cut:]
        if gap.startswith(quote) and tail.startswith(quote):
            between = gap.removeprefix(quote)
            closing = tail.removeprefix(quote).removeprefix(between.rstrip()).lstrip()[:1]
            if (brackets := lead.rstrip()[-1:] + closing) in ("()", "{}", "[]"):
                # Templates forget quotes and commas that their models write.
                return Literals(brackets, assign[:cut], between or ", ", quote or '"')
    return None


def _value_openers(typed: str, before_string: str, gap: str) -> dict[str, str]:
    """What stands between a key and its value, which in some formats names the value's type."""
    openers = dict.fromkeys(JSON_TYPES, before_string)
    for kind, (key, _) in TYPED.items():
        pattern = rf"{key}((?:(?!q._).)*?)(?:{_SPELLINGS[kind]}){re.escape(gap)}"
        found = re.search(pattern, typed, re.DOTALL)
        openers[kind] = found[1] if found else openers["number"]
    return openers


def _raw_brackets(call: Callable[[Json], str], plain: str) -> tuple[str, str]:
    """What the template puts around a string only when it has markup in it, such as CDATA."""
    lead, _, tail = plain.partition(TEXTS["qb_text"])
    value = "a < b &\nc"
    pattern = "(.+)".join(map(re.escape, (lead, value, tail)))
    found = re.fullmatch(pattern, call(TEXTS | {"qb_text": value}), re.DOTALL)
    return (found[1], found[2]) if found else ("", "")
