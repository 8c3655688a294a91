"""Tells whether a message says only what the model wrote, however a parser respelled it."""

import re
from collections.abc import Iterator
from typing import Any

from render_serve.protocol.conversation import Message
from render_serve.render.adapt.images import is_image
from render_serve.render.adapt.tool_calls import parse_object
from render_serve.render.adapt.traits import texts_of

WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+")
_PYTHON_INT = re.compile(r"\b(?:0x[\da-f]+|0o[0-7]+|0b[01]+)\b", re.IGNORECASE | re.ASCII)
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\.|True|False|None")
_ESCAPED_WORD = re.compile(r"(?:\\(u[0-9a-f]{4}|[bfnrt])|(?=\w))(\w*)")
# For words that the model did not write as such: how many, and how much more text to search.
_LOOKS, _LOOKED_CHARS = 64, 1 << 22
_JOINED_CHARS = 128
_LITERALS = {"True": "true", "False": "false", "None": "null"}


def missing_word(message: Message, sampled: str, tags: re.Pattern[str]) -> str | None:
    """A word of the message that the model did not write. A client may leave out its reasoning.

    A parser leaves out `tags` and other markup, which joins the words beside them. It also mends
    escapes, and gives a broken call back as JSON in the text. A stop string may cut the last word.
    """
    spellings = dict.fromkeys((sampled, tags.sub("", sampled)))
    spellings |= dict.fromkeys([_ESCAPES.sub(_unescape, each) for each in spellings])
    both = " ".join(spellings)
    known, looks = set(WORD.findall(both)), _LOOKS + _LOOKED_CHARS // (len(both) + _JOINED_CHARS)
    flags = {word.lower() for word in known} & {"true", "false"}
    numbers: set[float] | None = None
    is_garbled = "\ufffd\ufffd" in both  # As by a tag between the bytes of a character.
    last_text = _texts(message)[-1:]
    for value in _values(message):
        if isinstance(value, bool):
            if flags == {str(not value).lower()}:
                return str(value).lower()
        elif isinstance(value, str):
            if known.issuperset(WORD.findall(value)):
                continue
            for match in _ESCAPED_WORD.finditer(value):
                word = match[2]
                if not word or word in known or f"{match[1] or ''}{word}" in known:
                    continue
                if is_garbled and not word.isascii():
                    continue
                if word.isdigit() and not (match.end() == len(value) and value in last_text):
                    return word
                if (looks := looks - 1) < 0 or not (word in both or _is_joined(word, known)):
                    return word
                known.add(word)
        elif str(abs(value)) not in known:
            numbers = _numbers(both) if numbers is None else numbers
            if abs(value) not in numbers and float(str(abs(value))) not in numbers:
                return str(value)
    return None


def _numbers(text: str) -> set[float]:
    """In JSON's spelling or in Python's."""
    decimals = _NUMBER.findall(f"{text} {text.replace('_', '')}")
    return {*map(float, decimals), *(int(each, 0) for each in _PYTHON_INT.findall(text))}


def _texts(message: Message) -> list[str]:
    return [part for part in texts_of(message) if isinstance(part, str) and not is_image(part)]


def _is_joined(word: str, known: set[str]) -> bool:
    cuts = range(1, len(word)) if len(word) <= _JOINED_CHARS else ()
    return any(word[:at] in known and word[at:] in known for at in cuts)


def all_said(message: Message) -> str:
    """Its reasoning, text and calls, as one text."""
    calls = (f"{call.name}{call.arguments}" for call in message.tool_calls)
    return "".join([message.reasoning or "", *_texts(message), *calls])


def _unescape(match: re.Match[str]) -> str:
    if (text := match[0]) in _LITERALS or len(text) == 2:
        return _LITERALS.get(text, " ")
    return bytes.fromhex(text.replace("\\u", "").replace("\\x", "00")).decode(
        "utf-16-be", "replace"
    )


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
