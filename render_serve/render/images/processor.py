"""What the renderer must know of a model's image processor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    name: str  # As transformers calls it, such as `Qwen2VLProcessor`.
    placeholder: str  # The token that the chat template writes for an image.
    embed: str  # The token that the image's embeddings replace.
    markers: frozenset[str] = frozenset()  # Any other token that only an image may bring.
    # The effective value of all that shapes the tokens, as JSON. It is part of the fingerprint.
    settings: Mapping[str, Any]
    # The text in the placeholder's place, for a width and a height. For a size that the model
    # cannot take, it raises `ValueError` with the cause, worded to follow the part's path.
    expand: Callable[[int, int], str]
    modality: str = "image"  # vLLM's key for it in `features`.


class UnknownProcessor(Exception):
    """The model's images cannot be counted. The message says why, and names the processor."""
