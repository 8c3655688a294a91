"""Turns an image upright, as engines do."""

import re
from typing import Any

from PIL import Image, ImageOps

from render_serve.protocol.errors import LimitError
from render_serve.render import deadline
from render_serve.render.images import tags

_RAW_EXIF = "Raw profile type exif"  # ImageMagick's: three lines, and then hex.
_KEYS = {"exif", _RAW_EXIF, "xmp", "XML:com.adobe.xmp"}
_MARKS = re.compile(rb"(Exif\0\0){0,2}")


def is_turned(metadata: dict[Any, Any]) -> bool:
    """Whether the width and the height change places."""
    return not _KEYS.isdisjoint(metadata) and upright(Image.new("L", (2, 1)), metadata).width == 1


def upright(image: Image.Image, metadata: dict[Any, Any]) -> Image.Image:
    """`image` must be loaded, and its own metadata is dropped."""
    others = {key: value for key, value in image.info.items() if key not in _KEYS}
    info = {key: metadata[key] for key in _KEYS if key in metadata}
    deadline.expect(sum(map(len, info.values())) * 2e-8)
    try:
        if "exif" not in info and _RAW_EXIF in info:
            info["exif"] = bytes.fromhex("".join(info[_RAW_EXIF].split("\n", 3)[3:]))
        if "exif" in info and (record := _MARKS.sub(b"", info["exif"], count=1)):
            info["exif"] = tags.mended(record)
        if info:
            # On a plain image, since one that came from a file would consult the file.
            image = image.copy()
            image.info = info
            image = ImageOps.exif_transpose(image)
    except (LimitError, tags.TooManyTags):
        raise
    except Exception:  # noqa: BLE001  Broken EXIF raises many types. vLLM too leaves it upright.
        pass
    image.info = others
    return image
