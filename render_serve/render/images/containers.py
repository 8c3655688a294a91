"""Each image format's framing: which parts give the size, the orientation and the pixels.

Pillow is handed only those parts. On a whole file it inflates every text, allocates canvases, and
warns about flawed metadata, which one thread cannot turn off without doing so for the process.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ExifTags import Base as Tag

from render_serve.render import deadline
from render_serve.render.images import tags

_MAX_PARTS = 1 << 16  # A PNG of 256 MB has half as many chunks.
_MAX_JPEG_PARTS = 1024  # Before the pixels. They have room for 64 MB of metadata.
_MAX_PNG_TEXTS = 64  # Of those that can hold an orientation.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JPEG_BARE = {0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)}  # Markers with no length.
_JPEG_FRAMES = {*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xC8, 0xCC}
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 tell the colour space.
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_PNG_TYPE = re.compile(rb"\w{4}")
_PNG_KEYS = (b"exif\0", b"xmp\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_PNG_DEFLATED = {
    b"zTXt": re.compile(rb"[^\0]*\0\0"),
    b"iTXt": re.compile(rb"[^\0]*\0[^\0]\0[^\0]*\0[^\0]*\0"),
}
_GIF_BLOCK = re.compile(rb"[!,;]")
_CUT_SHORT = "it ends before its pixels start"


class Contents(NamedTuple):
    size: tuple[int, int]  # Of what `parts` decode to.
    metadata: dict[Any, Any]  # With any EXIF and XMP, as in Pillow's `Image.info`.
    parts: list[bytes | memoryview]  # Joined, a file with the same first frame.


class Format(NamedTuple):
    name: str
    signature: re.Pattern[bytes]
    read: Callable[[bytes], Contents]  # Damage may raise any `Exception`, as it does in Pillow.
    # Not `Image.open`, which has its own limit on pixels.
    opener: Callable[[io.BytesIO], ImageFile.ImageFile]


def _steps(most: int = _MAX_PARTS) -> Iterator[None]:
    for step in range(1, most + 1):
        if step % 256 == 0:
            deadline.expect(0)
        yield
    raise ValueError(f"it has more than {most} parts")


def _jpeg(data: bytes) -> Contents:
    view, at = memoryview(data), 2
    parts: list[bytes | memoryview] = [view[:2]]
    frame, exif, metadata = b"", [], {}
    for _ in _steps(_MAX_JPEG_PARTS):
        if (found := _JPEG_MARKER.search(data, at)) is None:
            raise ValueError(_CUT_SHORT)
        start, at, marker = *found.span(), found[0][1]
        if marker == 0xDA:
            break
        if marker < 0xC0:
            raise ValueError("it has an unknown marker")
        if marker in _JPEG_BARE:
            continue
        body, at = at + 2, at + max(2, int.from_bytes(data[at : at + 2], "big"))
        if marker not in _JPEG_METADATA:
            parts.append(view[start:at])
        if marker in _JPEG_FRAMES:
            frame = data[start:at]
        elif marker == 0xE1 and data.startswith(b"Exif\0\0", body, at):
            exif.append(view[body + 6 : at])
        elif marker == 0xE1 and data.startswith(_JPEG_XMP, body, at):
            metadata["xmp"] = data[body + len(_JPEG_XMP) : at]
    if not 0 < len(frame) < 1024:
        raise ValueError("it has no frame header")
    if exif:
        metadata["exif"] = b"".join([b"Exif\0\0", *exif])
    head = JpegImagePlugin.JpegImageFile(io.BytesIO(b"\xff\xd8" + frame + b"\xff\xda\0\2"))
    return Contents(head.size, metadata, [*parts, view[start:]])


def _png_chunk(kind: bytes, body: bytes = b"") -> bytes:
    return struct.pack(">L4s", len(body), kind) + body + zlib.crc32(kind + body).to_bytes(4, "big")


def _png(data: bytes) -> Contents:
    view, at = memoryview(data), 8
    head: dict[bytes, memoryview] = {}
    texts: list[bytes] = []
    pixels, pixels_end, animated = 0, 0, False
    room = (64 << 10) + 16 * len(data)  # For inflated text.
    for _ in _steps():
        if at + 8 > len(data):
            break
        length, kind = struct.unpack_from(">L4s", data, at)
        start, body, end, at = at, at + 8, at + 8 + length, at + 12 + length
        if kind == b"IDAT":
            pixels = pixels or start
            if pixels_end in (0, start):
                pixels_end = at
        elif kind == b"IEND" or not _PNG_TYPE.match(kind):
            break
        elif kind == b"fcTL" and animated and pixels:
            break  # What follows belongs to the second frame.
        elif kind == b"acTL":
            animated = True
        elif kind in (b"IHDR", b"PLTE", b"tRNS") and not pixels:
            head[kind] = view[start:at]
        elif kind == b"eXIf" or (
            kind in (b"tEXt", b"zTXt", b"iTXt") and data.startswith(_PNG_KEYS, body, end)
        ):
            if len(texts) == _MAX_PNG_TEXTS:
                raise ValueError(f"it has more than {_MAX_PNG_TEXTS} chunks of metadata")
            if kind in _PNG_DEFLATED and (found := _PNG_DEFLATED[kind].match(data, body, end)):
                room -= _inflated_size(view[found.end() : end], room)
                if room <= 0:
                    raise ValueError("its metadata inflates to many times the file's size")
            texts.append(_png_chunk(kind, data[body:end]))
    if not pixels:
        raise ValueError(_CUT_SHORT)
    parts: list[bytes | memoryview] = [view[:8], *head.values()]
    # Metadata counts after the pixels too, where Pillow would decode them to reach it.
    image = PngImagePlugin.PngImageFile(io.BytesIO(b"".join([*parts, *texts, _png_chunk(b"IDAT")])))
    return Contents(image.size, image.info, [*parts, view[pixels:pixels_end]])


def _inflated_size(deflated: memoryview, most: int) -> int:
    most = min(most, PngImagePlugin.MAX_TEXT_CHUNK)
    deadline.expect(most * 4e-9)
    try:
        return len(zlib.decompressobj().decompress(deflated, most))
    except zlib.error:
        return most // 2  # Pillow ignores such a chunk, but may have made as much of it.


def _gif(data: bytes) -> Contents:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = blocks = 13 + (3 << (flags & 7) + 1 if flags & 128 else 0)
    control, steps = b"", _steps()
    for _ in steps:
        if (found := _GIF_BLOCK.search(data, at)) is None or found[0] == b";":
            raise ValueError(_CUT_SHORT)
        if data[at := found.start()] == ord(","):
            break
        label, at = data[at + 1], at + 2
        if label == 0xF9 and data[at] >= 4 and data[at + 1] & 1:
            # The transparent colour, without the disposal method, for which a canvas is made.
            control = b"!\xf9\4\1\0\0" + data[at + 4 : at + 5] + b"\0"
        if label != 0xFE:
            # Pillow takes these sub-blocks as given, and goes on even if they are empty.
            looping = label == 0xFF and data.startswith(b"NETSCAPE2.0", at + 1, at + 1 + data[at])
            for _ in range(1 + looping):
                at += 1 + data[at]
        while data[at]:
            next(steps)
            at += 1 + data[at]
        at += 1
    left, top, across, down = struct.unpack_from("<4H", data, at + 1)
    screen = struct.pack("<HH", max(width, left + across), max(height, top + down))
    head = data[:6] + screen + data[10:blocks] + control
    frame = memoryview(data)[at:]
    image = GifImagePlugin.GifImageFile(io.BytesIO(head + frame[:1024]))
    return Contents(image.size, {}, [head, frame])


def _webp(data: bytes) -> Contents:
    """Without Pillow, which cannot open this format but by allocating two canvases."""
    end, kind = 8 + int.from_bytes(data[4:8], "little"), data[12:16]
    if not 26 <= end <= len(data):
        raise ValueError("it is cut short")
    if kind == b"VP8 " and data[23:26] == b"\x9d\x01\x2a":
        width, height = struct.unpack_from("<HH", data, 26)
        return Contents((width & 0x3FFF, height & 0x3FFF), {}, [data])
    if kind == b"VP8L" and data[20] == 0x2F:
        (bits,) = struct.unpack_from("<L", data, 21)
        return Contents(((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1), {}, [data])
    if kind != b"VP8X" or end < 30:
        raise ValueError("it has no frame header")
    width, height = (1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27))
    announced = {b"EXIF": data[20] & 8, b"XMP ": data[20] & 4}
    at, metadata = 12, {}
    for _ in _steps():
        if at + 8 > end or not any(announced.values()):
            break
        kind, length = struct.unpack_from("<4sL", data, at)
        if announced.pop(kind, 0) and length:
            metadata[kind.decode().strip().lower()] = data[at + 8 : at + 8 + length]
        at += 24 if kind == b"ANMF" else 8 + length + length % 2  # A frame holds more chunks.
    return Contents((width, height), metadata, [data])


def _bmp(data: bytes) -> Contents:
    return Contents(BmpImagePlugin.BmpImageFile(io.BytesIO(data)).size, {}, [data])


def _tiff(data: bytes) -> Contents:
    data = tags.mended(data, in_place=True)
    listed = Image.Exif()
    listed.load(data)
    if listed.get(Tag.SamplesPerPixel, 1) > TiffImagePlugin.MAX_SAMPLESPERPIXEL:
        raise ValueError("its pixels have too many samples")  # Pillow would log that as well.
    image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
    width, height = image.tag_v2[Tag.ImageWidth], image.tag_v2[Tag.ImageLength]
    turned = image.getexif().get(Tag.Orientation) in (5, 6, 7, 8)  # Its decoder does that itself.
    return Contents((height, width) if turned else (width, height), {}, [data])


def _open_tiff(file: io.BytesIO) -> ImageFile.ImageFile:
    """With its canvas, or Pillow would apply its limit on pixels as it made one."""
    image = TiffImagePlugin.TiffImageFile(file)
    size = image.tag_v2[Tag.ImageWidth], image.tag_v2[Tag.ImageLength]
    image.im = Image.new(image.mode, size).im
    return image


FORMATS = (
    Format("JPEG", re.compile(rb"\xff\xd8\xff"), _jpeg, JpegImagePlugin.JpegImageFile),
    Format("PNG", re.compile(rb"\x89PNG\r\n\x1a\n"), _png, PngImagePlugin.PngImageFile),
    Format("GIF", re.compile(rb"GIF8[79]a"), _gif, GifImagePlugin.GifImageFile),
    Format("WebP", re.compile(rb"(?s)RIFF....WEBP"), _webp, WebPImagePlugin.WebPImageFile),
    Format("BMP", re.compile(rb"BM"), _bmp, BmpImagePlugin.BmpImageFile),
    Format("TIFF", re.compile(rb"II\*\0|MM\0\*"), _tiff, _open_tiff),
)
