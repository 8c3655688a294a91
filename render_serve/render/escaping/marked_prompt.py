"""Writes the prompt of a marked conversation, so that the marks leave no trace in it.

A mark makes a text longer, which upsets a template that cuts, wraps or measures text: part of a
mark could stay in the prompt, or a token could lose its mark. No probe can rule that out, since it
may depend on a turn's age or on a kwarg. So the prompt is also written without marks.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from render_serve.protocol.conversation import Conversation, Notices
from render_serve.protocol.errors import refuse
from render_serve.render import budget
from render_serve.render.escaping.control_text import MARK, map_strings
from render_serve.render.templates.template import attempt

Write: TypeAlias = Callable[[Conversation, Notices], str]

_OTHER_MARK = f"9{MARK}{(int(MARK[-1]) + 1) % 10}"  # It differs in length and at both ends.
_MARKED = re.compile(rf"(\D)((?:{MARK})+)")


class MarkedPrompt(NamedTuple):
    text: str
    notes: Notices
    # The template would have acted on a token, and the mark kept it from that.
    disarmed: bool = False


def write_marked(
    marked: Conversation, unmarked: Conversation | None, write: Write, where: str
) -> MarkedPrompt:
    """`unmarked` saves taking the marks out again, where they are all that was changed.

    `where` is the field to name if the marks cannot be carried through the template.
    """
    notes = Notices()
    text = write(marked, notes)
    budget.spend(3 * sys.getsizeof(text), "control-token text")  # The prompts that are compared.
    bare = text.replace(MARK, "")
    plain_notes = Notices()
    plain = attempt(write, unmarked or _with(marked, lambda s: s.replace(MARK, "")), plain_notes)
    if bare == plain:
        return MarkedPrompt(text, plain_notes)
    masked = attempt(write, _with(marked, _mask), Notices())
    if plain and masked and (restored := _marks_where_masked(plain, masked)):
        return MarkedPrompt(restored, plain_notes)
    other = attempt(write, _with(marked, lambda s: s.replace(MARK, _OTHER_MARK)), Notices())
    if other is None or other.replace(_OTHER_MARK, "") != bare:
        why = "cannot be kept as text because the template both shortens and rewrites it"
        refuse(where, f"holds control-token text, which {why}")
    bare_notes = Notices()
    for note in notes.values():
        bare_notes.add(note.code, note.message.replace(MARK, ""), note.param)
    return MarkedPrompt(text, bare_notes, True)


def _with(marked: Conversation, change: Callable[[str], str]) -> Conversation:
    """The conversation after `change` to each marked string."""
    fields = marked.messages, marked.tools, marked.documents
    messages, tools, documents = map_strings(fields, lambda s: change(s) if MARK in s else s)
    return replace(marked, messages=messages, tools=tools, documents=documents)


def _mask(text: str) -> str:
    """Keeps the length that was sent: the number of marks replaces the character before them."""
    return _MARKED.sub(lambda match: str(len(match[2]) // len(MARK)), text)


def _marks_where_masked(plain: str, masked: str) -> str | None:
    """`plain` with its marks, or None unless the masks are all that sets the two prompts apart."""
    if len(plain) != len(masked):
        return None
    one, other = (
        np.frombuffer(s.encode("utf-32-le", "surrogatepass"), "u4") for s in (plain, masked)
    )
    places = np.flatnonzero(one != other).tolist()
    if any(masked[place] not in "12" for place in places):
        return None
    pieces = (
        plain[before + 1 : place + 1] + MARK * int(masked[place])
        for before, place in pairwise([-1, *places])
    )
    return "".join(pieces) + plain[max(places, default=-1) + 1 :]
