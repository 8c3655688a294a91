"""Cuts a call syntax into the markers before, within and after each call."""

import re
from collections.abc import Iterable

from render_serve.reply.parsing.call_objects import object_keys
from render_serve.reply.parsing.syntax import ARGUMENTS, INDEX, NAME, CallSyntax, Tags, markers_of

_PREFIX = re.compile(r"(?<![<\w])\w+[.:]$")
_SPELLING = re.compile(r"(?:tool|function)_calls?")
_SPELLINGS = ("tool_call", "tool_calls", "function_call", "function_calls")


class Frame:
    def __init__(self, syntax: CallSyntax) -> None:
        form, self.arguments = syntax.form, syntax.arguments
        self.keys = object_keys(form)
        if self.keys is not None:  # The object is read as a whole, with its keys in any order.
            form = form[: form.index("{")] + ARGUMENTS + form[form.rindex("}") + 1 :]
        # In an ID such as `functions.NAME:0`, the prefix and the number are read with the name.
        self.numbered = f"{NAME}:{INDEX}" in form
        parts = syntax._replace(form=form.replace(f"{NAME}:{INDEX}", NAME)).parts
        self.prefix = ""
        if NAME in parts and (found := _PREFIX.search(parts[(at := parts.index(NAME) - 1)])):
            self.prefix, parts[at] = found[0], parts[at][: found.start()]
        last = parts.index(ARGUMENTS)
        # Each slot before the arguments, and the markers after it.
        self.header = [(parts[at], markers_of(parts[at + 1])) for at in range(1, last, 2)]
        for (_, markers), text in zip(self.header[:-1], parts[2::2], strict=False):
            markers += [] if markers else [text]  # Only whitespace divides two slots.
        self.head, self.tail = markers_of(parts[0]), markers_of(parts[last + 1])
        self.between = markers_of(syntax.between)
        self.opening = markers_of(syntax.begin) + self.head
        self.first = self.opening[0] if self.opening else "{" if self.keys else ""
        trailer = [marker for text in parts[last + 3 :: 2] for marker in markers_of(text)]
        self.closing = self.tail + trailer + self.between + markers_of(syntax.end)
        self.final = self.closing[-1:] if syntax.end.strip() or not self.between else []

    @property
    def after_name(self) -> list[str]:
        markers = [marker for _, markers in self.header for marker in markers] + self.tail
        key = [self.arguments.key.strip()] if isinstance(self.arguments, Tags) else []
        return [*markers, *key, "{", "("]


def respelled(markers: Iterable[str]) -> list[str]:
    """`<x_function_calls>` for `<x_tool_calls>`, and the like."""
    return [_SPELLING.sub(to, m) for m in markers if _SPELLING.search(m) for to in _SPELLINGS]
