"""Headers against Pillow's and transformers' reading of the whole file."""

import base64
import hashlib
import io
import random
import struct
import subprocess
import sys
import tracemalloc
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote

import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import budget, deadline
from render_serve.render.images.header import open_image, read_image
from tests.support.pictures import data_url, picture

pytestmark = pytest.mark.filterwarnings("error")

PARAM, PIXELS = "messages[0].content[1]", 178_956_970
MODES = {
    "JPEG": ["RGB", "L", "CMYK"],
    "MPO": ["RGB"],
    "PNG": ["RGB", "RGBA", "P", "LA", "1", "I;16"],
    "GIF": ["P", "L"],
    "WEBP": ["RGB", "RGBA"],
    "BMP": ["RGB", "P", "1"],
    "TIFF": ["RGB", "RGBA", "CMYK", "P"],
}


def read(data, max_pixels=PIXELS):
    return read_image(data_url(data), PARAM, max_pixels)


def refusal(source, kind=RenderError):
    with pytest.raises(RenderError) as caught:
        read_image(source if isinstance(source, str) else data_url(source), PARAM, PIXELS)
    assert type(caught.value) is kind
    assert caught.value.param == PARAM
    assert str(caught.value).startswith(PARAM)
    return str(caught.value)


def chunk(kind, body=b""):
    return struct.pack(">L4s", len(body), kind) + body + struct.pack(">L", zlib.crc32(kind + body))


def png_with(before=b"", after=b""):
    data = picture()
    return data[:33] + before + data[33:-12] + after + data[-12:]


def png_of_size(width, height):
    data = picture()
    return data[:8] + chunk(b"IHDR", struct.pack(">LL", width, height) + data[24:29]) + data[33:]


def jpeg_with(segments):
    data = picture(format="JPEG")
    return data[:2] + segments + data[2:]


def app1(body):
    return b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body


def directory(*entries):
    table = b"".join(struct.pack("<HHLL", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


def random_exif(rng):
    exif = Image.Exif()
    exif.endian = rng.choice("<>")
    if rng.random() < 0.8:
        exif[0x0112] = rng.randrange(10)
    if rng.random() < 0.7:
        exif.update({0x010F: "A camera", 0x011A: 72.0, 0x0128: 2})
        exif[0x8769] = {0x829A: 0.01, 0xA002: 640, 0x9000: b"0231"}
        exif[0x8825] = {1: "N", 2: (1.0, 2.0, 3.0)}
    return exif.tobytes()


def random_xmp(rng):
    form = rng.choice(['<x tiff:Orientation="{}"/>', "<tiff:Orientation>{}</tiff:Orientation>"])
    return form.format(rng.randrange(10)).encode()


def random_png_metadata(rng):
    exif, key = random_exif(rng), b"XML:com.adobe.xmp\0"
    raw = f"\nexif\n{len(exif):8}\n{exif[:9].hex()}\n{exif[9:].hex()}\n".encode()
    chunks = [
        chunk(b"eXIf", exif[6:]),
        chunk(b"tEXt", b"exif\0" + exif),
        chunk(b"tEXt", b"Raw profile type exif\0" + raw),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw)),
        chunk(b"tEXt", key + random_xmp(rng)),
        chunk(b"iTXt", key + b"\0\0\0\0" + random_xmp(rng)),
        chunk(b"iTXt", key + b"\1\0\0\0" + zlib.compress(random_xmp(rng))),
        chunk(b"tEXt", b"Comment\0" + random_xmp(rng)),
    ]
    return b"".join(rng.sample(chunks, rng.randrange(3)))


def random_file(rng):
    format = rng.choice(list(MODES))
    size, mode = (rng.randint(1, 24), rng.randint(1, 24)), rng.choice(MODES[format])
    first, second = (
        Image.frombytes("L", size, rng.randbytes(size[0] * size[1])).convert(mode) for _ in "12"
    )
    options = {}
    if rng.random() < 0.7:
        options["exif"] = random_exif(rng)
    if rng.random() < 0.4:
        options["xmp"] = random_xmp(rng)
        if format == "TIFF":
            options["tiffinfo"] = {700: options["xmp"]}
    if format == "MPO" or (format not in ("JPEG", "BMP") and mode != "I;16" and rng.random() < 0.3):
        options |= {"save_all": True, "append_images": [second], "loop": 0}
        options |= {"disposal": 2, "comment": b"c" * 300} if format == "GIF" else {}
    if mode == "P" and rng.random() < 0.5:
        options["transparency"] = first.getpixel((0, 0))
    options |= {"progressive": rng.random() < 0.3, "lossless": rng.random() < 0.5, "method": 0}
    first.save(file := io.BytesIO(), format, **options)
    data = file.getvalue()
    if format == "PNG":
        before, after = random_png_metadata(rng), random_png_metadata(rng)
        data = data[:33] + before + data[33:-12] + after + data[-12:]
    return data


def damaged(rng, data):
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), 300)) * rng.choice([1, 1, -1])
        changed[at] = rng.choice([0, 1, 2, 3, 5, 6, 255, rng.randrange(256)])
    return bytes(changed)


def as_an_engine_reads(data):
    """As vLLM does it. None for a file that it refuses, or that is too large for a quick test."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        image = Image.open(io.BytesIO(data), formats=[f for f in MODES if f != "MPO"])
        if image.width * image.height < 1 << 20:
            image.load()
            with suppress(Exception):
                return ImageOps.exif_transpose(image)
            return image
    return None


def looks(image):
    return image.size, image.mode, image.convert("RGBA").tobytes()


def test_sound_files_equal_what_transformers_loads():
    from transformers.image_utils import load_image

    rng, turned = random.Random(1), 0
    for _ in range(200):
        data = random_file(rng)
        file = read(data)
        image = open_image(file)
        assert looks(image) == looks(as_an_engine_reads(data))
        with warnings.catch_warnings(action="ignore"):
            assert load_image(file.url).tobytes() == image.convert("RGB").tobytes()
        assert (file.width, file.height) == image.size
        assert file.digest == hashlib.sha256(data).hexdigest()
        turned += Image.open(io.BytesIO(data)).size != image.size
    assert turned > 20


def check_damaged(data):
    """Whether an engine reads it. If so we give its size, and otherwise no more than a refusal."""
    expected = as_an_engine_reads(data)
    try:
        file = read(data, 1 << 20)
    except RenderError:
        assert expected is None
        return False
    if expected is not None:
        assert (file.width, file.height) == expected.size
    with suppress(RenderError):
        assert open_image(file).size == (file.width, file.height)
    return expected is not None


@pytest.mark.parametrize("files", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_damaged_files_have_the_size_that_an_engine_sees_or_are_refused(files):
    rng = random.Random(2)
    sound = [random_file(rng) for _ in range(files)]
    readable = sum(check_damaged(damaged(rng, data)) for data in sound for _ in range(8))
    assert files < readable < 7 * files


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_a_truncated_file_is_refused_at_its_header_or_at_its_pixels(format):
    data = picture(size=(9, 7), format=format)
    assert "is a damaged" in refusal(data[:20])
    for length in range(0, len(data) - 30, 3):
        with pytest.raises(RenderError) as caught:
            open_image(read(data[:length]), PARAM)
        assert caught.value.param == PARAM


def test_no_pixels_are_read_for_a_header(monkeypatch):
    files = [picture(format=f, orientation=6) for f in ("JPEG", "PNG", "WEBP", "TIFF")]
    files.append(png_with(after=chunk(b"eXIf", directory((0x0112, 3, 1, 6)))))
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert [read(data)[1:3] for data in files] == 5 * [(48, 64)]
    assert not loads


@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (b"not a record", (64, 48)),
        (b"II*\0\xff\xff\0\0", (64, 48)),
        (directory((0x0112, 3, 1, 6))[:-4], (48, 64)),
        (directory((0x0112, 3, 2, 0x10006)), (48, 64)),  # Two values: the first counts.
        (directory((0x0112, 1, 1, 6)), (64, 48)),  # A byte is no number.
        (directory((0x010F, 2, 9, 9999), (0x0112, 3, 1, 6)), (64, 48)),  # Reading stops before it.
        (directory((0x0112, 3, 1, 6), (0x8769, 4, 1, 9999)), (48, 64)),
        # A GPS version in shorts, not in bytes.
        (directory((0x0112, 3, 1, 6), (0x8825, 4, 1, 46)) + directory((0, 3, 2, 2)), (48, 64)),
        (directory((0x0112, 3, 1, 6), (0x011A, 2, 2, 65)), (64, 48)),  # It cannot be written back.
    ],
)
def test_flawed_exif_turns_an_image_only_where_an_engine_does(exif, size):
    data = jpeg_with(app1(b"Exif\0\0" + exif))
    assert as_an_engine_reads(data).size == read(data)[1:3] == open_image(read(data)).size == size


SAMPLE = picture("navy", (33, 17), "JPEG") + b"\xfb\xff\xfe"
PLAIN = base64.b64encode(SAMPLE).decode()
CLEAN = f"data:image/jpeg;base64,{PLAIN}"


def test_a_clean_url_is_not_copied():
    assert read_image(CLEAN, PARAM, PIXELS).url is CLEAN


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        f"DATA:IMAGE/JPEG;BASE64,{PLAIN}",
        f"data:image/png;base64,{PLAIN}",
        f"data:image/jpg;base64,{PLAIN}",
        f"data:;base64,{PLAIN}",
        f"data:base64,{PLAIN}",
        f"data:application/octet-stream; charset=utf-8; name=a.jpg; base64, {PLAIN}",
        f" {CLEAN}\n",
        CLEAN.rstrip("="),
        CLEAN + "====",
        "data:image/jpeg;base64," + base64.encodebytes(SAMPLE).decode().replace("\n", "\r\n"),
        "data:image/jpeg;base64," + base64.urlsafe_b64encode(SAMPLE).decode(),
        "data:image/jpeg;base64," + quote(base64.encodebytes(SAMPLE), safe=""),
        "data:image/jpeg," + quote(SAMPLE, safe="=_"),
    ],
    ids=range(14),
)
def test_every_spelling_gives_the_same_file(source):
    assert set("+/=") <= set(PLAIN)
    assert read_image(source, PARAM, PIXELS) == (hashlib.sha256(SAMPLE).hexdigest(), 33, 17, CLEAN)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "holds no data"),
        ("data:image/png;base64,", "holds no data"),
        ("data:image/png;base64" + PLAIN, "without the comma"),
        (f"data:image/png;base64,b'{PLAIN}'", '"\'" comes after 1 characters'),
        (f"data:image/png;base64,{CLEAN}", "':' comes after 4 characters"),
        (PLAIN[:40] + "…", "a character outside ASCII comes after 40"),
        (PLAIN[:40] + "\ud800", "broken base64"),
        (PLAIN[:41], "broken base64: it is cut short"),
        (PLAIN + PLAIN, "broken base64: '='"),
        (f"data:image/jpeg,{PLAIN}", "holds base64"),
        (PLAIN.encode(), "holds base64"),
        ("data:image/svg+xml;utf8,%3Csvg xmlns='é'/>", "an SVG image"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- a logo -->\n<svg/>', "an SVG image"),
        (b"<!DOCTYPE html><title>404</title><svg/>", "a web page"),
        (b"%PDF-1.7", "a PDF document"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "an AVIF image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "an unknown format: send JPEG, PNG"),
        (picture(format="PPM"), "an unknown format"),
        (png_of_size(0, 5), "damaged PNG image: it has no pixels"),
        (picture()[:29] + bytes(4) + picture()[33:], "damaged PNG image: broken PNG file"),
    ],
    ids=range(21),
)
def test_a_refusal_names_the_cause(source, cause):
    assert cause in refusal(source)


def test_the_limit_on_pixels_is_ours_and_not_pillows():
    assert read(picture(), 64 * 48).width == 64
    with pytest.raises(LimitError):
        read(picture(), 64 * 48 - 1)
    assert read(png_of_size(20_000, 20_000), 10**9).width == 20_000
    assert "--max-image-pixels" in refusal(png_of_size(2**31, 2**31), LimitError)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF"])
def test_pillows_limit_does_not_hold_for_decoding_either(format, monkeypatch):
    data = picture(format=format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9)
    assert open_image(read(data)).size == (64, 48)


def test_the_tags_of_a_requests_images_are_limited_together():
    data = jpeg_with(app1(b"Exif\0\0" + directory((9, 3, 2000, 8)) + bytes(4000)))
    token = budget.current.set(budget.RequestBudget(6 << 20))
    try:
        read(data)
        with pytest.raises(LimitError, match="an image's tags") as caught:
            read(data)
    finally:
        budget.current.reset(token)
    assert caught.value.param == PARAM


def test_no_canvas_is_made_for_a_header():
    frame = b"!\xf9\4\x08\0\0\0\0," + struct.pack("<4H", 0, 0, 13_000, 13_000) + b"\0\2\0;"
    webp = bytearray(picture(format="WEBP", orientation=1))
    webp[24:30] = 2 * (12_999).to_bytes(3, "little")
    before = Image.core.get_stats()["new_count"]
    assert read(b"GIF89a\1\0\1\0\0\0\0" + frame)[1:3] == (13_000, 13_000)
    assert Image.core.get_stats()["new_count"] == before
    assert read(bytes(webp))[1:3] == (13_000, 13_000)


BOMB = zlib.compress(bytes(PngImagePlugin.MAX_TEXT_CHUNK - 1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: png_with(60 * chunk(b"zTXt", b"Comment\0\0" + BOMB)), None),
        (lambda: png_with(60 * chunk(b"iCCP", b"profile\0\0" + BOMB)), None),
        (lambda: png_with(chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + BOMB)), "inflates"),
        (lambda: png_with(after=chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + BOMB)), "inflates"),
        (lambda: png_with(5000 * chunk(b"abCd")), None),
        (lambda: png_with(5000 * chunk(b"eXIf")), "chunks of metadata"),
        (lambda: jpeg_with(5000 * app1(b"")), "more than 1024 parts"),
        (lambda: jpeg_with(b"\xff" * 100_000), None),
        (lambda: b"GIF89a\1\0\1\0\0\0\0!\xfe" + b"\1a" * 70_000, "more than 65536 parts"),
        (lambda: directory(*((tag, 1, 2**32 - 1, 8) for tag in range(1000))), "damaged TIFF"),
        (lambda: directory((273, 3, 100_000, 8)) + bytes(200_000), "more than 65536 values"),
        (lambda: png_with(chunk(b"eXIf", directory((9, 3, 10**5, 8)) + bytes(200_000))), "values"),
    ],
    ids=range(12),
)
def test_a_header_takes_little_more_memory_than_its_file(make, cause):
    source = data_url(make())
    read(picture(orientation=6))
    tracemalloc.start()
    try:
        if cause:
            assert cause in refusal(source)
        else:
            assert read_image(source, PARAM, PIXELS)[1:3] == (64, 48)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(source) + (256 << 10)
    finally:
        tracemalloc.stop()


def test_a_large_file_leaves_the_event_loop_and_counts_against_the_budget():
    source = data_url(picture() + bytes(3 << 20))
    token = budget.current.set(budget.RequestBudget(1 << 30))
    try:
        with pytest.raises(deadline.DeadlineExceeded):
            deadline.within(0.02, lambda: read_image(source, PARAM, PIXELS))
        budget.current.set(budget.RequestBudget(1 << 20))
        with pytest.raises(LimitError, match="--max-request-memory") as caught:
            read_image(source, PARAM, PIXELS)
    finally:
        budget.current.reset(token)
    assert caught.value.param == PARAM


def test_a_file_is_not_opened_at_another_size_than_was_counted():
    file = read(picture())
    for wrong in (file._replace(width=48, height=64), file._replace(width=1)):
        with pytest.raises(RenderError, match="not the one that was counted"):
            open_image(wrong)


def test_threads_read_what_one_thread_reads():
    rng = random.Random(3)
    files = [random_file(rng) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, files)) == list(map(read, files))


def test_pillow_is_imported_only_for_an_image():
    code = "import sys, render_serve.render.images.header; sys.exit('PIL' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
