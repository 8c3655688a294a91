"""A prompt's images as the inspector and the command line list them."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Json
from render_serve.protocol.images import ImageSpan


def write_image_spans(images: Sequence[ImageSpan]) -> list[Json]:
    return [
        {"param": image.param, "start": image.start, "end": image.end}
        | {"width": image.file.width, "height": image.file.height, "hash": image.file.digest}
        for image in images
    ]
