"""Tells whether a message says only what the model wrote, however a parser respelled it."""

import re
from collections.abc import Iterator
from typing import Any

from render_serve.protocol.conversation import Message
from render_serve.render.adapt.tool_calls import parse_object

WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\.")
_LOOKS = 64  # Words that may be parts of others, as where a stop string cut one.


def missing_word(message: Message, sampled: str) -> str | None:
    """A word of the message that the model did not write. A client may leave out its reasoning."""
    both = f"{sampled} {_ESCAPES.sub(_unescape, sampled)}"
    known, looks = set(WORD.findall(both)), _LOOKS
    flags = {word.lower() for word in known} & {"true", "false"}
    numbers: set[float] | None = None
    for value in _values(message):
        if isinstance(value, bool):
            if flags == {str(not value).lower()}:
                return str(value).lower()
        elif isinstance(value, str):
            for word in WORD.findall(value):
                if word not in known:
                    if (looks := looks - 1) < 0 or word.isdigit() or word not in both:
                        return str(word)
                    known.add(word)
        elif str(abs(value)) not in known:
            numbers = numbers or set(map(float, _NUMBER.findall(both)))
            if float(str(abs(value))) not in numbers:
                return str(value)
    return None


def _unescape(match: re.Match[str]) -> str:
    if not match[0].startswith("\\u") or len(match[0]) == 2:
        return " "
    return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")


def _values(message: Message) -> Iterator[str | float]:
    waiting: list[Any] = [message.content]
    for call in message.tool_calls:
        waiting += [call.name, parse_object(call.arguments)]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | int | float):
            yield value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif type(value) in (list, tuple):
            waiting += value
