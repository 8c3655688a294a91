"""Reads an image of a request: its header for the renderer, and its pixels for a worker."""

import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from render_serve.protocol.errors import LimitError, RenderError, refuse
from render_serve.protocol.images import ImageFile
from render_serve.render.images import data_urls

if TYPE_CHECKING:
    from PIL import Image

    from render_serve.render.images.containers import Format

_NO_PIXELS = "it has no pixels, or none of a known type"
# What people send by mistake, by how it starts.
_REFUSED = {
    "no data": rb"\Z",
    "a web page": rb"(?i)\s*<(!doctype html|html)",
    "an SVG image": rb"(?is)(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "a PDF document": rb"%PDF-",
    "an AVIF image": rb"(?s)....ftyp.{0,24}avi[fs]",
    "a HEIC image": rb"(?s)....ftyp(he[iv][cxms]|m[is]f1)",
    "a video": rb"(?s)....ftyp|\x1a\x45\xdf\xa3",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a BigTIFF image": rb"II\+\0|MM\0\+",
    "base64 text, where an image was expected": rb"data:|iVBORw0KGg|/9j/|R0lGOD|UklGR",
}


def read_image(source: str, param: str, max_pixels: int) -> ImageFile:
    """`source` is a data URL or bare base64. Raises `RenderError` or `LimitError`."""
    from render_serve.render.images.orientation import is_turned  # Text needs no Pillow.

    data, plain = data_urls.decode(source, param)
    kind = _format_of(data, param)
    with _blaming(param, kind):
        contents = kind.read(data)
        width, height = contents.size[::-1] if is_turned(contents.metadata) else contents.size
        if not (width and height):
            raise ValueError(_NO_PIXELS)
    if width * height > max_pixels:
        raise LimitError(
            f"{param} has {width}x{height} pixels, and the limit is {max_pixels} in all "
            "(--max-image-pixels)",
            param=param,
        )
    media_type = f"image/{kind.name.lower()}"
    if not (plain and source.startswith(data_urls.prefix(media_type))):
        source = data_urls.encode(data, media_type, param)
    return ImageFile(hashlib.sha256(data).hexdigest(), width, height, source)


def open_image(file: ImageFile, param: str = "image") -> "Image.Image":
    """The first frame, decoded and upright, in the file's own mode. Raises `RenderError`."""
    from render_serve.render.images.orientation import upright

    data, _ = data_urls.decode(file.url, param)
    kind = _format_of(data, param)
    with _blaming(param, kind):
        contents = kind.read(data)
        if sorted(contents.size) != sorted((file.width, file.height)):
            raise ValueError("its size is not the one that was counted")
        stored = kind.opener(io.BytesIO(b"".join(contents.parts)))
        stored.load()
        image = upright(stored, contents.metadata)
        if image.size != (file.width, file.height):
            raise ValueError("its size is not the one that was counted")
    return image


def _format_of(data: bytes, param: str) -> "Format":
    from render_serve.render.images.containers import FORMATS

    if (found := next((kind for kind in FORMATS if kind.signature.match(data)), None)) is None:
        seen = (name for name, start in _REFUSED.items() if re.match(start, data[:1024]))
        *most, last = (kind.name for kind in FORMATS)
        refuse(param, f"holds {next(seen, 'an unknown format')}: send {', '.join(most)} or {last}")
    return found


@contextmanager
def _blaming(param: str, kind: "Format") -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise LimitError(str(error), param=param) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers have no type in common for a bad file.
        cause = "it is cut short" if isinstance(error, IndexError | struct.error) else str(error)
        if cause == "not identified by this driver":
            cause = _NO_PIXELS
        raise RenderError(
            f"{param} is a damaged {kind.name} image: {cause[:200]}", param=param
        ) from error
