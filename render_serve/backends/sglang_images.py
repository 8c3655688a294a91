"""Images for SGLang: how they are sent, and the labels by which its KV events name them."""

import re
from collections.abc import Sequence
from functools import lru_cache

from render_serve.protocol.conversation import Json
from render_serve.protocol.images import ImageSpan
from render_serve.render.loading.tokenizer import ModelTokenizer

_LABEL = re.compile(r"([0-9]{1,9}):([0-9a-f]{64})")


def image_fields(images: Sequence[ImageSpan]) -> Json:
    return {
        "image_data": [image.file.url for image in images],
        "mm_routing_labels": [label(image) for image in images],
    }


def spelled(tokenizer: ModelTokenizer, text: str) -> list[int]:
    """A token for each character. Of a control token's text, no tokenizer would make these."""
    return [token for token in map(tokenizer.token_to_id, text) if token is not None]


def label(image: ImageSpan) -> str:
    """Events have values of SGLang's own in place of `embed_id`, so the label brings that back."""
    return f"{image.embed_id}:{image.file.digest}"


@lru_cache(1)  # An event repeats it for each page, and a page may be one token.
def read_label(text: str) -> tuple[int, str] | None:
    """The `embed_id` and the digest. None for another caller's label."""
    match = _LABEL.fullmatch(text)
    return match and (int(match[1]), match[2])
