"""The directories of tags that make up a TIFF file, and an EXIF record."""

import struct

from PIL import ExifTags, TiffTags

from render_serve.render import budget

_MAX_VALUES = 1 << 16
_VALUE_BYTES = 2048  # More than one takes, for the time that Pillow needs to read and write it.
# The bytes in one value of each type that Pillow reads.
_UNITS = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8}
_STRINGS = (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
_INTEGERS = {3: "H", 4: "L", 6: "b", 8: "h", 9: "l", 13: "L", 16: "Q"}
# The tags in each directory that point to another.
_CHILDREN: dict[int | None, tuple[int, ...]] = {
    None: (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
    ExifTags.IFD.Exif: (ExifTags.IFD.Interop,),
}


class TooManyTags(Exception):
    pass


def _is_single(tag: int, group: int | None) -> bool:
    """Whether Pillow keeps only the first of several numbers, and warns."""
    known = TiffTags.lookup(tag, group)
    is_excused = tag == ExifTags.Base.PhotometricInterpretation
    return (known.length == 1 or known.type == TiffTags.BYTE) and not is_excused


def mended(data: bytes, *, in_place: bool = False) -> bytes:
    """`data` with new directories, from which Pillow reads the same values without a warning.

    They lack what it would skip, and follow the data. A truncated file's decoder would take them
    for pixels there, so `in_place` rewrites the first and drops the rest. Raises `struct.error`.
    """
    order = "<" if data.startswith(b"II") else ">"
    added = bytearray(len(data) % 2)
    values = 0

    def copy(start: int, group: int | None) -> int:
        nonlocal values
        listed = struct.unpack_from(order + "H", data, start)[0] if start + 2 <= len(data) else 0
        listed = max(0, min(listed, (len(data) - start - 2) // 12))
        budget.require(listed * _VALUE_BYTES, "an image's tags")
        values += listed
        entries: dict[int, bytes] = {}
        outside = 0
        table = data[start + 2 : start + 2 + 12 * listed]
        for tag, kind, count, field in struct.iter_unpack(order + "HHL4s", table):
            if tag in entries or not (size := count * _UNITS.get(kind, 0)):
                continue
            first = field
            if size > 4:
                (at,) = struct.unpack(order + "L", field)
                if (outside := outside + size) > len(data):
                    continue
                if at + size > len(data):
                    break
                first = data[at : at + 8]
            if kind not in _STRINGS:
                if _is_single(tag, group):
                    count, field = 1, first[:4] if _UNITS[kind] <= 4 else field
                values += count
            if in_place and tag in TiffTags.TAGS_V2_GROUPS:
                continue
            if tag in _CHILDREN.get(group, ()) and kind in _INTEGERS:
                (child,) = struct.unpack_from(order + _INTEGERS[kind], first)
                if child >= 0:
                    kind, count = TiffTags.LONG, 1
                    field = struct.pack(order + "L", copy(child, tag))
            entries[tag] = struct.pack(order + "HHL4s", tag, kind, count, field)
        if values > _MAX_VALUES:
            raise TooManyTags(f"its tags hold more than {_MAX_VALUES} values")
        place = len(data) + len(added)
        added.extend(struct.pack(order + "H", len(entries)) + b"".join(entries.values()) + bytes(4))
        return place

    (first,) = struct.unpack_from(order + "L", data, 4)
    if in_place and not 8 <= first < len(data):
        raise ValueError("its directory is missing")
    root = copy(first, None)
    budget.spend(values * _VALUE_BYTES, "an image's tags")  # For good, to bound their sum.
    budget.require(2 * len(data), "an image's tags")
    if in_place:
        table = added[root - len(data) :]
        return b"".join((memoryview(data)[:first], table, memoryview(data)[first + len(table) :]))
    return b"".join((data[:4], struct.pack(order + "L", root), memoryview(data)[8:], added))
