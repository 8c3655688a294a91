"""Small images for tests, and the parts that carry them."""

import base64
import io

from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture(colour="red", size=(64, 48), format="PNG", orientation=None):
    """The file's bytes. `size` is as stored, before any rotation."""
    exif, file = Image.Exif(), io.BytesIO()
    if orientation is not None:
        exif[0x0112] = orientation
    Image.new("RGB", size, colour).save(file, format, **({"exif": exif} if exif else {}))
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def user(*parts):
    """A chat message from texts and files."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else image_part(p) for p in parts]
    return {"role": "user", "content": content}
