"""Replaces lone surrogates, which clients leave behind when they clip an emoji."""

import re

from render_serve.protocol.conversation import Notice

LONE_SURROGATE = Notice("lone_surrogate", "Each lone surrogate was replaced with U+FFFD.")
_IN_TEXT = re.compile("[\ud800-\udfff]")
# Escaped backslashes and whole pairs match too, so that they are stepped over.
_IN_JSON = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


def repair_json(raw: bytes) -> bytes:
    return _IN_JSON.sub(lambda match: rb"\ufffd" if match[1] else match[0], raw)


def repair_text(text: str) -> str:
    """For those that an escape in a call's arguments hid. The text keeps its length."""
    try:
        text.encode()  # Far sooner than a search for what is almost never there.
    except UnicodeEncodeError:
        return _IN_TEXT.sub("\ufffd", text)
    return text
