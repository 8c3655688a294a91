"""How an engine turns an image upright."""

import re
from typing import Any

from PIL import Image, ImageOps

from render_serve.protocol.errors import LimitError
from render_serve.render import deadline
from render_serve.render.images import tags

_RAW_EXIF = "Raw profile type exif"  # ImageMagick's: three lines, and then hex.
_KEYS = {"exif", _RAW_EXIF, "xmp", "XML:com.adobe.xmp"}
_MARKS = re.compile(rb"(Exif\0\0){0,2}")
_PROBE = Image.frombytes("L", (3, 2), b"abcdef")
_TURNS = {_PROBE.transpose(turn).tobytes(): turn for turn in Image.Transpose}


def is_turned(metadata: dict[Any, Any]) -> bool:
    """Whether the width and the height change places."""
    return _upright_probe(metadata).size != _PROBE.size


def upright(image: Image.Image, metadata: dict[Any, Any]) -> Image.Image:
    """`image` loses its own metadata, so that nothing turns it again."""
    image.info = {key: value for key, value in image.info.items() if key not in _KEYS}
    turn = _TURNS.get(_upright_probe(metadata).tobytes())
    return image if turn is None else image.transpose(turn)


def _upright_probe(metadata: dict[Any, Any]) -> Image.Image:
    """Pillow itself turns six pixels, since the outcome depends on all of the EXIF record."""
    if _KEYS.isdisjoint(metadata):
        return _PROBE
    probe = _PROBE.copy()
    probe.info = info = {key: value for key, value in metadata.items() if key in _KEYS}
    deadline.expect(sum(map(len, info.values())) * 2e-8)
    try:
        if "exif" not in info and _RAW_EXIF in info:
            info["exif"] = bytes.fromhex("".join(info[_RAW_EXIF].split("\n", 3)[3:]))
        if "exif" in info and (record := _MARKS.sub(b"", info["exif"], count=1)):
            info["exif"] = tags.mended(record)
        return ImageOps.exif_transpose(probe)
    except (LimitError, tags.TooManyTags):
        raise
    except Exception:  # noqa: BLE001  Broken EXIF raises many types. vLLM too leaves it upright.
        return _PROBE
