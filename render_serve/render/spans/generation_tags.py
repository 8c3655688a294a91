"""Finds the text that a template's `{% generation %}` tags enclose."""

import re
import secrets
import sys
from collections.abc import Callable

from render_serve.render import budget, turns
from render_serve.render.spans.marks import Span
from render_serve.render.templates.environment import generation_marks
from render_serve.render.templates.template import attempt

# Digits pass unchanged through tojson and changes of case. Random, so no text holds them.
_STEM = f"0{secrets.randbelow(10**30):030}"
_OPEN, _CLOSE = f"{_STEM}1", f"{_STEM}2"
_MARKS = re.compile(f"({_OPEN}|{_CLOSE})")


def tagged_spans(write: Callable[[], str], text: str) -> list[Span] | None:
    """Sorted and disjoint. `write` writes the prompt `text` once more.

    None if the template goes on to edit what its tags wrote, so that they cannot be followed.
    """
    budget.require(3 * sys.getsizeof(text), "the template's generation tags", "messages")
    token = generation_marks.set((_OPEN, _CLOSE))
    try:
        marked = turns.apart(lambda: attempt(write))
    finally:
        generation_marks.reset(token)
    if marked is None:
        return None
    parts = _MARKS.split(marked)
    bare = "".join(parts[::2])
    # The marks can hide that a turn is closed. Then only `text` has the next turn's header.
    if not text.startswith(bare):
        return None
    spans: list[Span] = []
    at = start = depth = 0
    for before, mark in zip(parts[::2], parts[1::2], strict=False):
        at += len(before)
        if mark == _OPEN:
            start, depth = start if depth else at, depth + 1
        elif not depth:
            return None
        elif not (depth := depth - 1):
            spans.append((start, at))
    if depth:  # The prompt ends inside a message that is continued.
        spans.append((start, len(bare)))
    return [(start, end) for start, end in spans if start < end]
