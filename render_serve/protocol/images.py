"""An image of a request, and its place in the prompt."""

from collections.abc import Sequence
from typing import NamedTuple


class ImageFile(NamedTuple):
    """What the header says. The pixels have not been read, and may be damaged."""

    digest: str  # SHA-256 of the file's bytes, in hex.
    width: int  # Both as it is shown, after any EXIF rotation.
    height: int
    url: str  # A data URL that any engine reads: the true media type, and plain base64.


class ImageSpan(NamedTuple):
    """The tokens `[start:end]` that stand for an image, with the markers among them."""

    file: ImageFile
    start: int
    end: int
    embed_id: int  # The image's embeddings take the place of each such token.
    unexpanded: Sequence[int]  # What stands here for an engine that expands placeholders itself.
    param: str  # Where the caller's body holds the image.
