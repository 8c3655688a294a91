"""Replaces lone surrogates, which clients leave behind when they clip an emoji."""

import re
from typing import Any

import orjson

from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.plan import Notes

_SURROGATE = re.compile("[\ud800-\udfff]")


def mend(text: str, notes: Notes) -> str:
    """Keeps the length, so that ranges in `text` stay true."""
    text, count = _SURROGATE.subn("\ufffd", text)
    if count:
        notes["lone_surrogate"] = "Each lone surrogate was replaced with U+FFFD."
    return text


def mend_body(body: Any, notes: Notes) -> Any:
    try:
        orjson.dumps(body)  # The quickest way to learn that every string is valid.
    except orjson.JSONEncodeError:
        try:
            return _mend_all(body, notes)
        except RecursionError:
            raise RenderError("the request is nested too deeply") from None
    return body


def _mend_all(value: Any, notes: Notes) -> Any:
    if isinstance(value, str):
        return mend(value, notes)
    if isinstance(value, dict):
        return {_mend_all(key, notes): _mend_all(item, notes) for key, item in value.items()}
    if isinstance(value, list):
        return [_mend_all(item, notes) for item in value]
    return value
