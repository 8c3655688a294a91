"""A file's bytes from the text that carries them, and back."""

import binascii
import re

import pybase64

from render_serve.protocol.errors import refuse
from render_serve.render import budget

_SCHEME = re.compile(r"\s{0,64}data:", re.IGNORECASE | re.ASCII)
_MAX_PREFIX = 1024  # The media type and its parameters.
_NOT_BASE64 = re.compile(rb"[^A-Za-z0-9+/]")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode(source: str, param: str) -> tuple[bytes, bool]:
    """The bytes of a data URL or of bare base64, and whether they were in plain base64."""
    budget.require(2 * len(source), "an image", param)
    start, in_base64 = 0, True
    if _SCHEME.match(source):
        if not (start := source.find(",", 0, _MAX_PREFIX) + 1):
            refuse(param, "is a data URL without the comma that comes before its data")
        in_base64 = "base64" in re.split(r"\s*[:;,]\s*", source[:start].lower())
    if in_base64:
        try:
            data = pybase64.b64decode(source[start:], validate=True)
            return data, len(source) - start == (len(data) + 2) // 3 * 4
        except ValueError:
            pass
    budget.require(3 * (budget.utf8_size(source) + 2 * source.count("=")), "an image", param)
    text = source[start:].encode(errors="replace")
    if b"%" in text:
        # As quoted-printable, since urllib makes an object of each escape.
        text = binascii.a2b_qp(text.replace(b"=", b"=3D").replace(b"%", b"="))
    return _loose_base64(text, param) if in_base64 else text, False


def _loose_base64(text: bytes, param: str) -> bytes:
    text = text.translate(_FROM_URL_SAFE, b" \t\n\r\f").rstrip(b"=")
    try:
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        if (stray := _NOT_BASE64.search(text)) is None:
            refuse(param, "has broken base64: it is cut short")
        what = repr(stray[0].decode()) if stray[0].isascii() else "a character outside ASCII"
        refuse(param, f"has broken base64: {what} comes after {stray.start()} characters")


def prefix(media_type: str) -> str:
    return f"data:{media_type};base64,"


def encode(data: bytes, media_type: str, param: str) -> str:
    budget.spend(len(data) * 4 // 3, "an image", param)
    return prefix(media_type) + pybase64.b64encode_as_string(data)
