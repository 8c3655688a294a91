"""Calls that are one JSON object each, with the name and the arguments under keys."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from render_serve.reply.parsing.argument_syntax import PYTHON_ESCAPES, gap, json_arguments
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.lookahead import any_of
from render_serve.reply.parsing.parser import Edge, State, Table, go
from render_serve.reply.parsing.value_ends import Surroundings

_PAIR = re.compile(r'"(\w+)"\s*:\s*"?(\$name|\$arguments|\{)?')


class Keys(NamedTuple):
    """Any other key shows that the object is no call: a tool's definition, say."""

    name: tuple[str, ...] = ("name",)
    arguments: tuple[str, ...] = ("arguments", "parameters", "args")
    nested: tuple[str, ...] = ()  # Of an object that holds those two.
    other: tuple[str, ...] = ("id", "type")

    @property
    def first(self) -> str:
        """A pattern for what follows such an object's brace."""
        return r"\s*" + any_of(f'"{key}"' for keys in self for key in keys)


def object_keys(form: str) -> Keys | None:
    """None unless `form` has the name and the arguments in an object."""
    pairs = _PAIR.findall(form)
    found = (tuple(k for k, v in pairs if v == slot) for slot in ("$name", "$arguments", "{", ""))
    own = Keys(*found)
    if not (own.name and own.arguments):
        return None
    return Keys(*(usual + more for usual, more in zip(Keys(), own, strict=True)))


def call_object(
    call: str, keys: Keys, then: str, breaks: Mapping[str, Edge], around: Surroundings
) -> Table:
    """State `call` is within the object. `breaks` end it even though a brace is missing."""

    def by_key(names: tuple[str, ...], state: str) -> dict[str, Edge]:
        return {f'"{name}"': go(f"{call}.{state}") for name in names}

    done = go(then, W.end_call)
    unescape = {
        f"\\{code}": go(f"{call}.encoded", text=char) for code, char in PYTHON_ESCAPES.items()
    }
    inside = {
        **{marker: edge.after(W.mend) for marker, edge in breaks.items()},
        **by_key(keys.other, "other"),
        **by_key(keys.nested, "nested"),
        **by_key(keys.name, "before_name"),
        **by_key(keys.arguments, "arguments"),
        ",": go(call),
        "}": done,
    }
    return json_arguments(f"{call}.json", go(call), breaks, around) | {
        call: gap(inside),
        f"{call}.nested": gap({":": go(f"{call}.nested"), "{": go(call)}),
        f"{call}.before_name": gap({":": go(f"{call}.before_name"), '"': go(f"{call}.name")}),
        f"{call}.name": State(W.name, {'"': go(call, W.end_name)}),
        f"{call}.other": State(
            W.id, {'"': go(f"{call}.other"), ",": go(call, W.skip_id), "}": done.after(W.skip_id)}
        ),
        f"{call}.arguments": gap(
            {
                ":": go(f"{call}.arguments"),
                "{": go(f"{call}.json", W.open_arguments),
                '"{': go(f"{call}.encoded", W.open_arguments),
                "null": go(call),
            }
        ),
        # The arguments as a string that holds JSON, which is how the OpenAI API shows them.
        f"{call}.encoded": State(W.json, {**unescape, '"': go(call, W.pop)}),
    }
